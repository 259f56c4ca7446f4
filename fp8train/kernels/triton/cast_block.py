"""The casts whose scales are local: blockwise (1×128 or 128×128, fp32) and MXFP8 (1×32, E8M0).

One read of a tile gives both copies. Blockwise scales are stored column-major; MXFP8 scales go
straight to their swizzled places. Tiles are 128×128, and 128×64 for MXFP8. A thread holds an 8×8
patch, so it has whole words of both copies: the rows go out directly, and the columns through
shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.scheme import ceil_div, round_up
from fp8train.kernels.interface import Cast
from fp8train.kernels.triton import guard
from fp8train.kernels.triton.gather import NO_GATHER, Gather, read_patches, widest_gather
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import (
    block_scale_offsets,
    store_patches,
    store_swizzled,
    store_tile,
    widest_load,
)
from fp8train.kernels.triton.numerics import (
    INFINITY_BITS,
    gain_for,
    larger_or_nan,
    max_or_nan,
    nan_like,
    scale_for,
)
from fp8train.kernels.triton.packing import even_and_odd, pack_bytes, pack_e4m3

ROWS, PATCH = tl.constexpr(128), tl.constexpr(8)


@triton.jit
def _reduce_rows(tile: tl.tensor, SUM: tl.constexpr) -> tl.tensor:
    """The sum or the maximum of each row of `[n, 128]`, twice: one for each of the `2n` threads.

    Splitting what lies in different threads makes Triton exchange the patches' results once,
    through shared memory. Its own reduction takes more shuffles and barriers, and leaves each
    thread with eight rows to finish.
    """
    runs = tile.reshape(tile.shape[0], 128 // PATCH, PATCH)
    parts = tl.sum(runs, 2) if SUM else max_or_nan(runs, 2)
    for _ in tl.static_range(3):
        even, odd = even_and_odd(parts)
        parts = even + odd if SUM else larger_or_nan(even, odd)
    whole = tl.sum(parts, 1) if SUM else max_or_nan(parts, 1)
    return whole[:, None].broadcast_to(parts.shape)


@triton.jit
def _store_once(out: tl.tensor, twice: tl.tensor, count: tl.tensor) -> None:
    """Store the first `count` results of `_reduce_rows` from the threads that hold them."""
    thread = tl.arange(0, twice.numel)
    index = thread // 2
    tl.store(out + index, twice.reshape(twice.numel), (thread % 2 == 0) & (index < count))


@triton.jit
def _scale_mxfp8(
    tile: tl.tensor, scales: tl.tensor, top: tl.tensor, left: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """Blocks outside the matrix hold zeros, so their exponent is the 0 that padding needs."""
    HEIGHT: tl.constexpr = tile.shape[0]
    COUNT: tl.constexpr = tile.shape[1] // 32
    blocks = tile.reshape(HEIGHT, COUNT, 32)
    amax = max_or_nan(tl.abs(blocks), 2)
    # The exponent of amax / 448, rounded up so that nothing clips.
    bits = (amax * (1 / 448)).to(tl.uint32, bitcast=True)
    exponent = ((tl.minimum(bits, INFINITY_BITS) + 0x7FFFFF) >> 23).to(tl.int32)
    if COUNT == 4:
        packed = pack_bytes(exponent, 0)
    else:
        low, high = even_and_odd(exponent)
        packed = (low + high * 256).to(tl.int16)
    store_swizzled(scales, packed, top, left // 32, tl.cdiv(cols, 32))
    gain = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    gain = tl.where(exponent == 255, nan_like(gain), gain)
    return (blocks * gain[:, :, None]).reshape(HEIGHT, COUNT * 32)


@triton.jit
def _scale_blockwise(
    tile: tl.tensor,
    square_gain: tl.tensor,
    scales: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
) -> tl.tensor:
    if square_gain is not None:
        offset = block_scale_offsets(top // 128, left // 128, tl.cdiv(rows, 128))
        tl.store(scales + offset, scale_for(square_gain, POWER_OF_TWO))
        scaled = tile * square_gain
    else:
        gain = gain_for(_reduce_rows(tl.abs(tile), False), 448.0, POWER_OF_TWO)
        offset = block_scale_offsets(top, left // 128, rows)
        _store_once(scales + offset, scale_for(gain, POWER_OF_TWO), rows - top)
        # Taking one gain by a reduction and a reshape keeps Triton from moving the work above to
        # every thread of the row.
        scaled = tile * max_or_nan(gain, 1).reshape(128, 1)
    return scaled


@triton.jit
def _quantize(
    tile: tl.tensor,
    square_gain: tl.tensor,
    scales: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    SCALING: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> tl.tensor:
    """Store the scales of blocks that run along the rows, and return the codes as words."""
    if SCALING == "mxfp8":
        scaled = _scale_mxfp8(tile, scales, top, left, cols)
    else:
        scaled = _scale_blockwise(tile, square_gain, scales, top, left, rows, POWER_OF_TWO)
    # A NaN gain marks the whole block, but must leave its padding zero.
    inside = cols - left - 4 * tl.arange(0, tile.shape[1] // 4)
    keep = tl.where(inside < 4, (1 << 8 * (tl.maximum(inside, 0) & 3)) - 1, -1)
    return pack_e4m3(scaled) & keep[None, :]


@triton.jit(do_not_specialize=["rows"])
def cast_block(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    gather: tl.tuple,
    out: tl.tensor,
    scales: tl.tensor,
    out_t: tl.tensor,
    scales_t: tl.tensor,
    sums: tl.tensor,
    WIDEST: tl.constexpr,
    COLS: tl.constexpr,
    SCALING: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    strips = tl.cdiv(cols, 128) * (128 // COLS)
    down, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    top, left = down * ROWS, strip * COLS
    source = (x, row_stride, col_stride, rows, cols)
    tile = read_patches(source, gather, top, left, ROWS, COLS, PATCH, PATCH, WIDEST)
    if sums is not None:
        _store_once(sums + down.to(tl.int64) * cols + left, _reduce_rows(tile.T, True), cols - left)
    gain = None
    if SCALING == "square":
        gain = gain_for(max_or_nan(tl.abs(tile), None), 448.0, POWER_OF_TWO)
    if out is not None:
        words = _quantize(tile, gain, scales, top, left, rows, cols, SCALING, POWER_OF_TWO)
        out, width = out.to(tl.pointer_type(tl.int32)), tl.cdiv(cols, 16) * 4
        store_patches(out, words, top, strip * (COLS // 4), rows, width, PATCH, PATCH // 4)
    if out_t is not None:
        words = _quantize(tile.T, gain, scales_t, left, top, cols, rows, SCALING, POWER_OF_TWO)
        out_t, width = out_t.to(tl.pointer_type(tl.int32)), tl.cdiv(rows, 16) * 4
        r, c = left + tl.arange(0, COLS), down * (ROWS // 4) + tl.arange(0, ROWS // 4)
        store_tile(out_t, words, r, c, cols, width)


def cast(x: Tensor, out: Cast, gather: Gather = NO_GATHER) -> None:
    rowwise, columnwise, column_sum = out
    either = rowwise or columnwise
    assert either is not None
    scheme, (rows, cols) = either.scheme, either.shape if rowwise else either.shape[::-1]
    if scheme.kind == "mxfp8":
        scaling, tile_cols = "mxfp8", 64
    else:
        scaling, tile_cols = "square" if scheme.block_rows > 1 else "strip", 128
    # The tiles go as far as the swizzled scales' padding does.
    down, strips = ceil_div(rows, ROWS.value), round_up(cols, 128) // tile_cols
    sums = None if column_sum is None else x.new_empty((down, cols), dtype=torch.float32)
    widest = widest_load(x) if gather is NO_GATHER else widest_gather(x, gather)
    arguments = (
        *(x, *x.stride(), rows, cols, gather),
        *(t for q in (rowwise, columnwise) for t in (q and q.data, q and q.scales)),
        *(sums, widest, tile_cols, scaling, scheme.power_of_two),
    )
    warps = tile_cols // 16  # a thread for each patch
    # Beyond 128 registers, a processor would hold only one program of 8 warps, or three of 4.
    registers = 128 if warps == 8 or gather is not NO_GATHER else None
    launch(cast_block, (down * strips,), x, arguments, warps, 0, registers)
    guard.sum_parts(sums, column_sum)
