"""Autograd for a norm or a gated activation whose result only ever exists as FP8.

Each function returns a stand-in that occupies no memory. It goes to one `Fp8Linear`, which reads
the real values through a `Producer` and sends their gradient back through the stand-in.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fp8train.kernels import dispatch
from fp8train.kernels.interface import Producer
from fp8train.modules.function import check_gradient
from fp8train.modules.inputs import output_dtype
from fp8train.modules.linear import Fp8Linear


def _stand_in(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, (0, 0))


def _detached(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.detach() for tensor in tensors)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None,
        rstd: Tensor,
        backend: str,
    ) -> Tensor:
        ctx.save_for_backward(x, mean, rstd, weight)
        ctx.backend = backend
        return _stand_in(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_gradient(grad)
        x, mean, rstd, weight = ctx.saved_tensors
        grad_x, affine = dispatch.norm_backward(grad, x, mean, rstd, weight, ctx.backend)
        _, need_weight, need_bias = ctx.needs_input_grad[:3]
        grad_weight = affine[0].to(weight.dtype, copy=True) if need_weight else None
        grad_bias = affine[1].to(weight.dtype, copy=True) if need_bias else None
        return grad_x, grad_weight, grad_bias, None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.backend = backend
        return _stand_in(gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_gradient(grad)
        gate, up = ctx.saved_tensors
        return *dispatch.swiglu_backward(grad, gate, up, ctx.backend), None


def norm_into(linear: Fp8Linear, norm: nn.LayerNorm | nn.RMSNorm, input: Tensor) -> Tensor:
    """`linear(norm(input))`."""
    output_dtype(linear, input, linear._weight_matrix(), linear.bias)
    x = input.reshape(input.shape[:-1].numel(), input.shape[-1])
    # nn.RMSNorm's default is the epsilon of the type that it computes in.
    eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
    center = isinstance(norm, nn.LayerNorm)
    weight, bias = norm.weight, norm.bias if isinstance(norm, nn.LayerNorm) else None
    mean, rstd = dispatch.row_moments(x.detach(), eps, center, linear.backend)
    stand_in = _Norm.apply(x, weight, bias, mean, rstd, linear.backend)
    producer = Producer("norm", _detached(mean, rstd, weight, bias))
    out = linear._linear(stand_in, (x.detach(), producer), stand_in)
    return out.view(*input.shape[:-1], out.shape[1])


def swiglu_into(linear: Fp8Linear, gate: Tensor, up: Tensor) -> Tensor:
    """`linear(silu(gate) * up)`."""
    leading = gate.shape[:-1]
    gate, up = (tensor.reshape(leading.numel(), gate.shape[-1]) for tensor in (gate, up))
    stand_in = _SwiGLU.apply(gate, up, linear.backend)
    out = linear._linear(stand_in, (gate.detach(), Producer("swiglu", _detached(up))), stand_in)
    return out.view(*leading, out.shape[1])
