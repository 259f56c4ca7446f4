"""The backends as `torch.ops.fp8train.*`, with the shapes that fake tensors see."""

import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.kernels import backends, reference
from fp8train.kernels.bounds import PROMOTION_DEPTH
from fp8train.kernels.interface import Backend, Cast, Delayed, Epilogue, Producer, allocate_cast


def backend_for(name: str, x: Tensor, other: Tensor | None = None) -> Backend:
    """The backend for these operands. An empty one leaves a kernel nothing to do."""
    backend = backends.resolve(name, x.device)
    if x.numel() == 0 or (other is not None and other.numel() == 0):
        return typing.cast(Backend, reference)
    return backend


def _flatten_cast(cast: Cast) -> list[Tensor]:
    """Each tensor once, since an operator's outputs may not alias."""
    tensors: list[Tensor | None] = []
    for q in (cast.rowwise, cast.columnwise):
        if q is not None:
            shared = bool(tensors) and q.scheme.kind == "tensor"
            tensors += [q.data, None if shared else q.scales, q.global_gain]
    return [t for t in (*tensors, cast.column_sum) if t is not None]


def unflatten_cast(
    tensors: Sequence[Tensor],
    x: Tensor,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    column_sum: torch.dtype | None,
) -> Cast:
    rest = list(tensors)
    rows, cols = x.shape
    copies: list[QuantizedTensor | None] = []
    for scheme, down, across in ((rowwise, rows, cols), (columnwise, cols, rows)):
        if scheme is None:
            copies.append(None)
            continue
        first = copies[0] if copies and scheme.kind == "tensor" else None
        data = rest.pop(0)
        scales = rest.pop(0) if first is None else first.scales
        gain = rest.pop(0) if scheme.kind == "nvfp4" else None
        shape = (down, scheme.logical_cols(across))
        copies.append(QuantizedTensor(data, scales, scheme, shape, gain))
    return Cast(copies[0], copies[1], rest.pop(0) if column_sum else None)


def _scheme(key: str) -> Scheme | None:
    return Scheme.from_key(key) if key else None


def _new_amax(x: Tensor, gain: Tensor | None) -> Tensor:
    return x.new_zeros((0,) if gain is None else gain.shape, dtype=torch.float32)


@torch.library.custom_op("fp8train::cast", mutates_args=())
def _cast(
    x: Tensor,
    rowwise: str,
    columnwise: str,
    backend: str,
    gain: Tensor | None,
    window: float,
    counter: Tensor | None,
    column_sum: torch.dtype | None,
    producer: str,
    producer_tensors: Sequence[Tensor | None],
    after: Tensor | None = None,
) -> list[Tensor]:
    amax = _new_amax(x, gain)
    cast = backend_for(backend, x).cast(
        x,
        _scheme(rowwise),
        _scheme(columnwise),
        None if gain is None else Delayed(gain, amax, window),
        counter,
        column_sum,
        Producer(producer, tuple(producer_tensors)) if producer else None,
    )
    return [*_flatten_cast(cast), amax]


@_cast.register_fake
def _(
    x: Tensor,
    rowwise: str,
    columnwise: str,
    backend: str,
    gain: Tensor | None,
    window: float,
    counter: Tensor | None,
    column_sum: torch.dtype | None,
    *producer: Any,
) -> list[Tensor]:
    cast = allocate_cast(x, _scheme(rowwise), _scheme(columnwise), column_sum)
    return [*_flatten_cast(cast), _new_amax(x, gain)]


@torch.library.custom_op("fp8train::matmul", mutates_args=())
def _matmul(
    a: Tensor,
    a_scales: Tensor,
    a_gain: Tensor | None,
    a_scheme: str,
    b: Tensor,
    b_scales: Tensor,
    b_gain: Tensor | None,
    b_scheme: str,
    depth: int,
    backend: str,
    fast_accum: bool,
    bias: Tensor | None,
    record_amax: bool,
    scale_result: Tensor | None,
    out_dtype: torch.dtype,
    promote_every: int = PROMOTION_DEPTH,
) -> tuple[Tensor, Tensor]:
    qa = QuantizedTensor(a, a_scales, Scheme.from_key(a_scheme), (a.shape[0], depth), a_gain)
    qb = QuantizedTensor(b, b_scales, Scheme.from_key(b_scheme), (b.shape[0], depth), b_gain)
    amax = a.new_zeros((int(record_amax),), dtype=torch.float32)
    epilogue = Epilogue(bias, amax if record_amax else None, scale_result, out_dtype)
    interval = 0 if fast_accum else promote_every
    return backend_for(backend, a, b).matmul(qa, qb, interval, epilogue), amax


@_matmul.register_fake
def _(*args: Any) -> tuple[Tensor, Tensor]:
    a, b, (record_amax, _, out_dtype) = args[0], args[4], args[12:15]
    out = a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype)
    return out, a.new_empty((int(record_amax),), dtype=torch.float32)


@torch.library.custom_op("fp8train::row_moments", mutates_args=())
def _row_moments(x: Tensor, eps: float, center: bool, backend: str) -> list[Tensor]:
    return [t for t in backend_for(backend, x).row_moments(x, eps, center) if t is not None]


@_row_moments.register_fake
def _(x: Tensor, eps: float, center: bool, backend: str) -> list[Tensor]:
    return [x.new_empty(x.shape[:1], dtype=torch.float32) for _ in range(1 + center)]


@torch.library.custom_op("fp8train::norm_backward", mutates_args=())
def _norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    return backend_for(backend, grad).norm_backward(grad, x, mean, rstd, weight)


@_norm_backward.register_fake
def _(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((2, x.shape[1]), dtype=torch.float32)


@torch.library.custom_op("fp8train::swiglu_backward", mutates_args=())
def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return backend_for(backend, grad).swiglu_backward(grad, gate, up)


@_swiglu_backward.register_fake
def _(grad: Tensor, gate: Tensor, up: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape), up.new_empty(up.shape)
