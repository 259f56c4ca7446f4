"""`nn.MultiheadAttention` around a frozen `out_proj`, as `checkpoint.load` builds it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8train.formats.record import Record
from fp8train.kernels import dispatch
from fp8train.modules.attention_base import ProjectingAttention, split_rows
from fp8train.modules.frozen_base import FrozenModule
from fp8train.modules.function import Call, Gemms, LinearFunction
from fp8train.modules.inputs import output_dtype
from fp8train.modules.operands import Operand, Unquantized
from fp8train.pickling import pickled_as
from fp8train.scaling.caster import Caster


@pickled_as("FrozenAttention")
class FrozenAttention(FrozenModule, ProjectingAttention):
    """Computes what FP8 attention does in eval mode. Inputs and biases get gradients.

    A file holds the input projections unquantized, so they stay parameters, and each call casts
    them. Their backward is in high precision.
    """

    _grad_caster: Caster  # has no state, and casts nothing

    @property
    def _records(self) -> dict[str, Record]:
        return {}

    def _label(self) -> str:
        return "a frozen MultiheadAttention"

    def _project(
        self, name: str, inputs: Sequence[Tensor], sizes: Sequence[int], bias: Tensor | None
    ) -> list[Tensor]:
        weight, forward, outputs = getattr(self, name), self._gemm("forward"), []
        backward = forward._replace(quantized=False)
        gemms = Gemms(forward, backward, backward)
        for x, w, b in zip(inputs, split_rows(weight, sizes), split_rows(bias, sizes), strict=True):
            call = Call(gemms, self._grad_caster, False, output_dtype(self, x, w, b))
            qx, qw = self._operand(x, "input", w), self._operand(w, "weight", x)
            outputs.append(LinearFunction.apply(x, w, b, qx, qw, call))
        return outputs

    def _operand(self, x: Tensor, role: str, other: Tensor) -> Operand:
        """`x` is saved only for the gradient of the `other` operand."""
        matrix = dispatch.cast(x.detach(), self.recipe.scheme(role), None, self.backend).rowwise
        assert matrix is not None
        if torch.is_grad_enabled() and other.requires_grad:
            return Operand(matrix, (x.flatten(0, -2),), Unquantized())
        return Operand(matrix)

    def extra_repr(self) -> str:
        return f"recipe={self.recipe.name}"
