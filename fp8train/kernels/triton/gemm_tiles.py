"""Device functions that say where a GEMM's tiles lie, and in which order programs take them.

A kernel's `groups` is None for one product. For `number` products, it is one of:

- `(starts, owners, down, across)`, for ragged rows. The tables divide the rows of `a`. Each
  group's matrix in `b` lies `down` rows and `across` stored elements after the one before.
- The same and then `targets`, which has the output's row for each row of `a`, or -1.
- `(starts,)`, for a ragged reduction. It divides the columns of both operands, and the output is
  `[number, M, N]`.

A tile is `(top, left, group)`: its origin in the product, and whose it is.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gather import GROUP_ROWS

# Tiles run down 8 rows before moving across, so that those in flight share operands in L2.
BAND = tl.constexpr(8)
# The forms of `groups`, by their lengths: Triton 3.6 cannot compare a tuple that holds a None.
OUTER, SCATTERED = tl.constexpr(1), tl.constexpr(5)


@triton.jit
def tile_origin(
    index: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    per_band = BAND * tl.cdiv(N, BLOCK_N)
    first, within = index // per_band * BAND, index % per_band
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - first, BAND)
    return (first + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def live_rows(groups: tl.tuple, number: tl.tensor, M: tl.tensor) -> tl.tensor:
    """The rows of `a` without the tail."""
    return M if groups is None else tl.load(groups[0] + number)


@triton.jit
def find_tile(
    index: tl.tensor,
    groups: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """With ragged rows, an `index` past the last tile finds the last, even if `M` is 0."""
    if groups is None:
        top, left = tile_origin(index, M, N, BLOCK_M, BLOCK_N)
        group = index * 0
    elif len(groups) == OUTER:
        each = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
        top, left = tile_origin(index % each, M, N, BLOCK_M, BLOCK_N)
        group = index // each
    else:
        rows = tl.maximum(M, 1)
        last = tl.cdiv(rows, BLOCK_M) * tl.cdiv(N, BLOCK_N) - 1
        top, left = tile_origin(tl.minimum(index, last), rows, N, BLOCK_M, BLOCK_N)
        group = tl.load(groups[1] + top // GROUP_ROWS)
    return top, left, group


@triton.jit
def begin_tile(
    index: tl.tensor,
    group: tl.tensor,
    groups: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a tile of `group`: its top, its `b_origin`, and the group of this program's next tile.

    Looking that up a tile ahead keeps the loads from waiting for the table. Nothing else may be
    carried so: in a flattened loop, Triton shows the steps a carried value's next state.
    """
    top, left = tile_origin(index, M, N, BLOCK_M, BLOCK_N)
    b_top, b_step = b_origin((top, left, group), groups, BLOCK_K)
    if groups is not None:
        group = find_tile(index + tl.num_programs(0), groups, M, N, BLOCK_M, BLOCK_N)[2]
    return top, b_top, b_step, group


@triton.jit
def b_origin(
    tile: tl.tuple, groups: tl.tuple, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row of `b` at which a tile begins, and the step along it."""
    _, row, group = tile
    step = group * 0
    if groups is not None:
        row += group * groups[2]
        step = group * (groups[3] // BLOCK_K)
    return row, step


@triton.jit
def rows_of_b(groups: tl.tuple, number: tl.tensor, N: tl.tensor) -> tl.tensor:
    return N if groups is None else tl.maximum(number * groups[2], N)


@triton.jit
def group_bounds(
    groups: tl.tuple, number: tl.tensor, group: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where a group, or each of several, starts and ends. Those past the last are as the last."""
    start = groups[0] + tl.minimum(group, number - 1)
    return tl.load(start), tl.load(start + 1)


@triton.jit
def reduction_of(
    tile: tl.tuple,
    bounds: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a ragged reduction: the rows of `a` and `b`, the first step of `DEPTH`, and the steps.

    An empty group takes one step below both operands, where they and their scales read as zeros.
    """
    start, end = bounds
    top = tl.where(start < end, tile[0], tl.cdiv(M, BLOCK_M) * BLOCK_M)
    left = tl.where(start < end, tile[1], tl.cdiv(N, BLOCK_N) * BLOCK_N)
    return top, left, start // DEPTH, tl.maximum((end - start) // DEPTH, 1)
