"""The FP8 form of GPT-2's `Conv1D`."""

from typing import Any

from torch import Tensor, nn

from fp8train.modules.base import Weight
from fp8train.modules.linear import Fp8Linear
from fp8train.pickling import pickled_as


class _NotLinear(type):
    """Leaves `nn.Linear` out of a class's ancestors.

    Other libraries take an `nn.Linear`'s weight to be `[out_features, in_features]`. PEFT would
    merge an adapter into a square one the wrong way round, with no error.
    """

    def mro(cls) -> list[type]:
        return [ancestor for ancestor in super().mro() if ancestor is not nn.Linear]


@pickled_as("TransposedFp8Linear")
class TransposedFp8Linear(Fp8Linear, metaclass=_NotLinear):
    """An `Fp8Linear` whose weight is stored as `[in_features, out_features]`."""

    nx: int
    nf: int

    @property
    def in_features(self) -> int:  # type: ignore[override]
        return self.nx

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return self.nf

    @staticmethod
    def _weights_of(module: Any) -> list[Weight]:
        return [Weight(module, "weight", (module.nf, module.nx), transposed=True)]

    def _weight_matrix(self) -> Tensor:
        return self.weight.t()

    def reset_parameters(self) -> None:
        """As `Conv1D` starts."""
        nn.init.normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)
        self._drop_history()
