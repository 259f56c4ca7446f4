"""Device functions that quantize one 64×64 tile to NVFP4, along its rows or down its columns.

For the columns, the tile is fetched again from the cache as 16 tensors, one for each place in a
block. A block then lies in one thread, and neither its amax nor its rotation needs a shuffle.

`source` is the pointer, its two strides, and the matrix's rows and columns. `out` is the data,
the swizzled block scales and the global gain.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.memory import load_tile, store_swizzled, store_tile
from fp8train.kernels.triton.noise import dither_pairs, rotate
from fp8train.kernels.triton.numerics import (
    FP32_MAX,
    divide,
    e2m1_code,
    finite_magnitude,
    magnitude_bits,
    pack_e2m1,
    to_fp8,
)

TILE, BLOCKS = tl.constexpr(64), tl.constexpr(4)


@triton.jit
def _block_scales(
    amax_bits: tl.tensor, global_gain: tl.tensor, ARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scales as bytes, and the elements' gains: 0 where the scale is 0 or NaN."""
    sixth = tl.math.div_rn(global_gain, 6.0)
    scales = to_fp8(amax_bits.to(tl.float32, bitcast=True), sixth, tl.float8e4nv, ARCH == 89)
    rounded = scales.to(tl.float32)
    gain = tl.where(rounded > 0.0, tl.minimum(divide(global_gain, rounded), FP32_MAX), 0.0)
    return scales.to(tl.uint8, bitcast=True), gain


@triton.jit
def _scaled(x: tl.tensor, gain: tl.tensor) -> tl.tensor:
    return tl.where(gain > 0.0, x * gain, 0.0)


@triton.jit
def _pack(
    even: tl.tensor,
    odd: tl.tensor,
    counter: tl.tensor,
    r: tl.tensor,
    pair: tl.tensor,
    DIRECTION: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    if counter is None:
        packed = pack_e2m1(even, odd, ARCH >= 100)
    else:
        for_even, for_odd = dither_pairs(counter, DIRECTION, r, pair)
        packed = (e2m1_code(even, for_even) | (e2m1_code(odd, for_odd) << 4)).to(tl.uint8)
    return packed


@triton.jit
def load_rows(source: tl.tuple, top: tl.tensor, left: tl.tensor) -> tl.tensor:
    x, row_stride, col_stride, rows, cols = source
    r, c = top + tl.arange(0, TILE), left + tl.arange(0, TILE)
    return load_tile(x, row_stride, col_stride, r, c, rows, cols)


@triton.jit
def cast_rows(
    tile: tl.tensor,
    global_gain: tl.tensor,
    source: tl.tuple,
    out: tl.tuple,
    counter: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    rows, cols = source[3], source[4]
    blocks = tile.reshape(TILE, BLOCKS, 16)
    bits = tl.max(magnitude_bits(blocks), 2)
    if SQUARE:
        squares = tl.max(bits.reshape(BLOCKS, 16, BLOCKS), 1, keep_dims=True)
        bits = squares.broadcast_to(BLOCKS, 16, BLOCKS).reshape(TILE, BLOCKS)
    scales, gain = _block_scales(bits, global_gain, ARCH)
    r, pair = top + tl.arange(0, TILE), left // 2 + tl.arange(0, TILE // 2)
    store_swizzled(out[1], scales, r, left // 16 + tl.arange(0, BLOCKS), rows, tl.cdiv(cols, 16))
    even, odd = _scaled(blocks, gain[:, :, None]).reshape(TILE, TILE // 2, 2).split()
    packed = _pack(even, odd, counter, r[:, None], pair[None, :], 0, ARCH)
    store_tile(out[0], packed, r, pair, rows, tl.cdiv(cols, 32) * 16)


@triton.jit
def load_columns(
    source: tl.tuple, top: tl.tensor, left: tl.tensor, ROTATE: tl.constexpr
) -> tl.tuple:
    """16 tensors of `[BLOCKS, TILE]`: the i-th holds row i of each block."""
    x, row_stride, col_stride, rows, cols = source
    r, c = top + 16 * tl.arange(0, BLOCKS), left + tl.arange(0, TILE)
    run = ()
    for i in tl.static_range(16):
        run += (load_tile(x, row_stride, col_stride, r + i, c, rows, cols),)
    if ROTATE:
        run = rotate(run)
    return run


@triton.jit
def finite_amax(amax: tl.tensor, run: tl.tuple) -> tl.tensor:
    for i in tl.static_range(16):
        amax = tl.maximum(amax, finite_magnitude(run[i]))
    return amax


@triton.jit
def cast_columns(
    run: tl.tuple,
    global_gain: tl.tensor,
    source: tl.tuple,
    out: tl.tuple,
    counter: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    rows, cols = source[3], source[4]
    bits = magnitude_bits(run[0])
    for i in tl.static_range(1, 16):
        bits = tl.maximum(bits, magnitude_bits(run[i]))
    if SQUARE:
        squares = tl.max(bits.reshape(BLOCKS, BLOCKS, 16), 2, keep_dims=True)
        bits = squares.broadcast_to(BLOCKS, BLOCKS, 16).reshape(BLOCKS, TILE)
    scales, gain = _block_scales(bits, global_gain, ARCH)
    c, block = left + tl.arange(0, TILE), top // 16 + tl.arange(0, BLOCKS)
    store_swizzled(out[1], tl.trans(scales), c, block, cols, tl.cdiv(rows, 16))
    # A block's eight bytes go out as one word.
    word = tl.zeros([BLOCKS, TILE], tl.int64)
    for i in tl.static_range(8):
        even, odd = _scaled(run[2 * i], gain), _scaled(run[2 * i + 1], gain)
        packed = _pack(even, odd, counter, c[None, :], block[:, None] * 8 + i, 1, ARCH)
        word |= packed.to(tl.int64) << (8 * i)
    words = out[0].to(tl.pointer_type(tl.int64))
    store_tile(words, tl.trans(word), c, block, cols, tl.cdiv(rows, 32) * 2)
