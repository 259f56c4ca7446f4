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
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import store_column_sums, widest_load
from fp8train.kernels.triton.noise import noise_key
from fp8train.kernels.triton.numerics import (
    INFINITY_BITS,
    finite_magnitude,
    larger_or_nan,
    magnitude_bits,
    max_or_nan,
)
from fp8train.kernels.triton.nvfp4_tiles import (
    BLOCKS,
    TILE,
    cast_blocks,
    load_blocks,
    rotate_blocks,
)
from fp8train.kernels.triton.runtime import target_of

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
    WIDEST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROTATE: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`ROTATE` is 0 or 1, and so also the lane of the transposed copy. With `TRANSPOSED`, the
    first five arguments describe the transpose of the matrix to cast.
    """
    source = (x, row_stride, col_stride, rows, cols)
    if TRANSPOSED:
        rows, cols = cols, rows
    left = tl.program_id(0) * TILE
    frozen = None if gain is None else frozen_gain(gain, 0)
    frozen_t = None if gain is None else frozen_gain(gain, ROTATE)
    walk = (left, tl.program_id(1), tl.cdiv(rows, 128) * (128 // TILE), tl.num_programs(1))
    copies, report = (out, out_t), (partials, pending, 1)
    cast_strip(
        source,
        (None,),  # no gather
        walk,
        copies,
        frozen,
        frozen_t,
        counter,
        report,
        sums,
        WIDEST,
        TRANSPOSED,
        ROTATE,
        SQUARE,
        ARCH,
    )
    if partials is None:
        _store_gains(out, frozen, out_t, frozen_t)


@triton.jit
def cast_strip(
    source: tl.tuple,
    gather: tl.tuple,
    walk: tl.tuple,
    copies: tl.tuple,
    frozen: tl.tensor,
    frozen_t: tl.tensor,
    counter: tl.tensor,
    report: tl.tuple,
    sums: tl.tensor,
    WIDEST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROTATE: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One program's share of a first pass.

    `walk` is the strip's left, and the range of its tiles. `copies` is both `out`s.
    `report` is the partial amaxes, the pending ones, and the place of the rotated copy's lane.
    """
    rows, cols = source[4 if TRANSPOSED else 3], source[3 if TRANSPOSED else 4]
    left, first, last, step = walk
    out, out_t = copies
    partials, pending, lane_t = report
    key = None if counter is None else noise_key(counter, 0)
    key_t = None if counter is None else noise_key(counter, 1)
    amax, amax_t = tl.zeros([TILE, BLOCKS], tl.float32), tl.zeros([TILE, BLOCKS], tl.float32)
    total = tl.zeros([TILE, BLOCKS], tl.float32)
    for down in range(first, last, step):
        top = down * TILE
        # Columns come first: otherwise their many masks take registers while the rows are cast.
        if out_t is not None or sums is not None:
            tile = load_blocks(source, gather, left, top, WIDEST, not TRANSPOSED)
        if sums is not None:
            total += tl.sum(tile.reshape(TILE, BLOCKS, 16), 2)
        if out_t is not None:
            if ROTATE:
                tile = rotate_blocks(tile, source, gather)
            place = (left, top, cols, rows)
            seen = cast_blocks(tile, frozen_t, key_t, out_t, place, not TRANSPOSED, SQUARE, ARCH)
            if ROTATE:
                amax_t = larger_or_nan(amax_t, seen)
            elif out is None:
                amax = larger_or_nan(amax, seen)
        if out is not None:
            tile = load_blocks(source, gather, top, left, WIDEST, TRANSPOSED)
            place = (top, left, rows, cols)
            seen = cast_blocks(tile, frozen, key, out, place, TRANSPOSED, SQUARE, ARCH)
            amax = larger_or_nan(amax, seen)
    plain = _finite_amax(amax, source, gather, walk, WIDEST, TRANSPOSED, False)
    report_amax(plain, partials, pending, 0)
    if ROTATE:
        rotated = _finite_amax(amax_t, source, gather, walk, WIDEST, TRANSPOSED, True)
        report_amax(rotated, partials, pending, lane_t)
    store_column_sums(sums, total.T, first, left + tl.arange(0, TILE), cols)


