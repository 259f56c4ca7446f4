"""`a [M, K] @ b [N, K].T` for MXFP8 and NVFP4 on sm_100 and sm_120, one tile per program.

TMA fetches the swizzled scales as whole 512-byte tiles, which the block-scale instructions read
as they lie: the reshaping below only tells the compiler their logical order. `BLOCK_K`
counts bytes.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gemm_parts import epilogue
from fp8train.kernels.triton.gemm_tiles import (
    OUTER,
    b_origin,
    find_tile,
    group_bounds,
    live_rows,
    reduction_of,
)


@triton.jit
def _load_scales(
    scales: tl.tensor, top: tl.tensor, step: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tensor:
    tiles = scales.load([0, top // 128, step * ACROSS, 0, 0])
    ordered = tiles.reshape(DOWN, ACROSS, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return ordered.reshape(DOWN * 128, ACROSS * 4)


@triton.jit(do_not_specialize=["number", "M", "steps"])
def gemm_microscaled(
    a: tl.tensor,
    a_scales: tl.tensor,
    a_gain: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    b_gain: tl.tensor,
    out: tl.tensor,
    extras: tl.tuple,
    groups: tl.tuple,
    number: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA_STORE: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALING: tl.constexpr,
    SCALE_TILES: tl.constexpr,
) -> None:
    tile = find_tile(tl.program_id(0), groups, M, N, BLOCK_M, BLOCK_N)
    if groups is not None and len(groups) == OUTER:
        DEPTH: tl.constexpr = BLOCK_K * (2 if ELEMENT == "e2m1" else 1)
        bounds = group_bounds(groups, number, tile[2])
        top, b_top, a_step, steps = reduction_of(tile, bounds, M, N, BLOCK_M, BLOCK_N, DEPTH)
        b_step = a_step
    else:
        top, a_step = tile[0], 0
        b_top, b_step = b_origin(tile, groups, BLOCK_K)
        if groups is not None and top >= live_rows(groups, number, M):
            return
    tl.assume(steps > 0)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(steps):
        x = a.load([top, (a_step + step) * BLOCK_K])
        y = b.load([b_top, (b_step + step) * BLOCK_K])
        x_scales = _load_scales(a_scales, top, a_step + step, BLOCK_M // 128, SCALE_TILES)
        y_scales = _load_scales(b_scales, b_top, b_step + step, BLOCK_N // 128, SCALE_TILES)
        acc = tl.dot_scaled(x, x_scales, ELEMENT, y.T, y_scales, ELEMENT, acc)
    epilogue(acc, out, a_gain, b_gain, extras, groups, tile, M, N, SCALING, TMA_STORE, False)
