"""`a [M, K] @ b [N, K].T` as in `gemm_dense`, promoted to fp32 after every `CHUNK` steps.

Within a chunk the MMAs stay in flight from step to step, so the tensor cores drain once per chunk.
Tiles, chunks and steps share one loop, which keeps the loads running ahead across all three.
Nested loops would restart them at each chunk, and ptxas serializes the MMAs of Triton's own
flattening of such a nest.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gemm_parts import epilogue, load_operand
from fp8train.kernels.triton.gemm_tiles import begin_tile, find_tile, live_rows, rows_of_b


@triton.jit(do_not_specialize=["number", "M", "steps"])
def gemm_chunked(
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
    CHUNK: tl.constexpr,
) -> None:
    programs = tl.num_programs(0)
    rows, b_rows = live_rows(groups, number, M), rows_of_b(groups, number, N)
    tiles = tl.cdiv(rows, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    # The loads and the epilogue each count tiles, since the first run several steps ahead.
    loading, finished = tl.program_id(0) - programs, tl.program_id(0)
    group = find_tile(finished, groups, rows, N, BLOCK_M, BLOCK_N)[2]
    step, top, b_top, b_step = steps - 1, 0, 0, 0
    acc, total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for _ in range(tl.cdiv(tiles - tl.program_id(0), programs) * steps):
        step = tl.where(step == steps - 1, 0, step + 1)
        if step == 0:
            loading += programs
            top, b_top, b_step, group = begin_tile(
                loading, group, groups, rows, N, BLOCK_M, BLOCK_N, BLOCK_K
            )
        x = load_operand(a, a_stride, top, step * BLOCK_K, M, K, BLOCK_M, BLOCK_K)
        y = load_operand(
            b, b_stride, b_top, step * BLOCK_K, b_rows, K, BLOCK_N, BLOCK_K, b_step * BLOCK_K
        )
        acc = tl.dot(x, y.T, acc)
        if (step % CHUNK == CHUNK - 1) | (step == steps - 1):
            total += acc
            acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            if step == steps - 1:
                tile = find_tile(finished, groups, rows, N, BLOCK_M, BLOCK_N)
                finished += programs
                epilogue(
                    total,
                    out,
                    a_scale,
                    b_scale,
                    extras,
                    groups,
                    tile,
                    M,
                    N,
                    SCALING,
                    TMA_STORE,
                    ARCH == 89,
                )
                total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
