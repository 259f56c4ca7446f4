"""`dispatch`, for the grouped functions. `Backend` describes each."""

import torch
from torch import Tensor

from fp8train.formats import Scheme
from fp8train.formats.grouped import GroupedTensor, Groups
from fp8train.kernels.dispatch import is_traced
from fp8train.kernels.grouped_ops import to_tensors, unflatten_cast
from fp8train.kernels.interface import Delayed, GroupedCast, GroupedEpilogue, Producer
from fp8train.kernels.ops import backend_for


def cast(
    x: Tensor,
    groups: Groups,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    backend: str,
    *,
    delayed: Delayed | None = None,
    counter: Tensor | None = None,
    producer: Producer | None = None,
    after: Tensor | None = None,
) -> GroupedCast:
    """`after` is as in `dispatch.cast`. No tensor carries autograd history."""
    if not is_traced(x):
        return backend_for(backend, x).grouped_cast(
            x, groups, rowwise, columnwise, delayed, counter, producer
        )
    tensors = torch.ops.fp8train.grouped_cast(
        x,
        list(groups),
        "" if rowwise is None else rowwise.key,
        "" if columnwise is None else columnwise.key,
        None if delayed is None else delayed.gain,
        0.0 if delayed is None else delayed.window,
        backend,
        counter,
        [] if producer is None else list(producer.tensors),
        after,
    )
    return unflatten_cast(tensors, x, groups, rowwise, columnwise)


def matmul(
    a: GroupedTensor, b: GroupedTensor, backend: str, promote_every: int, epilogue: GroupedEpilogue
) -> Tensor:
    if not is_traced(a.data):
        return backend_for(backend, a.data, b.data).grouped_matmul(a, b, promote_every, epilogue)
    return torch.ops.fp8train.grouped_matmul(
        *(to_tensors(a), to_tensors(b), *epilogue),
        *(a.scheme.key, a.shape[1], b.scheme.key, b.shape[1], b.across),
        *(backend, promote_every),
    )


def outer(
    a: GroupedTensor, b: GroupedTensor, backend: str, promote_every: int, out_dtype: torch.dtype
) -> Tensor:
    if not is_traced(a.data):
        return backend_for(backend, a.data, b.data).grouped_outer(a, b, promote_every, out_dtype)
    return torch.ops.fp8train.grouped_outer(
        *(to_tensors(a), to_tensors(b), out_dtype),
        *(a.scheme.key, b.scheme.key, a.shape[1], backend, promote_every),
    )


def sum_groups(
    x: Tensor, groups: Groups, factors: Tensor | None, out_dtype: torch.dtype, backend: str
) -> Tensor:
    if not is_traced(x):
        return backend_for(backend, x).sum_groups(x, groups, factors, out_dtype)
    return torch.ops.fp8train.sum_groups(x, list(groups), factors, out_dtype, backend)


def expert_backward(
    grad: Tensor, x: Tensor, gated: bool, factors: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    if not is_traced(grad):
        return backend_for(backend, grad).expert_backward(grad, x, gated, factors)
    return torch.ops.fp8train.expert_backward(grad, x, gated, factors, backend)
