"""Grouped layers and experts that keep only their quantized weights."""

from typing import Any

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor
from fp8train.formats.grouped import GroupedTensor
from fp8train.formats.record import Record
from fp8train.kernels import grouped_dispatch, grouped_layout
from fp8train.kernels.grouped_ops import to_tensors
from fp8train.kernels.interface import Delayed
from fp8train.kernels.routing import Rows
from fp8train.modules.experts import RoutedExperts
from fp8train.modules.frozen_base import FrozenModule, buffer_names
from fp8train.modules.frozen_operands import DequantizedGroups, TransposedGroups
from fp8train.modules.function import Gemms
from fp8train.modules.grouped import sorted_rows
from fp8train.modules.grouped_function import GroupedCall, GroupedFunction
from fp8train.modules.grouped_operands import activation
from fp8train.modules.inputs import output_dtype, refuse_transforms
from fp8train.modules.operands import Operand
from fp8train.pickling import pickled_as
from fp8train.scaling.grouped_caster import GroupedCaster, groups_of


def input_gain_name(parameter: str) -> str:
    """The buffer with the bits of each group's static input gain."""
    return f"_{parameter}_input_gain_bits"


class FrozenGrouped(FrozenModule):
    """Its weights are stacked. The codes of each are `[groups, padded rows, bytes]`."""

    _stack_records: dict[str, Record]
    _grad_caster: GroupedCaster | None  # has no state; None if there is no `_grad_scheme`

    @property
    def _records(self) -> dict[str, Record]:
        return self._stack_records

    def _label(self) -> str:
        raise NotImplementedError

    def _stack(self, parameter: str) -> GroupedTensor:
        record = self._stack_records[parameter]
        scheme, (rows, cols) = record.scheme, record.shape
        codes, scales, gain = (getattr(self, name) for name in buffer_names(parameter))
        data = codes.flatten(0, 1).view(scheme.dtype)
        return GroupedTensor(
            data,
            scales.view(scheme.scale_dtype),
            scheme,
            (data.shape[0], cols),
            None if gain is None else gain.view(torch.float32),
            groups=groups_of(codes[:, :rows]),
            across=False,
        )

    def _matrix(self, parameter: str, index: int) -> QuantizedTensor:
        rows, _ = self._stack_records[parameter].shape
        return grouped_layout.member(self._stack(parameter), index, rows)

    def _outline(self, parameter: str, dtype: torch.dtype) -> Tensor:
        """A tensor with the weight's `[groups, out, in]` and device, but none of its values."""
        record = self._stack_records[parameter]
        return self._like.new_empty((), dtype=dtype).expand(record.groups, *record.shape)

    def _project(
        self,
        parameter: str,
        weight: Tensor,
        bias: Tensor | None,
        x: Tensor,
        source: Rows,
        result: Rows,
        gated: bool = False,
        factors: Tensor | None = None,
    ) -> Tensor:
        """As `GroupedModule._project`. `weight` is an outline, and `x` may have any float type."""
        refuse_transforms(bias)
        taken = x[:, : x.shape[1] // 2] if gated else x
        dtype = output_dtype(self, taken, self._outline(parameter, x.dtype), None)
        gain = getattr(self, input_gain_name(parameter))
        delayed = None if gain is None else Delayed(gain.view(torch.float32)[None], None, 0.0)
        values, producer = activation(x, gated, None)
        scheme, groups = self._input_scheme, source.groups
        qx = grouped_dispatch.cast(
            values, groups, scheme, None, self.backend, delayed=delayed, producer=producer
        ).rowwise
        assert qx is not None

        through = x.requires_grad or (factors is not None and factors.requires_grad)
        qw = self._operand(parameter, dtype, through and torch.is_grad_enabled())
        backward = self._gemm("grad_input")._replace(quantized=self._grad_caster is not None)
        gemms = Gemms(self._gemm("forward"), backward, backward)
        call = GroupedCall(gemms, None, self._grad_caster, False, dtype, weight.shape[1], gated)
        return GroupedFunction.apply(x, None, bias, factors, Operand(qx), qw, source, result, call)

    def _operand(self, parameter: str, dtype: torch.dtype, differentiable: bool) -> Operand:
        q, shape = self._stack(parameter), self._stack_records[parameter].shape
        if not differentiable:
            return Operand(q)
        if self._grad_caster is None:
            return Operand(q, to_tensors(q), DequantizedGroups(q.scheme, shape, dtype))
        return Operand(q, to_tensors(q), TransposedGroups(q.scheme, shape[1], self.backend))


@pickled_as("FrozenGroupedLinear")
class FrozenGroupedLinear(FrozenGrouped):
    """Computes what an `Fp8GroupedLinear` does in eval mode. Inputs and the bias get gradients."""

    bias: Tensor | None

    @property
    def weight(self) -> Tensor:
        return self._absent("weight")

    def forward(self, input: Tensor, counts: Tensor) -> Tensor:
        weight = self._outline("weight", self._like.dtype)
        rows = sorted_rows(self, input, counts, len(weight))
        return self._project("weight", weight, self.bias, input, rows, rows)

    def _label(self) -> str:
        return "a frozen grouped layer"

    def _get_name(self) -> str:
        return "FrozenGroupedLinear"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self._stack_records['weight'].scheme.kind}"


def _absent_weight(parameter: str) -> property:
    """Models read the dtype and device of their experts' weights."""

    def get(experts: FrozenGrouped) -> Tensor:
        if parameter not in experts._records:
            raise AttributeError(parameter)  # torch then looks among the parameters
        return experts._absent(parameter)

    return property(get)


@pickled_as("FrozenExperts")
class FrozenExperts(RoutedExperts, FrozenGrouped):
    """Computes what FP8 experts do in eval mode. States, routing and biases get gradients."""

    gate_up_proj = _absent_weight("gate_up_proj")
    up_proj = _absent_weight("up_proj")
    down_proj = _absent_weight("down_proj")

    def _stacked(self, parameter: str, x: Tensor) -> tuple[Any, Tensor | None]:
        bias = getattr(self, f"{parameter}_bias") if self.has_bias else None
        return self._outline(parameter, self._like.dtype), bias

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _label(self) -> str:
        return "frozen experts"

    def _get_name(self) -> str:
        return "FrozenExperts"

    def extra_repr(self) -> str:
        return f"scheme={self._stack_records['down_proj'].scheme.kind}"
