"""The FP8 form of GPT-2's `Conv1D`."""

from torch import Tensor

from fp8train.modules.linear import Fp8Linear


class TransposedFp8Linear(Fp8Linear):
    """An `Fp8Linear` whose weight is stored as `[in_features, out_features]`."""

    nx: int
    nf: int

    @property
    def in_features(self) -> int:  # type: ignore[override]
        return self.nx

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return self.nf

    def _weight_matrix(self) -> Tensor:
        return self.weight.t()
