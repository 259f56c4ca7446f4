"""`Fp8GroupedLinear`, and the plain layer that `revert` makes of it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fp8train.dtensors import is_dtensor
from fp8train.kernels import backends, dispatch, routing
from fp8train.kernels.routing import Rows
from fp8train.modules.base import Fp8Module, Weight
from fp8train.modules.function import Gemm, Gemms
from fp8train.modules.grouped_base import GroupedModule
from fp8train.modules.grouped_function import GroupedCall, GroupedFunction
from fp8train.modules.grouped_operands import padded_rows
from fp8train.modules.inputs import check_integers, output_dtype
from fp8train.modules.operands import Operand, Unquantized
from fp8train.pickling import pickled_as
from fp8train.recipes import RecipeLike, resolve

_PLAIN = Gemm(False, 0, "reference")


@pickled_as("GroupedLinear")
class GroupedLinear(nn.Module):
    """`Fp8GroupedLinear` in high precision."""

    bias: nn.Parameter | None

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if type(num_groups) is not int or num_groups < 1:
            raise ValueError(f"num_groups must be an integer of 1 or more, got {num_groups!r}")
        super().__init__()
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        shape = (num_groups, out_features, in_features)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(shape[:2])) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise each group as `nn.Linear` does."""
        bound = 1 / math.sqrt(max(self.in_features, 1))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, counts: Tensor) -> Tensor:
        """`input[rows] @ weight[g].T + bias[g]` for the `counts[g]` rows of each group `g`."""
        weight, bias = self.weight, self.bias
        if is_dtensor(weight) or is_dtensor(input):
            weight, bias = Fp8Module._sharding.local_groups(self, input, weight, bias)
        return self._multiply(input, weight, bias, sorted_rows(self, input, counts, len(weight)))

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows) -> Tensor:
        dtype = output_dtype(self, x, weight, bias)
        qx, values = Operand(padded_rows(x.detach(), rows.groups)), weight.detach()
        qw = Operand(values, (values,), Unquantized()) if x.requires_grad else Operand(values)
        call = GroupedCall(Gemms(_PLAIN, _PLAIN, _PLAIN), None, None, False, dtype, weight.shape[1])
        return GroupedFunction.apply(x, weight, bias, None, qx, qw, rows, rows, call)

    def _label(self) -> str:
        return "GroupedLinear"

    def extra_repr(self) -> str:
        return (
            f"num_groups={self.num_groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )


@pickled_as("Fp8GroupedLinear")
class Fp8GroupedLinear(GroupedModule, GroupedLinear):
    """Several linear layers of one shape, such as experts, on grouped quantized GEMMs.

    Call it as `layer(input, counts)`. `input` is `[rows, in_features]`, sorted by group, and
    `counts` has each group's number of rows, as integers on the same device. Nothing is read back
    to the host. Rows past the last group give zeros. Each group is scaled as an `Fp8Linear` of its
    own would be. `weight` is `[num_groups, out_features, in_features]`, and `bias` is
    `[num_groups, out_features]`.

    Args:
        num_groups: The number of layers.
        in_features, out_features, bias, device, dtype: As for `nn.Linear`.
        recipe: A name ("delayed", "current", "rowwise", "blockwise", "mxfp8" or "nvfp4"), a
            recipe from `fp8train.recipes`, or a mapping of `name` and fields.
        backend: "auto", "reference", "triton" or "cublas".

    Raises:
        ValueError: As `Fp8Linear` does; or counts are negative, or add up to more than the rows.
            On a GPU and in compiled code, such counts fail an assertion on the device instead.
        TypeError, RuntimeError: As `Fp8Linear` does; or `counts` is not a tensor of integers.

    Example:
        >>> layer = fp8train.Fp8GroupedLinear(3, 64, 32, recipe="blockwise")
        >>> layer(torch.randn(8, 64), torch.tensor([5, 0, 3])).shape
        torch.Size([8, 32])
    """

    _plain_class = GroupedLinear

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: RecipeLike = "delayed",
        backend: str = "auto",
    ) -> None:
        chosen, backend = resolve(recipe), backends.check_name(backend)
        super().__init__(num_groups, in_features, out_features, bias, device, dtype)
        self._configure(chosen, backend)

    @staticmethod
    def _weights_of(module: Any) -> list[Weight]:
        shape = (module.num_groups, module.out_features, module.in_features)
        return [Weight(module, "weight", shape)]

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows) -> Tensor:
        return self._project("weight", weight, bias, x, rows, rows)

    def _label(self) -> str:
        return f"Fp8GroupedLinear {self._name!r}" if self._name else "Fp8GroupedLinear"

    def reset_parameters(self) -> None:
        """Initialise each group as `nn.Linear` does, and drop the scale history."""
        super().reset_parameters()
        self._drop_history()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._recipe.name}"


def sorted_rows(layer: Any, input: Tensor, counts: Tensor, number: int) -> Rows:
    """The layout of `input` in `number` groups, once `counts` is known to fit."""
    if input.is_nested or input.dim() != 2:
        got = "a nested tensor" if input.is_nested else f"shape {list(input.shape)}"
        raise ValueError(f"{layer._label()} takes a [rows, in_features] input, got {got}")
    check_integers(layer, "counts", counts, input)
    if counts.shape != (number,):
        raise ValueError(
            f"{layer._label()} takes one count for each of its {number} groups, "
            f"got shape {list(counts.shape)}"
        )
    rows, counts = input.shape[0], counts.long()
    fits = ((counts >= 0) & (counts <= rows)).all() & (counts.sum() <= rows)
    if not counts.is_cpu or dispatch.is_traced(counts):
        message = "Fp8GroupedLinear: counts are negative, or add up to more than the input's rows"
        torch._assert_async(fits, message)
    elif not fits:
        raise ValueError(
            f"{layer._label()} takes counts of 0 or more that add up to at most the input's "
            f"{rows} rows, got {counts.tolist()}"
        )
    return routing.from_counts(counts, rows)
