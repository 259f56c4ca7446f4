"""The FP8 form of `nn.MultiheadAttention`. Its `out_proj` is an FP8 layer of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8train.dtensors import is_dtensor
from fp8train.kernels.interface import Cast, as_matrix
from fp8train.modules.attention_base import (
    PACKED,
    ProjectingAttention,
    projection_shapes,
    split_rows,
)
from fp8train.modules.base import Fp8Module, Weight
from fp8train.modules.function import Call, Gemm, LinearFunction
from fp8train.modules.inputs import output_dtype
from fp8train.modules.operands import (
    Operand,
    Prequantized,
    Recast,
    Unquantized,
    prequantized,
    stored,
)
from fp8train.pickling import pickled_as
from fp8train.scaling.caster import Caster


@pickled_as("Fp8MultiheadAttention")
class Fp8MultiheadAttention(Fp8Module, ProjectingAttention):
    """In cross-attention, the parts of a packed weight are cast apart, under one history."""

    _plain_class = nn.MultiheadAttention

    @staticmethod
    def _weights_of(module: Any) -> list[Weight]:
        shapes = projection_shapes(module).items()
        return [Weight(module, name, shape, split=name == PACKED) for name, shape in shapes]

    def _project(
        self, name: str, inputs: Sequence[Tensor], sizes: Sequence[int], bias: Tensor | None
    ) -> list[Tensor]:
        weight, gemms, training = getattr(self, name), self._gemms, self.training
        if is_dtensor(weight):
            raise TypeError(
                f"{self._label()} has no tensor parallelism; exclude it from conversion"
            )
        x_caster, grad_caster = self._casters[f"{name}.input"], self._casters[f"{name}.grad"]
        dtypes = [output_dtype(self, x, weight, bias) for x in inputs]
        self._begin_call(inputs[0], grad_caster)
        need_w = torch.is_grad_enabled() and weight.requires_grad
        need_x = [torch.is_grad_enabled() and x.requires_grad for x in inputs]
        parts, biases = split_rows(weight, sizes), split_rows(bias, sizes)
        # An empty batch leaves the weight's history alone.
        recorded = training and inputs[0].numel() != 0
        operands = self._weight_operands(name, weight, parts, need_x, recorded)

        outputs = []
        copies = gemms.forward.quantized, need_w and gemms.grad_weight.quantized
        for x, w, b, qw, dtype in zip(inputs, parts, biases, operands, dtypes, strict=True):
            cast = x_caster.cast(x, *copies, training) if any(copies) else Cast(None, None, None)
            qx = self._operand(x, cast, gemms.grad_weight, need_w)
            call = Call(gemms, grad_caster, training, dtype)
            outputs.append(LinearFunction.apply(x, w, b, qx, qw, call))
        return outputs

    def _weight_operands(
        self, name: str, weight: Tensor, parts: Sequence[Tensor], needs: list[bool], training: bool
    ) -> list[Operand]:
        """`needs` says for each part whether backward multiplies by it."""
        caster, gemms = self._casters[f"{name}.weight"], self._gemms
        if isinstance(weight, Prequantized):
            return [prequantized(weight, caster.rowwise, self._backend, needs[0])]
        recompute = gemms.grad_input.quantized and self._recomputes_weight()
        columnwise = any(needs) and gemms.grad_input.quantized and not recompute
        casts = self._cast_parts(name, weight, parts, gemms.forward.quantized, columnwise, training)
        operands = []
        for part, cast, needed in zip(parts, casts, needs, strict=True):
            operand = self._operand(part, cast, gemms.grad_input, needed and not recompute)
            if needed and recompute:
                recast = Recast(caster, training, not gemms.forward.quantized)
                operand = Operand(operand.matrix, (part.detach(),), recast)
            operands.append(operand)
        return operands

    def _cast_parts(
        self,
        name: str,
        weight: Tensor,
        parts: Sequence[Tensor],
        rowwise: bool,
        columnwise: bool,
        training: bool,
    ) -> list[Cast]:
        """Both of a caster's caches keep one cast, so they are given all parts as one."""
        if not (rowwise or columnwise):
            return [Cast(None, None, None)] * len(parts)
        caster, request = self._casters[f"{name}.weight"], (rowwise, columnwise, training)
        cast = functools.partial(_cast_each, caster, parts)
        if caster.cache is not None and not torch.is_grad_enabled():
            make = functools.partial(cast, weight, *request)
            made = caster.cache.cast(weight, (*request, len(parts)), make)
        elif self._recipe.cache_weight and training and name in self._parameters:
            made = caster.cast_cached(weight, cast, weight, *request)
            if len(made.rowwise or made.columnwise) != len(parts):  # an earlier call split it
                made = cast(weight, *request)
        else:
            made = cast(weight, *request)
        copies = (copy or [None] * len(parts) for copy in (made.rowwise, made.columnwise))
        return [Cast(one, other, None) for one, other in zip(*copies, strict=True)]

    def _operand(self, x: Tensor, cast: Any, backward: Gemm, needed: bool) -> Operand:
        """`x` for the forward GEMM and, if `needed`, for the `backward` one."""
        matrix = cast.rowwise if self._gemms.forward.quantized else as_matrix(x)
        if needed and backward.quantized:
            return stored(matrix, cast.columnwise)
        return Operand(matrix, (as_matrix(x),), Unquantized()) if needed else Operand(matrix)

    def _label(self) -> str:
        return f"MultiheadAttention {self._name!r}" if self._name else "MultiheadAttention"

    def _reset_parameters(self) -> None:
        super()._reset_parameters()
        self._drop_history()

    def extra_repr(self) -> str:
        return f"recipe={self._recipe.name}"


def _cast_each(
    caster: Caster,
    parts: Sequence[Tensor],
    weight: Tensor,
    rowwise: bool,
    columnwise: bool,
    training: bool,
) -> Any:
    """A `Cast` of `weight` in which each copy is a list, with an entry for each of its parts."""
    casts = [caster.cast(part, rowwise, columnwise, training, fresh=True) for part in parts]
    rows: Any = [cast.rowwise for cast in casts] if rowwise else None
    columns: Any = [cast.columnwise for cast in casts] if columnwise else None
    return Cast(rows, columns, None)
