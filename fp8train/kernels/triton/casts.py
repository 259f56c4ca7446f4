"""Choosing the cast kernel for a scheme."""

import torch
from torch import Tensor

from fp8train.formats import Scheme
from fp8train.formats.grouped import Groups
from fp8train.kernels.interface import (
    Cast,
    Delayed,
    GroupedCast,
    Producer,
    allocate_cast,
    allocate_grouped,
    as_matrix,
)
from fp8train.kernels.triton import (
    cast_block,
    cast_nvfp4,
    cast_row,
    cast_tensor,
    grouped_cast_nvfp4,
    grouped_cast_tensor,
)
from fp8train.kernels.triton.gather import gather_arguments


def cast(
    x: Tensor,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    delayed: Delayed | None,
    counter: Tensor | None,
    column_sum: torch.dtype | None,
    producer: Producer | None,
) -> Cast:
    scheme = rowwise or columnwise
    assert scheme is not None
    kind, contiguous = scheme.kind, x.is_contiguous()
    if kind != "tensor" or not contiguous:
        x = as_matrix(x)
        contiguous = x.is_contiguous()
    if column_sum and (not contiguous or x.data_ptr() % 16):
        # The order of a sum follows the layout that a tile is loaded in, and must not vary.
        x, contiguous = x.detach().clone(memory_format=torch.contiguous_format), True
    copies = out = allocate_cast(x, rowwise, columnwise, column_sum)
    if kind == "nvfp4":
        cast_nvfp4.cast(x, out, delayed, counter)
        return out
    if not contiguous and x.stride(0) == 1 and producer is None:
        # Loads are wide only along rows, and these schemes treat both directions alike.
        x, copies = x.t(), Cast(out.columnwise, out.rowwise, None)
    if kind == "tensor":
        cast_tensor.cast(x, copies, delayed, producer)
    elif kind == "row":
        cast_row.cast(x, copies)
    else:
        cast_block.cast(x, copies)
    return out


def grouped_cast(
    x: Tensor,
    groups: Groups,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    delayed: Delayed | None,
    counter: Tensor | None,
    producer: Producer | None,
) -> GroupedCast:
    scheme = rowwise or columnwise
    assert scheme is not None
    out = allocate_grouped(x, groups, rowwise, columnwise, delayed)
    gather = gather_arguments(groups, producer)
    if scheme.kind == "tensor":
        grouped_cast_tensor.cast(x, groups, gather, out, delayed)
    elif scheme.kind == "nvfp4":
        grouped_cast_nvfp4.cast(x, groups, gather, out, delayed, counter)
    elif scheme.kind == "row":
        cast_row.cast(x, Cast(out.rowwise, out.columnwise, None), gather, groups)
    else:
        cast_block.cast(x, Cast(out.rowwise, out.columnwise, None), gather)
    return out
