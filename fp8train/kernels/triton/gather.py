"""Reading tiles of a padded matrix, whose rows a table takes from another.

`source` is that other matrix's pointer and two strides, then the padded matrix's rows and columns.
`gather` is the table, then an "expert" producer's `up` with its two strides, then its `factors`.
Where the table is None, `source` is read as it is. A tile never reaches past the padded rows.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats import grouped
from fp8train.kernels.interface import Producer
from fp8train.kernels.triton.memory import (
    load_patches,
    load_tile,
    patch_accesses,
    patches_as_tile,
    widest_load,
)
from fp8train.kernels.triton.numerics import swiglu, widen

GROUP_ROWS = tl.constexpr(grouped.GROUP_ROWS)

Gather = tuple[Any, ...]
# Not plain None, since Triton 3.6 cannot ask whether a tuple that holds a None is None.
NO_GATHER: Gather = (None,)


def gather_arguments(groups: grouped.Groups, producer: Producer | None) -> Gather:
    up, factors = (None, None) if producer is None else producer.tensors
    return groups.sources, up, *((None, None) if up is None else up.stride()), factors


def widest_gather(x: Tensor, gather: Gather) -> int:
    """The `widest_load` that suits both `x` and `up`."""
    return widest_load(x) if gather[1] is None else min(widest_load(x), widest_load(gather[1]))


@triton.jit
def _load(matrix: tl.tuple, taken: tl.tensor, c: tl.tensor, cols: tl.tensor) -> tl.tensor:
    pointers = matrix[0] + c.to(tl.int64) * matrix[2] + taken.to(tl.int64) * matrix[1]
    return widen(tl.load(pointers, (taken >= 0) & (c < cols), other=0.0))


@triton.jit
def _produce(source: tl.tuple, gather: tl.tuple, taken: tl.tensor, c: tl.tensor) -> tl.tensor:
    """The fp32 values of rows `taken` and columns `c`, which broadcast; zeros in the padding."""
    cols = source[4]
    tile = _load(source, taken, c, cols)
    if gather[1] is not None:
        tile = swiglu(tile, _load((gather[1], gather[2], gather[3]), taken, c, cols))
    if gather[4] is not None:
        # A factor that is negative or not finite must leave the padding of its row zero.
        tile *= tl.where(c < cols, tl.load(gather[4] + taken, taken >= 0, other=0.0), 0.0)
    return tile


@triton.jit
def read_tile(source: tl.tuple, gather: tl.tuple, r: tl.tensor, c: tl.tensor) -> tl.tensor:
    """As `load_tile`."""
    x, row_stride, col_stride, rows, cols = source
    if gather[0] is None:
        tile = load_tile(x, row_stride, col_stride, r, c, rows, cols)
    else:
        tile = _produce(source, gather, tl.load(gather[0] + r)[:, None], c[None, :])
    return tile


@triton.jit
def read_patches(
    source: tl.tuple,
    gather: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    WIDEST: tl.constexpr,
) -> tl.tensor:
    """As `load_patches`."""
    if gather[0] is None:
        tile = load_patches(source, top, left, ROWS, COLS, DEPTH, RUN, WIDEST)
    else:
        r, depth, c = patch_accesses(ROWS, COLS, DEPTH, RUN, min(RUN, WIDEST))
        accesses = _produce(source, gather, tl.load(gather[0] + (top + r) + depth), left + c)
        tile = patches_as_tile(accesses, ROWS, COLS, DEPTH, RUN)
    return tile
