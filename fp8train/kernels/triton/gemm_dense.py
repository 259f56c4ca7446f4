"""`a [M, K] @ b [N, K].T` for FP8 or bf16 operands whose scales all apply after the sum.

With descriptors it is persistent: one program per processor walks the tiles, and the flattened
loop fetches the next tile's operands during this one's epilogue. With pointers (sm_89, or
operands that TMA refuses) each program takes one tile.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gemm_parts import accumulate, epilogue, load_operand
from fp8train.kernels.triton.gemm_tiles import begin_tile, find_tile, live_rows, rows_of_b


@triton.jit(do_not_specialize=["number", "M", "steps"])
def gemm_dense(
    a: tl.tensor,
    a_stride: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    b_scale: tl.tensor,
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
    SCALING: tl.constexpr,
    PROMOTE: tl.constexpr,
) -> None:
    tl.assume(steps > 0)
    programs = tl.num_programs(0)
    rows, b_rows = live_rows(groups, number, M), rows_of_b(groups, number, N)
    tiles = tl.cdiv(rows, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    # The epilogue counts tiles for itself, so that the pipeliner need not carry `index` to it.
    finished = tl.program_id(0)
    group = find_tile(finished, groups, rows, N, BLOCK_M, BLOCK_N)[2]
    for index in tl.range(tl.program_id(0), tiles, programs, flatten=a_stride is None):
        top, b_top, b_step, group = begin_tile(
            index, group, groups, rows, N, BLOCK_M, BLOCK_N, BLOCK_K
        )
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in range(steps):
            x = load_operand(a, a_stride, top, step * BLOCK_K, M, K, BLOCK_M, BLOCK_K)
            y = load_operand(
                b, b_stride, b_top, step * BLOCK_K, b_rows, K, BLOCK_N, BLOCK_K, b_step * BLOCK_K
            )
            acc = accumulate(x, y, acc, PROMOTE, ARCH)
        tile = find_tile(finished, groups, rows, N, BLOCK_M, BLOCK_N)
        finished += programs
        epilogue(
            acc, out, a_scale, b_scale, extras, groups, tile, M, N, SCALING, TMA_STORE, ARCH == 89
        )
