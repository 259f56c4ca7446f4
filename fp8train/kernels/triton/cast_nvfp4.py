"""The NVFP4 cast, its global gains guarded as `guard.py` describes.

One read of a 64×64 tile from memory gives both packed copies, the transposed one optionally
rotated, and writes the E4M3 block scales straight to their swizzled places.
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from fp8train.formats.scheme import round_up
from fp8train.kernels.interface import Cast, Delayed
from fp8train.kernels.triton import guard
from fp8train.kernels.triton.guard import finish_column_sums, frozen_gain, report_amax, settle_gain
from fp8train.kernels.triton.memory import store_column_sums
from fp8train.kernels.triton.numerics import finite_magnitude
from fp8train.kernels.triton.nvfp4_tiles import (
    BLOCKS,
    TILE,
    cast_columns,
    cast_rows,
    finite_amax,
    load_columns,
    load_rows,
)
from fp8train.kernels.triton.runtime import launch, target_of

LARGEST = tl.constexpr(448.0 * 6.0)


@triton.jit(do_not_specialize=["rows"])
def cast_nvfp4_first(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    out: tl.tuple,
    out_t: tl.tuple,
    counter: tl.tensor,
    gain: tl.tensor,
    pending: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    ROTATE: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`ROTATE` is 0 or 1, and so also the lane of the transposed copy."""
    source = (x, row_stride, col_stride, rows, cols)
    left = tl.program_id(0) * TILE
    if gain is not None:
        frozen, frozen_t = frozen_gain(gain, 0), frozen_gain(gain, ROTATE)
    amax, amax_t = tl.zeros([TILE, TILE // 8], tl.float32), tl.zeros([BLOCKS, TILE], tl.float32)
    total = tl.zeros([16, TILE], tl.float32)
    for top in range(tl.program_id(1) * TILE, tl.cdiv(rows, 128) * 128, tl.num_programs(1) * TILE):
        tile = load_rows(source, top, left)
        if out is not None or not ROTATE:
            amax = tl.maximum(amax, tl.max(finite_magnitude(tile).reshape(TILE, TILE // 8, 8), 2))
        if sums is not None:
            total += tl.sum(tile.reshape(TILE // 16, 16, TILE), 0)
        if out is not None and gain is not None:
            cast_rows(tile, frozen, source, out, counter, top, left, SQUARE, ARCH)
        if out_t is not None:
            run = load_columns(source, top, left, ROTATE)
            if ROTATE:
                amax_t = finite_amax(amax_t, run)
            if gain is not None:
                cast_columns(run, frozen_t, source, out_t, counter, top, left, SQUARE, ARCH)
    report_amax(tl.max(amax), partials, pending, 0)
    if ROTATE:
        report_amax(tl.max(amax_t), partials, pending, 1)
    store_column_sums(sums, total, tl.program_id(1), left + tl.arange(0, TILE), cols)
    if partials is None:
        _store_gains(out, frozen, out_t, frozen_t)


@triton.jit
def _store_gains(out: tl.tuple, gain: tl.tensor, out_t: tl.tuple, gain_t: tl.tensor) -> None:
    first = tl.program_id(0) + tl.program_id(1) == 0
    if out is not None:
        tl.store(out[2], gain, first)
    if out_t is not None:
        tl.store(out_t[2], gain_t, first)


@triton.jit(do_not_specialize=["rows", "groups"])
def cast_nvfp4_second(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    out: tl.tuple,
    out_t: tl.tuple,
    counter: tl.tensor,
    gain: tl.tensor,
    pending: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    ROTATE: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
    column_sum: tl.tensor,
    groups: tl.tensor,
    floor: tl.tensor,
) -> None:
    source = (x, row_stride, col_stride, rows, cols)
    strips = tl.cdiv(cols, 128) * (128 // TILE)
    count = groups * strips
    chosen, recast = settle_gain(partials, count, gain, pending, floor, LARGEST, 0)
    chosen_t, recast_t = chosen, recast
    if ROTATE:
        chosen_t, recast_t = settle_gain(partials, count, gain, pending, floor, LARGEST, 1)
        # Casting the other copy again under its frozen gain rewrites the same bytes.
        recast = recast_t if out is None else recast | recast_t
    _store_gains(out, chosen, out_t, chosen_t)
    finish_column_sums(sums, column_sum, groups, cols)
    if recast:
        tiles = tl.cdiv(rows, 128) * (128 // TILE) * strips
        for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
            top, left = index // strips * TILE, index % strips * TILE
            if out is not None:
                tile = load_rows(source, top, left)
                cast_rows(tile, chosen, source, out, counter, top, left, SQUARE, ARCH)
            if out_t is not None:
                run = load_columns(source, top, left, ROTATE)
                cast_columns(run, chosen_t, source, out_t, counter, top, left, SQUARE, ARCH)


def cast(x: Tensor, out: Cast, delayed: Delayed | None, counter: Tensor | None) -> None:
    rowwise, columnwise, column_sum = out
    either = columnwise or rowwise
    assert either is not None
    scheme, (rows, cols), target = either.scheme, x.shape, target_of(x)
    # The tiles go as far as the swizzled scales' padding does.
    extent = (round_up(rows, 128), round_up(cols, 128))
    strips, groups, programs = guard.grids(*extent, TILE.value, TILE.value, target)
    gain, pending, window = delayed or (None, None, 0.0)
    two_passes = gain is None or window > 0
    sums = None if column_sum is None else x.new_empty((groups, cols), dtype=float32)
    shared = (
        *(x, *x.stride(), rows, cols),
        *(q and (q.data, q.scales, q.global_gain) for q in (rowwise, columnwise)),
        *(counter if scheme.stochastic else None, gain, pending),
        x.new_empty((2 * strips * groups,), dtype=float32) if two_passes else None,
        *(sums, int(scheme.hadamard), scheme.block_rows > 1, target.arch),
    )
    launch(cast_nvfp4_first, (strips, groups), x, shared)
    if two_passes:
        floor = scheme.largest / window if window else 0.0
        launch(cast_nvfp4_second, (programs,), x, (*shared, column_sum, groups, floor))
    else:
        guard.sum_parts(sums, column_sum)
