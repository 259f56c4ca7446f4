"""Device functions that move tiles. Offsets are 64-bit, since tensors outgrow 2^31 elements."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8train.kernels.triton.numerics import widen


def widest_load(x: Tensor) -> int:
    """The elements that Triton loads at once: 16 bytes where it sees aligned rows, or else one."""
    row_stride, col_stride = x.stride()
    aligned = col_stride == 1 and (x.data_ptr() | row_stride | x.shape[1]) % 16 == 0
    return 16 // x.element_size() if aligned else 1


def in_fixed_layout(x: Tensor) -> Tensor:
    """Contiguous and aligned. The order of a sum follows the layout that a tile is loaded in."""
    if x.is_contiguous() and not x.data_ptr() % 16:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


@triton.jit
def load_tile(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    r: tl.tensor,
    c: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> tl.tensor:
    """Rows `r` and columns `c` of a strided matrix as fp32, zero outside it."""
    offsets = r.to(tl.int64)[:, None] * row_stride + c.to(tl.int64)[None, :] * col_stride
    mask = (r < rows)[:, None] & (c < cols)[None, :]
    return tl.load(x + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def patch_accesses(
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Index a tile by accesses of `VECTOR` elements: a patch's first row, the row in it, columns.

    Triton deals the rows of an index tensor to its threads in turn. The patch is therefore the
    fastest part of an access's number, and the place in the patch the slowest.
    """
    ACROSS: tl.constexpr = COLS // RUN
    PATCHES: tl.constexpr = ROWS // DEPTH * ACROSS
    access = tl.arange(0, ROWS * COLS // VECTOR)[:, None]
    patch, place = access % PATCHES, access // PATCHES
    c = patch % ACROSS * RUN + place // DEPTH * VECTOR + tl.arange(0, VECTOR)[None, :]
    return patch // ACROSS * DEPTH, place % DEPTH, c


@triton.jit
def patches_as_tile(
    accesses: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Put values that are indexed by `patch_accesses` in their places. None leaves its thread."""
    VECTOR: tl.constexpr = accesses.shape[1]
    tile = accesses.reshape(RUN // VECTOR, DEPTH, ROWS // DEPTH, COLS // RUN, VECTOR)
    return tile.permute(2, 1, 3, 0, 4).reshape(ROWS, COLS)


@triton.jit
def load_patches(
    source: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    WIDEST: tl.constexpr,
) -> tl.tensor:
    """As `load_tile`, but each patch of `DEPTH` rows by `RUN` columns lies in one thread.

    That takes a patch or more for each thread; the values are right regardless. `source` is the
    pointer, its two strides, and the matrix's rows and columns. `WIDEST` is its `widest_load`.
    """
    x, row_stride, col_stride, rows, cols = source
    VECTOR: tl.constexpr = min(RUN, WIDEST)
    r, depth, c = patch_accesses(ROWS, COLS, DEPTH, RUN, VECTOR)
    r, c = top + r, left + c
    first = x + (r.to(tl.int64) * row_stride + c.to(tl.int64) * col_stride)
    tile = tl.load(first + depth.to(tl.int64) * row_stride, (depth < rows - r) & (c < cols), 0.0)
    return widen(patches_as_tile(tile, ROWS, COLS, DEPTH, RUN))


@triton.jit
def store_tile(
    out: tl.tensor, tile: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, width: tl.tensor
) -> None:
    """Store into a contiguous `[rows, width]` matrix. Where `width` has padding, so has `tile`."""
    mask = (r < rows)[:, None] & (c < width)[None, :]
    tl.store(out + r.to(tl.int64)[:, None] * width + c[None, :], tile, mask)


@triton.jit
def store_patches(
    out: tl.tensor,
    tile: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """As `store_tile`, straight from threads that each hold `DEPTH` rows by `RUN` columns."""
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    r, depth, c = patch_accesses(ROWS, COLS, DEPTH, RUN, RUN)
    r, c = top + r, left + c
    accesses = tile.reshape(ROWS // DEPTH, DEPTH, COLS).permute(1, 0, 2).reshape(c.shape)
    first = out + (r.to(tl.int64) * width + c)
    tl.store(first + depth.to(tl.int64) * width, accesses, (depth < rows - r) & (c < width))


@triton.jit
def store_column_sums(
    sums: tl.tensor, tile: tl.tensor, part: tl.tensor, c: tl.tensor, cols: tl.tensor
) -> None:
    """One row of partial column sums, unless `sums` is None."""
    if sums is not None:
        tl.store(sums + part.to(tl.int64) * cols + c, tl.sum(tile, 0), c < cols)


@triton.jit
def block_scale_offsets(r: tl.tensor, step: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where fp32 block scales `[r, step]` lie, out of `rows` rows of them."""
    return tl.cast(step, tl.int64) * (tl.cdiv(rows, 4) * 4) + r


@triton.jit
def swizzled_offsets(r: tl.tensor, c: tl.tensor, across: tl.tensor) -> tl.tensor:
    """Where scales `[r, c]` lie in the 128×4 tiled layout that is `across` tiles wide."""
    row_part = (r // 128).to(tl.int64) * across * 512 + (r % 32) * 16 + (r % 128 // 32) * 4
    return row_part[:, None] + ((c // 4) * 512 + c % 4)[None, :]


@triton.jit
def store_swizzled(
    out: tl.tensor, packed: tl.tensor, top: tl.tensor, left: tl.tensor, cols: tl.tensor
) -> None:
    """Store one-byte scales from `[top, left]` on, in a swizzled matrix of `cols` columns.

    `packed` is a column of integers, each with the 2 or 4 scales of a row. Its rows must lie
    within the padded matrix, and its scales be zero in the padding.
    """
    r, c, across = top + tl.arange(0, packed.shape[0]), left + tl.arange(0, 1), tl.cdiv(cols, 4)
    pointers = out.to(tl.pointer_type(tl.uint8)) + swizzled_offsets(r, c, across)
    tl.store(pointers.to(tl.pointer_type(packed.dtype)), packed, (c < across * 4)[None, :])
