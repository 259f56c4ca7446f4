"""The NVFP4 cast, its global gains guarded as `guard.py` describes.

One read of a 64×64 tile gives both packed copies, the transposed one optionally rotated, and
writes the E4M3 block scales straight to their swizzled places.
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from fp8train.formats.scheme import round_up
from fp8train.kernels.interface import Cast, Delayed
from fp8train.kernels.triton import guard
from fp8train.kernels.triton.guard import finish_column_sums, frozen_gain, report_amax, settle_gain
from fp8train.kernels.triton.memory import load_tile, store_column_sums, store_swizzled, store_tile
from fp8train.kernels.triton.noise import rotate_rows, uniform_pairs
from fp8train.kernels.triton.numerics import (
    FP32_MAX,
    divide,
    e2m1_code,
    finite_magnitude,
    magnitude_bits,
    pack_e2m1,
    to_fp8,
)
from fp8train.kernels.triton.runtime import launch, target_of

TILE, WARPS = tl.constexpr(64), 4
LARGEST = tl.constexpr(448.0 * 6.0)


@triton.jit
def _cast_rows(
    tile: tl.tensor,
    global_gain: tl.tensor,
    out: tl.tuple,
    counter: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    DIRECTION: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`out` is the data, the block scales and the global gain."""
    COUNT: tl.constexpr = TILE // 16
    blocks = tile.reshape(TILE, COUNT, 16)
    bits = tl.max(magnitude_bits(blocks), 2)
    if SQUARE:
        squares = tl.max(bits.reshape(COUNT, 16, COUNT), 1, keep_dims=True)
        bits = squares.broadcast_to(COUNT, 16, COUNT).reshape(TILE, COUNT)
    sixth = tl.math.div_rn(global_gain, 6.0)
    scales = to_fp8(bits.to(tl.float32, bitcast=True), sixth, tl.float8e4nv, ARCH == 89)
    r, c = top + tl.arange(0, TILE), left // 16 + tl.arange(0, COUNT)
    store_swizzled(out[1], scales.to(tl.uint8, bitcast=True), r, c, rows, tl.cdiv(cols, 16))

    rounded = scales.to(tl.float32)[:, :, None]
    gain = tl.minimum(divide(global_gain, rounded), FP32_MAX)
    # A block whose scale is 0 or NaN holds zeros.
    even, odd = tl.where(rounded > 0.0, blocks * gain, 0.0).reshape(TILE, TILE // 2, 2).split()
    pairs = left // 2 + tl.arange(0, TILE // 2)
    if counter is None:
        packed = pack_e2m1(even, odd, ARCH >= 100)
    else:
        for_even, for_odd = uniform_pairs(counter, DIRECTION, r, pairs)
        packed = (e2m1_code(even, for_even) | (e2m1_code(odd, for_odd) << 4)).to(tl.uint8)
    store_tile(out[0], packed, r, pairs, rows, tl.cdiv(cols, 32) * 16)


@triton.jit
def _transposed(tile: tl.tensor, ROTATE: tl.constexpr) -> tl.tensor:
    tile = tl.trans(tile)
    if ROTATE:
        tile = rotate_rows(tile)
    return tile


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
    left = tl.program_id(0) * TILE
    c = left + tl.arange(0, TILE)
    if gain is not None:
        frozen, frozen_t = frozen_gain(gain, 0), frozen_gain(gain, ROTATE)
    amax, amax_t = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    total = tl.zeros([16, TILE], tl.float32)
    padded_rows = tl.cdiv(rows, 128) * 128
    for top in range(tl.program_id(1) * TILE, padded_rows, tl.num_programs(1) * TILE):
        tile = load_tile(x, row_stride, col_stride, top + tl.arange(0, TILE), c, rows, cols)
        if out is not None or not ROTATE:
            amax = tl.maximum(amax, tl.max(finite_magnitude(tile), 1))
        if sums is not None:
            total += tl.sum(tile.reshape(TILE // 16, 16, TILE), 0)
        if out is not None and gain is not None:
            _cast_rows(tile, frozen, out, counter, top, left, rows, cols, 0, SQUARE, ARCH)
        if out_t is not None:
            tile_t = _transposed(tile, ROTATE)
            if ROTATE:
                amax_t = tl.maximum(amax_t, tl.max(finite_magnitude(tile_t), 1))
            if gain is not None:
                _cast_rows(tile_t, frozen_t, out_t, counter, left, top, cols, rows, 1, SQUARE, ARCH)
    report_amax(tl.max(amax), partials, pending, 0)
    if ROTATE:
        report_amax(tl.max(amax_t), partials, pending, 1)
    store_column_sums(sums, total, tl.program_id(1), c, cols)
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
            r, c = top + tl.arange(0, TILE), left + tl.arange(0, TILE)
            tile = load_tile(x, row_stride, col_stride, r, c, rows, cols)
            if out is not None:
                _cast_rows(tile, chosen, out, counter, top, left, rows, cols, 0, SQUARE, ARCH)
            if out_t is not None:
                tile_t = _transposed(tile, ROTATE)
                _cast_rows(tile_t, chosen_t, out_t, counter, left, top, cols, rows, 1, SQUARE, ARCH)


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
    options = {"num_warps": WARPS, "enable_fp_fusion": False}
    launch(cast_nvfp4_first, (strips, groups), x, *shared, **options)
    if two_passes:
        floor = scheme.largest / window if window else 0.0
        launch(cast_nvfp4_second, (programs,), x, *shared, column_sum, groups, floor, **options)
    else:
        guard.sum_parts(sums, column_sum)