@triton.jit
def _finite_amax(
    seen: tl.tensor,
    source: tl.tuple,
    gather: tl.tuple,
    walk: tl.tuple,
    WIDEST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROTATE: tl.constexpr,
) -> tl.tensor:
    """The largest finite magnitude in this program's tiles, given the largest of their blocks.

    inf or NaN hides the rest of its block. That is rare, so the tiles are then read again.
    """
    left, first, last, step = walk
    amax = max_or_nan(seen, None)
    if magnitude_bits(amax) >= INFINITY_BITS:
        finite = tl.zeros([TILE, BLOCKS], tl.float32)
        for top in range(first * TILE, last * TILE, step * TILE):
            tile = load_blocks(source, gather, left, top, WIDEST, not TRANSPOSED)
            if ROTATE:
                tile = rotate_blocks(tile, source, gather)
            finite = tl.maximum(finite, tl.max(finite_magnitude(tile).reshape(TILE, BLOCKS, 16), 2))
        amax = tl.max(finite)
    return amax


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
    WIDEST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROTATE: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
    column_sum: tl.tensor,
    groups: tl.tensor,
    floor: tl.tensor,
) -> None:
    source = (x, row_stride, col_stride, rows, cols)
    if TRANSPOSED:
        rows, cols = cols, rows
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
        key = None if counter is None else noise_key(counter, 0)
        key_t = None if counter is None else noise_key(counter, 1)
        tiles = tl.cdiv(rows, 128) * (128 // TILE) * strips
        for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
            top, left = index // strips * TILE, index % strips * TILE
            copies = (out, chosen, out_t, chosen_t)
            cast_tile(
                source,
                (None,),  # no gather
                top,
                left,
                copies,
                key,
                key_t,
                WIDEST,
                TRANSPOSED,
                ROTATE,
                SQUARE,
                ARCH,
            )


@triton.jit
def cast_tile(
    source: tl.tuple,
    gather: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    copies: tl.tuple,
    key: tl.tensor,
    key_t: tl.tensor,
    WIDEST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROTATE: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One tile of a second pass. `copies` is each `out` with its gain."""
    rows, cols = source[4 if TRANSPOSED else 3], source[3 if TRANSPOSED else 4]
    out, gain, out_t, gain_t = copies
    if out is not None:
        tile = load_blocks(source, gather, top, left, WIDEST, TRANSPOSED)
        cast_blocks(tile, gain, key, out, (top, left, rows, cols), TRANSPOSED, SQUARE, ARCH)
    if out_t is not None:
        tile = load_blocks(source, gather, left, top, WIDEST, not TRANSPOSED)
        if ROTATE:
            tile = rotate_blocks(tile, source, gather)
        place = (left, top, cols, rows)
        cast_blocks(tile, gain_t, key_t, out_t, place, not TRANSPOSED, SQUARE, ARCH)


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
    # Loads are wide only along the rows that lie in memory.
    transposed = x.stride(0) == 1 and not x.is_contiguous()
    stored = x.t() if transposed else x
    shared = (
        *(stored, *stored.stride(), *stored.shape),
        *(q and (q.data, q.scales, q.global_gain) for q in (rowwise, columnwise)),
        *(counter if scheme.stochastic else None, gain, pending),
        x.new_empty((2 * strips * groups,), dtype=float32) if two_passes else None,
        *(sums, widest_load(stored), transposed),
        *(int(scheme.hadamard), scheme.block_rows > 1, target.arch),
    )
    # Told no budget, ptxas takes registers that leave no room for a fourth program. From
    # sm_100 on, it would spill under that budget.
    registers = 128 if target.arch < 100 else None
    launch(cast_nvfp4_first, (strips, groups), x, shared, 4, 0, registers)
    if two_passes:
        floor = scheme.largest / window if window else 0.0
        launch(cast_nvfp4_second, (programs,), x, (*shared, column_sum, groups, floor))
    else:
        guard.sum_parts(sums, column_sum)
