"""Swizzling or unswizzling many scale matrices in one launch.

A program moves 128×64 scales, which are sixteen adjacent 512-byte tiles on the swizzled side.
"""

import math
from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.scheme import ceil_div
from fp8train.formats.swizzle import swizzled_size
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.runtime import address_table, reaching, row_of_program

COLS = tl.constexpr(64)


@triton.jit(do_not_specialize=["count", "halvings"])
def move_scales(
    table: tl.tensor,
    count: tl.tensor,
    halvings: tl.tensor,
    SWIZZLE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """A row of `table` holds a matrix's first program, its two addresses, its rows and columns.

    `ALIGNMENT` divides every address and width, which allows accesses of that many bytes.
    """
    row = table + row_of_program(table, count, halvings, 5) * 5
    index = tl.program_id(0) - tl.load(row).to(tl.int32)
    compact = tl.multiple_of(tl.load(row + 1).to(tl.pointer_type(tl.uint8)), ALIGNMENT)
    flat = tl.multiple_of(tl.load(row + 2).to(tl.pointer_type(tl.uint8)), 16)
    rows = tl.load(row + 3).to(tl.int32)
    cols = tl.load(row + 4).to(tl.int32) // ALIGNMENT * ALIGNMENT

    strips, across = tl.cdiv(cols, COLS), tl.cdiv(cols, 4)
    down, left = index // strips, index % strips * COLS
    r, c = down * 128 + tl.arange(0, 128), left + tl.arange(0, COLS)
    compact += r.to(tl.int64)[:, None] * cols + c[None, :]
    inside = (r < rows)[:, None] & (c < cols)[None, :]
    tile = left // 4 + tl.arange(0, COLS // 4)
    flat += (down.to(tl.int64) * across + tile)[:, None] * 512 + tl.arange(0, 512)[None, :]
    exists = (tile < across)[:, None]
    if SWIZZLE:
        scales = tl.load(compact, inside, other=0).reshape(4, 32, COLS // 4, 4)
        tl.store(flat, scales.permute(2, 1, 0, 3).reshape(COLS // 4, 512), exists)
    else:
        scales = tl.load(flat, exists, other=0).reshape(COLS // 4, 32, 4, 4)
        tl.store(compact, scales.permute(2, 1, 0, 3).reshape(128, COLS), inside)


def swizzle(scales: Sequence[Tensor]) -> list[Tensor]:
    flats = [tensor.new_empty((swizzled_size(*tensor.shape),)) for tensor in scales]
    mover([tensor.contiguous() for tensor in scales], flats, True)()
    return flats


def unswizzle(flats: Sequence[Tensor], shapes: Sequence[tuple[int, int]]) -> list[Tensor]:
    scales = [flat.new_empty(shape) for flat, shape in zip(flats, shapes, strict=True)]
    aligned = [flat.clone() if flat.data_ptr() % 16 else flat for flat in flats]
    mover(scales, [flat.contiguous() for flat in aligned], False)()
    return scales


def mover(scales: Sequence[Tensor], flats: Sequence[Tensor], swizzle: bool) -> Callable[[], None]:
    """The launch that fills `flats` from `scales`, or the other way, with its table in place."""
    rows, programs, alignment = [], 0, 16
    for compact, flat in zip(scales, flats, strict=True):
        if compact.numel():
            height, width = compact.shape
            rows.append([programs, compact.data_ptr(), flat.data_ptr(), height, width])
            programs += ceil_div(height, 128) * ceil_div(width, COLS.value)
            alignment = math.gcd(alignment, compact.data_ptr(), width)
    if not rows:
        return lambda: None
    table = address_table(rows, flats[0])
    arguments = (table, len(rows), (len(rows) - 1).bit_length(), swizzle, alignment)

    def move() -> None:
        with reaching([*scales, *flats]):
            launch(move_scales, (programs,), table, arguments)

    return move
