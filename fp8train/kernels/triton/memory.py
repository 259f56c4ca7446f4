"""Device functions that move tiles. Offsets are 64-bit, since tensors outgrow 2^31 elements."""

import triton
import triton.language as tl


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
def load_stacked(
    source: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """As `load_tile`, but each thread gets `DEPTH` adjacent rows, given `ROWS * COLS / DEPTH / 8`
    threads. Work down the columns then stays in registers.

    `source` is the pointer, its two strides, and the matrix's rows and columns.
    """
    x, row_stride, col_stride, rows, cols = source
    r = (
        top
        + tl.arange(0, DEPTH)[:, None, None]
        + tl.arange(0, ROWS // DEPTH)[None, :, None] * DEPTH
    )
    c = left + tl.arange(0, COLS)[None, None, :]
    offsets = r.to(tl.int64) * row_stride + c.to(tl.int64) * col_stride
    stack = tl.load(x + offsets, (r < rows) & (c < cols), other=0.0)
    return stack.permute(1, 0, 2).reshape(ROWS, COLS).to(tl.float32)


@triton.jit
def store_tile(
    out: tl.tensor, tile: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, width: tl.tensor
) -> None:
    """Store into a contiguous `[rows, width]` matrix. Where `width` has padding, so has `tile`."""
    mask = (r < rows)[:, None] & (c < width)[None, :]
    tl.store(out + r.to(tl.int64)[:, None] * width + c[None, :], tile, mask)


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
    out: tl.tensor, scales: tl.tensor, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> None:
    """Store scales `[r, c]` of a `[rows, cols]` matrix as bytes, and zeros in its padding."""
    across = tl.cdiv(cols, 4)
    codes = tl.where((r < rows)[:, None] & (c < cols)[None, :], scales, 0).to(tl.uint8)
    mask = (r < tl.cdiv(rows, 128) * 128)[:, None] & (c < across * 4)[None, :]
    pointers = out.to(tl.pointer_type(tl.uint8)) + swizzled_offsets(r, c, across)
    tl.store(pointers, codes, mask)
