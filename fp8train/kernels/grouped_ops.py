"""The grouped functions as `torch.ops.fp8train.*`, with the shapes that fake tensors see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8train.formats import Scheme
from fp8train.formats.grouped import GroupedTensor, Groups
from fp8train.kernels.interface import (
    Delayed,
    GroupedCast,
    GroupedEpilogue,
    Producer,
    allocate_grouped,
)
from fp8train.kernels.ops import backend_for
from fp8train.kernels.reference import grouped_gemms


def to_tensors(q: GroupedTensor) -> list[Tensor | None]:
    return [q.data, q.scales, q.global_gain, *q.groups]


def from_tensors(tensors: Sequence[Any], scheme: Scheme, cols: int, across: bool) -> GroupedTensor:
    data, scales, gain, *tables = tensors
    shape = (data.shape[0], cols)
    return GroupedTensor(data, scales, scheme, shape, gain, groups=Groups(*tables), across=across)


def _flatten_cast(cast: GroupedCast) -> list[Tensor]:
    copies = (q for q in (cast.rowwise, cast.columnwise) if q is not None)
    tensors = [tensor for q in copies for tensor in (q.data, q.scales, q.global_gain)]
    return [tensor for tensor in (*tensors, cast.amax) if tensor is not None]


def unflatten_cast(
    tensors: Sequence[Tensor],
    x: Tensor,
    groups: Groups,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
) -> GroupedCast:
    rest = list(tensors)
    copies: list[GroupedTensor | None] = []
    for scheme, cols, across in ((rowwise, x.shape[1], False), (columnwise, groups.rows, True)):
        if scheme is None:
            copies.append(None)
            continue
        own = [rest.pop(0), rest.pop(0), rest.pop(0) if scheme.kind == "nvfp4" else None]
        copies.append(from_tensors([*own, *groups], scheme, cols, across))
    return GroupedCast(copies[0], copies[1], rest[0] if rest else None)


def _cast_arguments(
    tables: Sequence[Tensor], rowwise: str, columnwise: str, gain: Tensor | None, window: float
) -> tuple[Groups, Scheme | None, Scheme | None, Delayed | None]:
    first, second = (Scheme.from_key(key) if key else None for key in (rowwise, columnwise))
    return Groups(*tables), first, second, None if gain is None else Delayed(gain, None, window)


@torch.library.custom_op("fp8train::grouped_cast", mutates_args=())
def _cast(
    x: Tensor,
    groups: Sequence[Tensor],
    rowwise: str,
    columnwise: str,
    gain: Tensor | None,
    window: float,
    backend: str,
    counter: Tensor | None,
    producer: Sequence[Tensor | None],
    after: Tensor | None,
) -> list[Tensor]:
    arguments = _cast_arguments(groups, rowwise, columnwise, gain, window)
    expert = Producer("expert", tuple(producer)) if producer else None
    return _flatten_cast(backend_for(backend, x).grouped_cast(x, *arguments, counter, expert))


@_cast.register_fake
def _(x: Tensor, *rest: Any) -> list[Tensor]:
    return _flatten_cast(allocate_grouped(x, *_cast_arguments(*rest[:5])))


@torch.library.custom_op("fp8train::grouped_matmul", mutates_args=())
def _matmul(
    a: Sequence[Tensor | None],
    b: Sequence[Tensor | None],
    cols: int,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    places: Tensor | None,
    targets: Tensor | None,
    factors: Tensor | None,
    a_scheme: str,
    a_cols: int,
    b_scheme: str,
    b_cols: int,
    b_across: bool,
    backend: str,
    promote_every: int,
) -> Tensor:
    qa = from_tensors(a, Scheme.from_key(a_scheme), a_cols, False)
    qb = from_tensors(b, Scheme.from_key(b_scheme), b_cols, b_across)
    epilogue = GroupedEpilogue(cols, bias, out_dtype, places, targets, factors)
    return backend_for(backend, qa.data, qb.data).grouped_matmul(qa, qb, promote_every, epilogue)


@_matmul.register_fake
def _(a: Any, b: Any, cols: int, bias: Any, out_dtype: Any, places: Any, *rest: Any) -> Tensor:
    return a[0].new_empty(((a[0] if places is None else places).shape[0], cols), dtype=out_dtype)


@torch.library.custom_op("fp8train::grouped_outer", mutates_args=())
def _outer(
    a: Sequence[Tensor | None],
    b: Sequence[Tensor | None],
    out_dtype: torch.dtype,
    a_scheme: str,
    b_scheme: str,
    depth: int,
    backend: str,
    promote_every: int,
) -> Tensor:
    qa = from_tensors(a, Scheme.from_key(a_scheme), depth, True)
    qb = from_tensors(b, Scheme.from_key(b_scheme), depth, True)
    return backend_for(backend, qa.data, qb.data).grouped_outer(qa, qb, promote_every, out_dtype)


@_outer.register_fake
def _(a: Any, b: Any, out_dtype: torch.dtype, *rest: Any) -> Tensor:
    shape = (Groups(*a[3:]).number, a[0].shape[0], b[0].shape[0])
    return a[0].new_empty(shape, dtype=out_dtype)


@torch.library.custom_op("fp8train::sum_groups", mutates_args=())
def _sum_groups(
    x: Tensor,
    groups: Sequence[Tensor],
    factors: Tensor | None,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return backend_for(backend, x).sum_groups(x, Groups(*groups), factors, out_dtype)


@_sum_groups.register_fake
def _(x: Tensor, groups: Any, factors: Any, out_dtype: torch.dtype, backend: str) -> Tensor:
    return x.new_empty((Groups(*groups).number, x.shape[1]), dtype=out_dtype)


@torch.library.custom_op("fp8train::expert_backward", mutates_args=())
def _expert_backward(
    grad: Tensor, x: Tensor, gated: bool, factors: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    return backend_for(backend, grad).expert_backward(grad, x, gated, factors)


@_expert_backward.register_fake
def _(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:1], dtype=torch.float32)


# The unquantized products are operators too, since tracers take `grouped_mm` in bf16 only.


@torch.library.custom_op("fp8train::multiply_rows", mutates_args=())
def _multiply_rows(a: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    return grouped_gemms.multiply_rows(a, weights, starts)


@_multiply_rows.register_fake
def _(a: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], weights.shape[1]))


@torch.library.custom_op("fp8train::multiply_within", mutates_args=())
def _multiply_within(a: Tensor, b: Tensor, starts: Tensor) -> Tensor:
    return grouped_gemms.multiply_within(a, b, starts)


@_multiply_within.register_fake
def _(a: Tensor, b: Tensor, starts: Tensor) -> Tensor:
    return a.new_empty((starts.shape[0] - 1, a.shape[0], b.shape[0]))
