"""`a [M, K] @ b [N, K].T` for MXFP8 and NVFP4 on sm_100 and sm_120, one tile per program.

TMA fetches the swizzled scales as whole 512-byte tiles, which the block-scale instructions read
as they lie: the reshaping below only tells the compiler their logical order. `BLOCK_K`
counts bytes.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gemm_parts import epilogue, tile_origin


@triton.jit
def _load_scales(
    scales: tl.tensor, top: tl.tensor, step: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tensor:
    tiles = scales.load([0, top // 128, step * ACROSS, 0, 0])
    ordered = tiles.reshape(DOWN, ACROSS, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return ordered.reshape(DOWN * 128, ACROSS * 4)


@triton.jit(do_not_specialize=["M", "steps"])
def gemm_microscaled(
    a: tl.tensor,
    a_scales: tl.tensor,
    a_gain: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    b_gain: tl.tensor,
    out: tl.tensor,
    extras: tl.tuple,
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
    tl.assume(steps > 0)
    top, left = tile_origin(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(steps):
        x, y = a.load([top, step * BLOCK_K]), b.load([left, step * BLOCK_K])
        x_scales = _load_scales(a_scales, top, step, BLOCK_M // 128, SCALE_TILES)
        y_scales = _load_scales(b_scales, left, step, BLOCK_N // 128, SCALE_TILES)
        acc = tl.dot_scaled(x, x_scales, ELEMENT, y.T, y_scales, ELEMENT, acc)
    epilogue(acc, out, a_gain, b_gain, extras, top, left, M, N, SCALING, TMA_STORE, False)
