"""The norms and the gated activation that a cast can absorb."""

import torch
from torch import Tensor

from fp8train.kernels.interface import Producer


def produce(x: Tensor, producer: Producer) -> Tensor:
    """The producer's result in fp32."""
    x = x.float()
    if producer.kind == "swiglu":
        (up,) = producer.tensors
        assert up is not None
        return torch.nn.functional.silu(x).mul_(up)
    if producer.kind == "expert":
        up, factors = producer.tensors
        x = x if up is None else torch.nn.functional.silu(x).mul_(up)
        return x if factors is None else x * factors[:, None]
    mean, rstd, weight, bias = producer.tensors
    assert rstd is not None
    x = (x if mean is None else x - mean[:, None]) * rstd[:, None]
    x = x if weight is None else x.mul_(weight)
    return x if bias is None else x.add_(bias)


def row_moments(x: Tensor, eps: float, center: bool) -> tuple[Tensor | None, Tensor]:
    x = x.float().contiguous()
    mean = x.mean(dim=1) if center else None
    x = x if mean is None else x - mean[:, None]
    return mean, (x * x).mean(dim=1).add_(eps).rsqrt_()


def norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    grad = grad.float().contiguous()
    unit = produce(x.contiguous(), Producer("norm", (mean, rstd, None, None)))
    weighted = grad if weight is None else grad * weight
    grad_x = weighted - unit * (weighted * unit).mean(dim=1, keepdim=True)
    if mean is not None:
        grad_x -= weighted.mean(dim=1, keepdim=True)
    return grad_x.mul_(rstd[:, None]).to(x.dtype), torch.stack([(grad * unit).sum(0), grad.sum(0)])


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad, wide = grad.float().contiguous(), gate.float().contiguous()
    grad_gate = torch.ops.aten.silu_backward(grad * up, wide)
    return grad_gate.to(gate.dtype), (grad * torch.nn.functional.silu(wide)).to(up.dtype)


def expert_backward(
    grad: Tensor, x: Tensor, gated: bool, factors: Tensor | None
) -> tuple[Tensor, Tensor]:
    grad, wide = grad.float().contiguous(), x.float().contiguous()
    gate, up = wide.tensor_split(2, dim=1) if gated else (wide, None)
    grad_factors = (grad * produce(gate, Producer("expert", (up, None)))).sum(1)
    grad = grad if factors is None else grad * factors[:, None]
    grad_x = grad if up is None else torch.cat(swiglu_backward(grad, gate, up), dim=1)
    return grad_x.to(x.dtype, copy=True), grad_factors
