"""The cast with one scale per row, and per column for the transposed copy.

A scale depends on a whole row, so there are two reads in 64×128 tiles: one takes the amaxes of
rows and columns, and one writes both copies. In a padded matrix, each group has its own columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.grouped import Groups
from fp8train.formats.scheme import ceil_div
from fp8train.kernels.interface import Cast
from fp8train.kernels.triton import guard
from fp8train.kernels.triton.gather import GROUP_ROWS, NO_GATHER, Gather, read_tile
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import store_column_sums, store_tile
from fp8train.kernels.triton.numerics import gain_for, magnitude_bits, round_to_fp8, scale_for
from fp8train.kernels.triton.runtime import target_of

ROWS, COLS, WARPS = tl.constexpr(64), tl.constexpr(128), 8


@triton.jit
def _group_offset(owners: tl.tensor, down: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Where the group of a tile begins in a `[groups, cols]` matrix."""
    return tl.load(owners + down // (GROUP_ROWS // ROWS)).to(tl.int64) * cols


@triton.jit(do_not_specialize=["rows"])
def row_amaxes(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    gather: tl.tuple,
    owners: tl.tensor,
    amaxes: tl.tensor,
    sums: tl.tensor,
    ROWWISE: tl.constexpr,
    COLUMNWISE: tl.constexpr,
) -> None:
    """`amaxes` holds the columns' magnitude bits, then the rows'. It starts as zeros.

    With `owners` it holds the rows', then the columns' of each group.
    """
    strips = tl.cdiv(cols, COLS)
    down = tl.program_id(0) // strips
    r = down * ROWS + tl.arange(0, ROWS)
    c = tl.program_id(0) % strips * COLS + tl.arange(0, COLS)
    tile = read_tile((x, row_stride, col_stride, rows, cols), gather, r, c)
    bits = magnitude_bits(tile)
    if ROWWISE:
        own = amaxes + cols if owners is None else amaxes
        tl.atomic_max(own + r, tl.max(bits, 1), r < rows, sem="relaxed")
    if COLUMNWISE:
        if owners is not None:
            amaxes += rows + _group_offset(owners, down, cols)
        tl.atomic_max(amaxes + c, tl.max(bits, 0), c < cols, sem="relaxed")
    store_column_sums(sums, tile, down, c, cols)


@triton.jit
def _cast_rows(
    tile: tl.tensor,
    amaxes: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    r: tl.tensor,
    c: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    first: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    amax = tl.load(amaxes + r, r < rows, other=0).to(tl.float32, bitcast=True)
    gain = gain_for(amax, 448.0, POWER_OF_TWO)
    # A NaN gain marks the whole row, but must leave its padding zero.
    scaled = tl.where((c < cols)[None, :], tile * gain[:, None], 0.0)
    codes = round_to_fp8(scaled, tl.float8e4nv, VIA_FP16)
    store_tile(out, codes, r, c, rows, tl.cdiv(cols, 16) * 16)
    if first:
        tl.store(scales + r, scale_for(gain, POWER_OF_TWO), r < rows)


@triton.jit(do_not_specialize=["rows"])
def cast_row(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    gather: tl.tuple,
    owners: tl.tensor,
    amaxes: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    out_t: tl.tensor,
    scales_t: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    strips = tl.cdiv(cols, COLS)
    # Last tile first: those that the other kernel read last are still in the cache.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    down, strip = index // strips, index % strips
    r, c = down * ROWS + tl.arange(0, ROWS), strip * COLS + tl.arange(0, COLS)
    tile = read_tile((x, row_stride, col_stride, rows, cols), gather, r, c)
    if out is not None:
        own = amaxes + cols if owners is None else amaxes
        _cast_rows(tile, own, out, scales, r, c, rows, cols, strip == 0, POWER_OF_TWO, VIA_FP16)
    if out_t is not None:
        tile_t, first = tl.trans(tile), down == 0
        if owners is not None:
            offset = _group_offset(owners, down, cols)
            first |= offset != _group_offset(owners, tl.maximum(down - 1, 0), cols)
            amaxes, scales_t = amaxes + rows + offset, scales_t + offset
        _cast_rows(tile_t, amaxes, out_t, scales_t, c, r, cols, rows, first, POWER_OF_TWO, VIA_FP16)


def cast(x: Tensor, out: Cast, gather: Gather = NO_GATHER, groups: Groups | None = None) -> None:
    rowwise, columnwise, column_sum = out
    either = rowwise or columnwise
    assert either is not None
    (rows, cols), owners, number = x.shape, None, 1
    if groups is not None:
        rows, owners, number = groups.rows, groups.owners, groups.number if columnwise else 0
        if columnwise is not None:
            columnwise.scales.fill_(1.0)  # an empty group has no tile to store its scales
    down = ceil_div(rows, ROWS.value)
    grid = (down * ceil_div(cols, COLS.value),)
    sums = None if column_sum is None else x.new_empty((down, cols), dtype=torch.float32)
    amaxes = x.new_zeros((number * cols + rows,), dtype=torch.int32)
    shared = (x, *x.stride(), rows, cols, gather, owners, amaxes)
    launch(row_amaxes, grid, x, (*shared, sums, bool(rowwise), bool(columnwise)), WARPS)
    copies = (t for q in (rowwise, columnwise) for t in (q and q.data, q and q.scales))
    flags = (either.scheme.power_of_two, target_of(x).arch == 89)
    launch(cast_row, grid, x, (*shared, *copies, *flags), WARPS)
    guard.sum_parts(sums, column_sum)
