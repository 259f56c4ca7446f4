"""Calls into a backend: directly in eager mode, through registered operators when traced.

An operator costs more host time than a whole launch, so eager code skips it. The operators are
functional, which lets the compiler merge equal casts and recompute them freely; state is
accumulated outside them.
"""

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.kernels import ops
from fp8train.kernels.interface import Cast, Delayed, Epilogue, Producer, as_matrix, with_leading

_PLAIN = (Tensor, torch.nn.Parameter)


def is_traced(x: Tensor) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass must see whole operators.

    A subclass's memory may be absent, as a fake tensor's is, or still awaited from a collective.
    """
    return (
        torch.compiler.is_compiling()
        or type(x) not in _PLAIN
        or torch._C._len_torch_dispatch_stack() > 0
        or x.is_meta
    )


def cast(
    x: Tensor,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    backend: str,
    *,
    delayed: Delayed | None = None,
    counter: Tensor | None = None,
    column_sum: torch.dtype | None = None,
    producer: Producer | None = None,
    after: Tensor | None = None,
) -> Cast:
    """See `Backend.cast`. The producer's tensors carry no autograd history.

    `after` is not read. Depending on a gradient keeps a compiler from moving the cast to forward.
    """
    if not is_traced(x):
        return ops.backend_for(backend, x).cast(
            x, rowwise, columnwise, delayed, counter, column_sum, producer
        )
    x = as_matrix(x)
    *tensors, amax = torch.ops.fp8train.cast(
        x,
        "" if rowwise is None else rowwise.key,
        "" if columnwise is None else columnwise.key,
        backend,
        None if delayed is None else delayed.gain,
        0.0 if delayed is None else delayed.window,
        counter,
        column_sum,
        "" if producer is None else producer.kind,
        [] if producer is None else list(producer.tensors),
        after,
    )
    if delayed is not None and delayed.pending is not None and not x.is_meta:
        delayed.pending.copy_(torch.maximum(delayed.pending, amax))
    return ops.unflatten_cast(tensors, x, rowwise, columnwise, column_sum)


def matmul(
    a: QuantizedTensor, b: QuantizedTensor, backend: str, promote_every: int, epilogue: Epilogue
) -> Tensor:
    """See `Backend.matmul`."""
    if not is_traced(a.data):
        return ops.backend_for(backend, a.data, b.data).matmul(a, b, promote_every, epilogue)
    bias, amax_out, scale_result, out_dtype, leading = epilogue
    out, amax = torch.ops.fp8train.matmul(
        *(a.data, a.scales, a.global_gain, a.scheme.key),
        *(b.data, b.scales, b.global_gain, b.scheme.key),
        *(a.shape[1], backend, promote_every == 0, bias, amax_out is not None),
        *(scale_result, out_dtype, promote_every),
    )
    if amax_out is not None:
        amax_out.copy_(torch.maximum(amax_out, amax.view(amax_out.shape)))
    return with_leading(out, leading)


def row_moments(x: Tensor, eps: float, center: bool, backend: str) -> tuple[Tensor | None, Tensor]:
    """See `Backend.row_moments`."""
    if not is_traced(x):
        return ops.backend_for(backend, x).row_moments(x, eps, center)
    moments = torch.ops.fp8train.row_moments(x, eps, center, backend)
    return moments[0] if center else None, moments[-1]


def norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    """See `Backend.norm_backward`."""
    if not is_traced(grad):
        return ops.backend_for(backend, grad).norm_backward(grad, x, mean, rstd, weight)
    return torch.ops.fp8train.norm_backward(grad, x, mean, rstd, weight, backend)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """See `Backend.swiglu_backward`."""
    if not is_traced(grad):
        return ops.backend_for(backend, grad).swiglu_backward(grad, gate, up)
    return torch.ops.fp8train.swiglu_backward(grad, gate, up, backend)
