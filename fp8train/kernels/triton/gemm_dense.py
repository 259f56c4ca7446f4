"""`a [M, K] @ b [N, K].T` for FP8 or bf16 operands whose scales all apply after the sum.

With descriptors it is persistent: one program per processor walks the tiles, and the flattened
loop fetches the next tile's operands during this one's epilogue. With pointers (sm_89, or
operands that TMA refuses) each program takes one tile.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gemm_parts import epilogue, load_operand, tile_origin


@triton.jit(do_not_specialize=["M", "steps"])
def gemm_dense(
    a: tl.tensor,
    a_stride: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    b_scale: tl.tensor,
    out: tl.tensor,
    extras: tl.tuple,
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
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    # The epilogue counts tiles for itself, so that the pipeliner need not carry `index` to it.
    finished = tl.program_id(0)
    for index in tl.range(tl.program_id(0), tiles, programs, flatten=a_stride is None):
        top, left = tile_origin(index, M, N, BLOCK_M, BLOCK_N)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in range(steps):
            x = load_operand(a, a_stride, top, step * BLOCK_K, M, K, BLOCK_M, BLOCK_K)
            y = load_operand(b, b_stride, left, step * BLOCK_K, N, K, BLOCK_N, BLOCK_K)
            if PROMOTE and ARCH == 90:
                acc = tl.dot(x, y.T, acc, max_num_imprecise_acc=BLOCK_K)
            elif PROMOTE and ARCH == 89:
                # Here the argument only stops the compiler from folding the sum into the dot.
                acc += tl.dot(x, y.T, max_num_imprecise_acc=BLOCK_K)
            else:
                # Fast, or a GPU whose accumulator is wide enough as it is.
                acc = tl.dot(x, y.T, acc)
        top, left = tile_origin(finished, M, N, BLOCK_M, BLOCK_N)
        finished += programs
        epilogue(
            acc, out, a_scale, b_scale, extras, top, left, M, N, SCALING, TMA_STORE, ARCH == 89
        )
