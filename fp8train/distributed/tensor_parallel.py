"""A linear layer on DTensors, for tensor and sequence parallelism: each rank multiplies its shards.

DTensor's module is imported where it is used, since importing it takes longer than fp8train does.
"""

from typing import Any

import torch
from torch import Tensor

from fp8train.dtensors import is_dtensor
from fp8train.modules.linear import Fp8Linear


def linear(layer: Fp8Linear, input: Any, weight: Any, bias: Any) -> Tensor:
    """`input @ weight.T + bias`, with the placements that `nn.Linear` gives its results."""
    _check_operands(layer, input, weight, bias)
    mesh = weight.device_mesh
    plans = [
        _plan(layer, x, w, input.dim() - 1)
        for x, w in zip(input.placements, weight.placements, strict=True)
    ]
    x_at, x_grad, w_grad, b_at, b_grad, out_at = zip(*plans, strict=True)

    x, w = to_local(input, x_at, x_grad), to_local(weight, weight.placements, w_grad)
    if bias is not None:
        bias, addends = to_local(bias, b_at, b_grad), 1
        for dim, placement in enumerate(out_at):
            addends *= mesh.size(dim) if placement.is_partial() else 1
        if addends > 1:
            # Each addend of the output carries its part of the bias, but the whole gradient.
            bias = bias.detach() / addends + (bias - bias.detach())
    out = layer._multiply(x, w, bias, None, _origin(x))

    return _distributed(out, mesh, out_at, (*input.shape[:-1], weight.shape[0]))


def _plan(layer: Fp8Linear, x: Any, w: Any, last: int) -> tuple[Any, ...]:
    """Along one mesh dimension, the placements that make the local product right.

    In order: the input, its gradient, the weight's gradient, the bias, its gradient, the output.
    """
    from torch.distributed.tensor import Partial, Replicate, Shard

    whole, summed = Replicate(), Partial()
    if type(w) is Shard and w.dim == 0:  # column parallel
        return whole, summed, w, w, w, Shard(last)
    if type(w) is Shard:  # row parallel
        return Shard(last), Shard(last), w, whole, whole, summed
    if not w.is_replicate():
        raise ValueError(f"{layer._label()} takes a sharded or replicated weight, got {w!r}")
    if type(x) is Shard and x.dim != last:  # sequence parallel
        return x, x, summed, whole, summed, x
    return (whole,) * 6


def to_local(tensor: Any, placements: tuple[Any, ...], grad_placements: tuple[Any, ...]) -> Tensor:
    """This rank's part of a DTensor under `placements`, even or not."""
    if tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    if _is_even(tensor.device_mesh, placements, tensor.shape):
        return tensor.to_local(grad_placements=grad_placements)
    return _UnevenLocal.apply(tensor, grad_placements)


class _UnevenLocal(torch.autograd.Function):
    """`to_local` for uneven shards, where torch 2.11 gives the gradient wrong strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, grad_placements: tuple[Any, ...]) -> Tensor:
        ctx.layout = tensor.device_mesh, grad_placements, tensor.shape
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _distributed(grad.contiguous(), *ctx.layout), None


def _is_even(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> bool:
    pieces = [1] * len(shape)
    for dim, placement in enumerate(placements):
        if placement.is_shard():
            pieces[placement.dim] *= mesh.size(dim)
    return all(size % count == 0 for size, count in zip(shape, pieces, strict=True))


def _distributed(
    local: Tensor, mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]
) -> Tensor:
    """The contiguous DTensor of `shape`, of which this rank holds `local`."""
    from torch.distributed.tensor import DTensor

    if _is_even(mesh, placements, shape):
        return DTensor.from_local(local, mesh, placements, run_check=False)
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides)
    )


def _origin(x: Tensor) -> Tensor:
    """The tensor that `x` merely re-wraps, by which siblings know that they share an input."""
    if torch.compiler.is_compiling():
        return x
    x = x.trigger_wait() if hasattr(x, "trigger_wait") else x
    base = x._base
    whole = base is not None and base.numel() == x.numel()
    return base if base is not None and whole and base.is_contiguous() and x.is_contiguous() else x


def _check_operands(layer: Fp8Linear, input: Any, weight: Any, bias: Any) -> None:
    for name, tensor in (("input", input), ("weight", weight), ("bias", bias)):
        if tensor is not None and not is_dtensor(tensor):
            raise TypeError(
                f"{layer._label()} got DTensors beside a plain {name}. Under tensor parallelism "
                "all must be DTensors; under FSDP, call the layer through its sharded module"
            )
        if tensor is not None and tensor.device_mesh != input.device_mesh:
            raise ValueError(
                f"{layer._label()} has its input on {input.device_mesh} "
                f"but its {name} on {tensor.device_mesh}"
            )
