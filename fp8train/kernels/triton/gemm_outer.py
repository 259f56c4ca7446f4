"""`a [M, K] @ b [N, K].T` over each group's columns, into `[number, M, N]`: weight gradients.

A tile has as many steps as its group needs, and Triton flattens only loops of one length. So tiles
and steps share one loop, as in `gemm_chunked`, and the loads run ahead from tile to tile.
Tiles go group by group, so that those in flight share one group's columns in L2. With pointers
(sm_89), each program takes one tile.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gemm_blockwise import step_scales
from fp8train.kernels.triton.gemm_parts import accumulate, epilogue, finish_tile, load_operand
from fp8train.kernels.triton.gemm_tiles import find_tile, group_bounds, reduction_of

GROUPS_AT_ONCE = tl.constexpr(256)


@triton.jit
def _count_steps(
    groups: tl.tuple, number: tl.tensor, each: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The steps of all of this program's tiles, where a group has `each` tiles."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    counts = tl.zeros([GROUPS_AT_ONCE], tl.int32)
    for first in tl.range(0, number, GROUPS_AT_ONCE, num_stages=1):
        group = first + tl.arange(0, GROUPS_AT_ONCE)
        start, end = group_bounds(groups, number, group)
        before = tl.cdiv(tl.minimum(group, number) * each - program, programs)
        through = tl.cdiv(tl.minimum(group + 1, number) * each - program, programs)
        counts += (through - before) * tl.maximum((end - start) // BLOCK_K, 1)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["number", "M"])
def gemm_outer(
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA_STORE: tl.constexpr,
    ARCH: tl.constexpr,
    STAGES: tl.constexpr,
    WHOLE: tl.constexpr,
    SCALING: tl.constexpr,
    PROMOTE: tl.constexpr,
    CHUNK: tl.constexpr,
    A_SQUARE: tl.constexpr,
    B_SQUARE: tl.constexpr,
) -> None:
    """The squares are None unless the scales are blockwise. A `CHUNK` of 0 sums in one piece."""
    PERSISTENT: tl.constexpr = a_stride is None
    finish: tl.constexpr = finish_tile if WHOLE else epilogue
    index = tl.program_id(0)
    # Each tile's bounds are asked for one tile ahead, so that nothing waits for the table.
    ready = find_tile(index, groups, M, N, BLOCK_M, BLOCK_N)
    bounds = group_bounds(groups, number, ready[2])
    # Found twice: Triton would not carry `tile` round the loop if it started as `ready` itself.
    tile = find_tile(index, groups, M, N, BLOCK_M, BLOCK_N)
    top, left, first, steps = reduction_of(tile, bounds, M, N, BLOCK_M, BLOCK_N, BLOCK_K)
    if PERSISTENT:
        count = _count_steps(groups, number, tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), BLOCK_K)
    else:
        count = steps
    # `end` is a multiple already. Rounding it tells Triton so, which keeps masked loads wide.
    step, end = steps - 1, bounds[1] // BLOCK_K * BLOCK_K
    acc, total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for _ in tl.range(count, num_stages=STAGES):
        step = tl.where(step == steps - 1, 0, step + 1)
        if PERSISTENT and step == 0:
            # The pipeliner carries `tile` to the epilogue, which is then spared its divisions.
            tile = ready
            top, left, first, steps = reduction_of(tile, bounds, M, N, BLOCK_M, BLOCK_N, BLOCK_K)
            index += tl.num_programs(0)
            ready = find_tile(index, groups, M, N, BLOCK_M, BLOCK_N)
            bounds = group_bounds(groups, number, ready[2])
        at = first + step
        x = load_operand(a, a_stride, top, at * BLOCK_K, M, end, BLOCK_M, BLOCK_K)
        y = load_operand(b, b_stride, left, at * BLOCK_K, N, end, BLOCK_N, BLOCK_K)
        if A_SQUARE is None:
            acc = accumulate(x, y, acc, PROMOTE, ARCH)
        else:
            down = step_scales(a_scale, at, top, M, BLOCK_M, A_SQUARE, PERSISTENT)
            across = step_scales(b_scale, at, left, N, BLOCK_N, B_SQUARE, PERSISTENT)
            acc += tl.dot(x, y.T) * (down[:, None] * across[None, :])
        drains = step == steps - 1
        if CHUNK > 0:
            drains |= step % CHUNK == CHUNK - 1
        if (PERSISTENT or CHUNK > 0) and drains:
            total = total + acc if CHUNK > 0 else acc
            acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            if PERSISTENT and (CHUNK == 0 or step == steps - 1):
                finish(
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
                    False,
                )
                total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    if not PERSISTENT:
        # Out here, the epilogue reuses the shared memory of the stages.
        total = total if CHUNK > 0 else acc
        epilogue(total, out, a_scale, b_scale, extras, groups, tile, M, N, SCALING, False, True)
