"""Device functions that quantize one 64×64 tile to NVFP4, along its rows or down its columns.

The tile is loaded once for each direction, the second time from the cache, in such a way that
every block of 16 lies in one thread. Neither its amax, its rotation nor its packing then needs a
shuffle. Either load gives a `[64, 64]` tile whose blocks run along its rows.

`source` is the pointer, its two strides, and the matrix's rows and columns; `gather.py` describes
`gather`. `out` is the data, the swizzled block scales and the global gain. `place` is the tile's
top and left in that copy, and the copy's rows and columns.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gather import read_patches
from fp8train.kernels.triton.memory import store_patches, store_swizzled, store_tile
from fp8train.kernels.triton.noise import noise_for_blocks, rotate
from fp8train.kernels.triton.numerics import FP32_MAX, divide, max_or_nan, round_to_fp8
from fp8train.kernels.triton.packing import pack_e2m1, pack_e2m1_stochastic, pack_e4m3

TILE, BLOCKS = tl.constexpr(64), tl.constexpr(4)


@triton.jit
def load_blocks(
    source: tl.tuple,
    gather: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    WIDEST: tl.constexpr,
    DOWN: tl.constexpr,
) -> tl.tensor:
    """The tile at `[top, left]` of `source`; or, with `DOWN`, of its transpose."""
    if DOWN:
        tile = read_patches(source, gather, left, top, TILE, TILE, 16, 2, WIDEST).T
    else:
        tile = read_patches(source, gather, top, left, TILE, TILE, 1, 16, WIDEST)
    return tile


@triton.jit
def rotate_blocks(tile: tl.tensor, source: tl.tuple, gather: tl.tuple) -> tl.tensor:
    PLAIN: tl.constexpr = True if gather[0] is None else gather[1] is None and gather[4] is None
    NARROW: tl.constexpr = PLAIN and source[0].dtype.element_ty.primitive_bitwidth == 16
    return rotate(tile.reshape(TILE * BLOCKS, 16), NARROW).reshape(TILE, TILE)


@triton.jit
def cast_blocks(
    tile: tl.tensor,
    global_gain: tl.tensor,
    key: tl.tensor,
    out: tl.tuple,
    place: tl.tuple,
    DOWN: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Return each block's amax, inf and NaN included, and cast unless `global_gain` is None.

    `key` is None for rounding to nearest. `DOWN` is what the tile was loaded with.
    """
    amax = max_or_nan(tl.abs(tile).reshape(TILE, BLOCKS, 16), 2)
    if global_gain is not None:
        gain = _store_scales(amax, global_gain, out[1], place, SQUARE, ARCH)
        _store_codes(tile, gain, key, out[0], place, DOWN, ARCH)
    return amax


@triton.jit
def _store_scales(
    amax: tl.tensor,
    global_gain: tl.tensor,
    out: tl.tensor,
    place: tl.tuple,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Return the elements' gains: 0 where the scale is 0 or NaN."""
    top, left, rows, cols = place
    if SQUARE:
        squares = max_or_nan(amax.reshape(BLOCKS, 16, BLOCKS), 1)[:, None, :]
        amax = squares.broadcast_to(BLOCKS, 16, BLOCKS).reshape(TILE, BLOCKS)
        amax = tl.where((top + tl.arange(0, TILE) < rows)[:, None], amax, 0.0)
    # Adding 0 * amax turns inf into NaN.
    scales = tl.fma(amax, 0.0, amax * tl.math.div_rn(global_gain, 6.0))
    store_swizzled(out, pack_e4m3(scales), top, left // 16, tl.cdiv(cols, 16))
    rounded = round_to_fp8(scales, tl.float8e4nv, ARCH == 89).to(tl.float32)
    return tl.where(rounded > 0.0, tl.minimum(divide(global_gain, rounded), FP32_MAX), 0.0)


@triton.jit
def _store_codes(
    tile: tl.tensor,
    gain: tl.tensor,
    key: tl.tensor,
    out: tl.tensor,
    place: tl.tuple,
    DOWN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    top, left, rows, cols = place
    r = top + tl.arange(0, TILE)
    scaled = (tile.reshape(TILE, BLOCKS, 16) * gain[:, :, None]).reshape(TILE, TILE)
    if key is None:
        words = pack_e2m1(scaled, ARCH >= 100)
    else:
        noise = noise_for_blocks(key, r, left // 16 + tl.arange(0, BLOCKS))
        words = pack_e2m1_stochastic(scaled, noise.reshape(TILE, TILE // 2))
    # A block without a gain holds zeros, whatever its signs and NaNs were packed as.
    words = tl.where((gain > 0.0)[:, :, None], words.reshape(TILE, BLOCKS, 2), 0)
    words, first = words.reshape(TILE, TILE // 8), left // TILE * (TILE // 8)
    out, width = out.to(tl.pointer_type(tl.int32)), tl.cdiv(cols, 32) * 4
    if DOWN:
        # Neighbouring threads hold different rows, so the words pass through shared memory.
        store_tile(out, words, r, first + tl.arange(0, TILE // 8), rows, width)
    else:
        store_patches(out, words, top, first, rows, width, 1, 2)
