"""`a [M, K] @ b [N, K].T` with fp32 scales per 1×128 or 128×128 block, stored column-major.

Each step of 128 along K is multiplied alone, scaled, and added in fp32. Programs walk the tiles
as in `gemm_dense`. No tile is wider than 128, so a square block's scale is one number.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gemm_parts import epilogue, load_operand
from fp8train.kernels.triton.gemm_tiles import begin_tile, find_tile, live_rows, rows_of_b
from fp8train.kernels.triton.memory import block_scale_offsets


@triton.jit
def step_scales(
    scales: tl.tensor,
    step: tl.tensor,
    top: tl.tensor,
    rows: tl.tensor,
    HEIGHT: tl.constexpr,
    SQUARE: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The scale of each of `HEIGHT` rows. Scales of 1×128 blocks come as the operands do."""
    r = top + tl.arange(0, HEIGHT)
    if SQUARE:
        offsets = block_scale_offsets(r // 128, step, tl.cdiv(rows, 128))
        values = tl.load(scales + offsets, r < rows, other=0.0)
    elif TMA:
        values = scales.load([step, top]).reshape(HEIGHT)
    else:
        values = tl.load(scales + block_scale_offsets(r, step, rows), r < rows, other=0.0)
    return values


@triton.jit(do_not_specialize=["number", "M", "steps"])
def gemm_blockwise(
    a: tl.tensor,
    a_stride: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    extras: tl.tuple,
    groups: tl.tuple,
    number: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA_STORE: tl.constexpr,
    ARCH: tl.constexpr,
    STAGES: tl.constexpr,
    A_SQUARE: tl.constexpr,
    B_SQUARE: tl.constexpr,
) -> None:
    tl.static_assert(BLOCK_K == 128 and BLOCK_N <= 128)
    tl.assume(steps > 0)
    programs = tl.num_programs(0)
    rows, b_rows = live_rows(groups, number, M), rows_of_b(groups, number, N)
    tiles = tl.cdiv(rows, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    finished = tl.program_id(0)
    group = find_tile(finished, groups, rows, N, BLOCK_M, BLOCK_N)[2]
    # Naming the stages makes the pipeliner prefetch the scales too.
    for index in tl.range(
        tl.program_id(0), tiles, programs, flatten=a_stride is None, num_stages=STAGES
    ):
        top, b_top, b_step, group = begin_tile(
            index, group, groups, rows, N, BLOCK_M, BLOCK_N, BLOCK_K
        )
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in tl.range(steps, num_stages=STAGES):
            x = load_operand(a, a_stride, top, step * BLOCK_K, M, K, BLOCK_M, BLOCK_K)
            y = load_operand(
                b, b_stride, b_top, step * BLOCK_K, b_rows, K, BLOCK_N, BLOCK_K, b_step * BLOCK_K
            )
            down = step_scales(a_scales, step, top, M, BLOCK_M, A_SQUARE, a_stride is None)
            if B_SQUARE:
                # Read as a vector, which the pipeliner prefetches; a scalar load it would not.
                same = tl.zeros([BLOCK_M], tl.int32) + b_top // 128
                offsets = block_scale_offsets(same, b_step + step, tl.cdiv(b_rows, 128))
                across = tl.load(b_scales + offsets)
                factor = (down * across)[:, None]
            else:
                across = step_scales(
                    b_scales, b_step + step, b_top, b_rows, BLOCK_N, False, a_stride is None
                )
                factor = down[:, None] * across[None, :]
            acc += tl.dot(x, y.T) * factor
        tile = find_tile(finished, groups, rows, N, BLOCK_M, BLOCK_N)
        finished += programs
        epilogue(acc, out, None, None, extras, groups, tile, M, N, "none", TMA_STORE, ARCH == 89)
