"""The casts whose scales are local: blockwise (1×128 or 128×128, fp32) and MXFP8 (1×32, E8M0).

One read of a tile gives both copies. Blockwise scales are stored column-major; MXFP8 scales go
straight to their swizzled places. Tiles are 128×128, and 128×64 for MXFP8.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.scheme import ceil_div, round_up
from fp8train.kernels.interface import Cast
from fp8train.kernels.triton import guard
from fp8train.kernels.triton.memory import (
    block_scale_offsets,
    load_stacked,
    store_column_sums,
    store_swizzled,
    store_tile,
)
from fp8train.kernels.triton.numerics import (
    INFINITY_BITS,
    gain_for,
    magnitude_bits,
    nan_like,
    round_to_fp8,
    scale_for,
)
from fp8train.kernels.triton.runtime import launch, target_of

ROWS = tl.constexpr(128)


@triton.jit
def _scale_mxfp8(
    tile: tl.tensor,
    scales: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> tl.tensor:
    HEIGHT: tl.constexpr = tile.shape[0]
    COUNT: tl.constexpr = tile.shape[1] // 32
    blocks = tile.reshape(HEIGHT, COUNT, 32)
    amax = tl.max(magnitude_bits(blocks), 2).to(tl.float32, bitcast=True)
    # The exponent of amax / 448, rounded up so that nothing clips.
    exponent = (tl.minimum(magnitude_bits(amax * (1 / 448)), INFINITY_BITS) + 0x7FFFFF) >> 23
    r, c = top + tl.arange(0, HEIGHT), left // 32 + tl.arange(0, COUNT)
    store_swizzled(scales, exponent, r, c, rows, tl.cdiv(cols, 32))
    gain = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    gain = tl.where(exponent == 255, nan_like(gain), gain)
    return (blocks * gain[:, :, None]).reshape(HEIGHT, COUNT * 32)


@triton.jit
def _scale_blockwise(
    tile: tl.tensor,
    scales: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    SQUARE: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> tl.tensor:
    if SQUARE:
        amax = tl.max(magnitude_bits(tile)).to(tl.float32, bitcast=True)
        gain = gain_for(amax, 448.0, POWER_OF_TWO)
        tl.store(
            scales + block_scale_offsets(top // 128, left // 128, tl.cdiv(rows, 128)),
            scale_for(gain, POWER_OF_TWO),
        )
        scaled = tile * gain
    else:
        amax = tl.max(magnitude_bits(tile), 1).to(tl.float32, bitcast=True)
        gain = gain_for(amax, 448.0, POWER_OF_TWO)
        r = top + tl.arange(0, 128)
        tl.store(
            scales + block_scale_offsets(r, left // 128, rows),
            scale_for(gain, POWER_OF_TWO),
            r < rows,
        )
        scaled = tile * gain[:, None]
    return scaled


@triton.jit
def _cast_rows(
    tile: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    SCALING: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    if SCALING == "mxfp8":
        scaled = _scale_mxfp8(tile, scales, top, left, rows, cols)
    else:
        scaled = _scale_blockwise(tile, scales, top, left, rows, SCALING == "square", POWER_OF_TWO)
    r, c = top + tl.arange(0, tile.shape[0]), left + tl.arange(0, tile.shape[1])
    # A NaN gain marks the whole block, but must leave its padding zero.
    codes = round_to_fp8(tl.where((c < cols)[None, :], scaled, 0.0), tl.float8e4nv, VIA_FP16)
    store_tile(out, codes, r, c, rows, tl.cdiv(cols, 16) * 16)


@triton.jit(do_not_specialize=["rows"])
def cast_block(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    out_t: tl.tensor,
    scales_t: tl.tensor,
    sums: tl.tensor,
    COLS: tl.constexpr,
    SCALING: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    strips = tl.cdiv(cols, 128) * (128 // COLS)
    down = tl.program_id(0) // strips
    top, left = down * ROWS, tl.program_id(0) % strips * COLS
    c = left + tl.arange(0, COLS)
    tile = load_stacked((x, row_stride, col_stride, rows, cols), top, left, ROWS, COLS, 8)
    store_column_sums(sums, tile, down, c, cols)
    if out is not None:
        _cast_rows(tile, out, scales, top, left, rows, cols, SCALING, POWER_OF_TWO, VIA_FP16)
    if out_t is not None:
        tile_t = tl.trans(tile)
        _cast_rows(tile_t, out_t, scales_t, left, top, cols, rows, SCALING, POWER_OF_TWO, VIA_FP16)


def cast(x: Tensor, out: Cast) -> None:
    rowwise, columnwise, column_sum = out
    either = rowwise or columnwise
    assert either is not None
    scheme, (rows, cols) = either.scheme, x.shape
    if scheme.kind == "mxfp8":
        scaling, tile_cols = "mxfp8", 64
    else:
        scaling, tile_cols = "square" if scheme.block_rows > 1 else "strip", 128
    # The tiles go as far as the swizzled scales' padding does.
    down, strips = ceil_div(rows, ROWS.value), round_up(cols, 128) // tile_cols
    sums = None if column_sum is None else x.new_empty((down, cols), dtype=torch.float32)
    arguments = (
        *(x, *x.stride(), rows, cols),
        *(t for q in (rowwise, columnwise) for t in (q and q.data, q and q.scales)),
        *(sums, tile_cols, scaling, scheme.power_of_two, target_of(x).arch == 89),
    )
    # Ragged rows are loaded element by element, whose addresses would spill from fewer threads.
    warps = 4 if tile_cols == 64 and cols % 16 == 0 else 8
    launch(cast_block, (down * strips,), x, arguments, warps)
    guard.sum_parts(sums, column_sum)
