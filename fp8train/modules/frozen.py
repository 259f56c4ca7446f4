"""A linear layer that keeps only its quantized weight, as `checkpoint.load` builds it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.elements import FLOAT_DTYPES
from fp8train.formats.record import Record
from fp8train.kernels import dispatch
from fp8train.kernels.interface import Delayed
from fp8train.modules.frozen_base import FrozenModule, buffer_names
from fp8train.modules.frozen_merging import Merge, merged_weight
from fp8train.modules.frozen_weight import mergeable, refusal
from fp8train.modules.function import check_gradient
from fp8train.modules.inputs import map_nested, refuse_transforms
from fp8train.modules.operands import transpose
from fp8train.pickling import pickled_as


@pickled_as("FrozenLinear")
class FrozenLinear(FrozenModule):
    """Computes what an `Fp8Linear` does in eval mode. Inputs and the bias get gradients."""

    bias: Tensor | None
    weight_codes: Tensor
    weight_scale_bits: Tensor
    weight_gain_bits: Tensor | None
    _input_gain_bits: Tensor | None
    _merges: tuple[Merge, ...] = ()  # oldest first
    _record: Record
    _scheme: Scheme
    _shape: tuple[int, int]

    @property
    def _records(self) -> dict[str, Record]:
        return {"weight": self._record}

    def quantized_weight(self) -> QuantizedTensor:
        scheme, gain = self._scheme, self.weight_gain_bits
        return QuantizedTensor(
            self.weight_codes.view(scheme.dtype),
            self.weight_scale_bits.view(scheme.scale_dtype),
            scheme,
            self._shape,
            None if gain is None else gain.view(torch.float32),
        )

    @property
    def weight(self) -> Tensor:
        absent = self._absent("weight")
        return absent if torch.compiler.is_compiling() else mergeable(absent, self)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        """On unloading, some of PEFT's tuners assign a layer its own weight."""
        if getattr(value, "layer", None) is not self:
            raise refusal()

    @weight.deleter
    def weight(self) -> None:
        raise NotImplementedError(
            "a frozen layer's weight cannot be replaced, as LoRA on nn.MultiheadAttention needs; "
            "load the checkpoint without frozen=True, or exclude attention before saving it"
        )

    def _master_reader(self) -> Callable[[], Tensor] | None:
        """Reads the weight as it was before rounding, if something was merged into it."""
        return functools.partial(merged_weight, self) if self._merges else None

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Other codes end the merges, whose unrounded weight would no longer be theirs."""
        for name in buffer_names("weight") if self._merges else ():
            new, own = state.get(prefix + name), getattr(self, name)
            if new is not None and own is not None and not torch.equal(new.to(own.device), own):
                self._merges = ()
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return map_nested(input, self.forward)
        refuse_transforms(input, self.bias)
        rows, cols = self._shape
        if input.dim() == 0 or input.shape[-1] != cols:
            raise ValueError(
                f"a frozen FP8 layer takes inputs whose last dimension is {cols}, "
                f"got shape {list(input.shape)}"
            )
        if input.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"a frozen FP8 layer takes float32, bfloat16 or float16, got {input.dtype}"
            )
        if input.device != self.weight_codes.device:
            raise ValueError(
                f"a frozen FP8 layer has its input on {input.device} "
                f"but its weight on {self.weight_codes.device}"
            )
        kind = input.device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocast else input.dtype
        leading = input.shape[:-1]
        out = _FrozenFunction.apply(input.reshape(leading.numel(), cols), self.bias, self, dtype)
        return out.view(*leading, rows)

    def _quantize(self, x: Tensor, role: str) -> QuantizedTensor:
        gain = self._input_gain_bits if role == "input" else None
        delayed = None if gain is None else Delayed(gain.view(torch.float32), None, 0.0)
        scheme = self._input_scheme if role == "input" else self._grad_scheme
        matrix = dispatch.cast(x, scheme, None, self.backend, delayed=delayed).rowwise
        assert matrix is not None
        return matrix

    def __repr__(self) -> str:
        rows, cols = self._shape
        return (
            f"FrozenLinear(in_features={cols}, out_features={rows}, "
            f"bias={self.bias is not None}, scheme={self._scheme.kind})"
        )


class _FrozenFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, layer: FrozenLinear, dtype: torch.dtype
    ) -> Tensor:
        ctx.layer, ctx.dtypes = layer, (dtype, x.dtype, None if bias is None else bias.dtype)
        qx = layer._quantize(x.detach(), "input")
        return layer._gemm("forward").run(qx, layer.quantized_weight(), bias, dtype, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_gradient(grad)
        layer, (dtype, x_dtype, b_dtype) = ctx.layer, ctx.dtypes
        weight, grad_x, grad_b = layer.quantized_weight(), None, None
        if ctx.needs_input_grad[0] and layer._grad_scheme is None:
            grad_x = (grad.to(dtype) @ weight.dequantize().to(dtype)).to(x_dtype)
        elif ctx.needs_input_grad[0]:
            qg, w_t = layer._quantize(grad, "grad"), transpose(weight, layer.backend, after=grad)
            grad_x = layer._gemm("grad_input").run(qg, w_t, None, dtype, x_dtype)
        if ctx.needs_input_grad[1]:
            grad_b = grad.sum(0, dtype=torch.float32).to(b_dtype)
        return grad_x, grad_b, None, None
