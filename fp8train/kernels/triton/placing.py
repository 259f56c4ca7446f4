"""What follows a grouped GEMM: summing its rows by their places, and clearing unwritten rows."""

import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.scheme import ceil_div
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import store_tile

ROWS, COLS = tl.constexpr(8), tl.constexpr(512)
# Most programs find nothing to clear, so each looks at many rows.
CLEARED_ROWS, CLEARED_COLS = tl.constexpr(64), tl.constexpr(128)


@triton.jit(do_not_specialize=["rows", "choices"])
def sum_places(
    product: tl.tensor,
    places: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    choices: tl.tensor,
    cols: tl.tensor,
) -> None:
    strips = tl.cdiv(cols, COLS)
    r = tl.program_id(0) // strips * ROWS + tl.arange(0, ROWS)
    c = tl.program_id(0) % strips * COLS + tl.arange(0, COLS)
    total = tl.zeros([ROWS, COLS], tl.float32)
    for choice in range(choices):
        place = tl.load(places + r.to(tl.int64) * choices + choice, r < rows, other=-1)
        mask = (place >= 0)[:, None] & (c < cols)[None, :]
        term = tl.load(product + place.to(tl.int64)[:, None] * cols + c[None, :], mask, other=0.0)
        term = term.to(tl.float32)
        if factors is not None:
            term *= tl.load(factors + place, place >= 0, other=0.0)[:, None]
        total += term
    store_tile(out, total.to(out.dtype.element_ty), r, c, rows, cols)


@triton.jit(do_not_specialize=["number", "rows"])
def clear_rows(
    out: tl.tensor,
    places: tl.tensor,
    starts: tl.tensor,
    number: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> None:
    r = tl.program_id(0) * CLEARED_ROWS + tl.arange(0, CLEARED_ROWS)
    if places is None:
        unwritten = r >= tl.load(starts + number)
    else:
        unwritten = tl.load(places + r, r < rows, other=0) < 0
    r = tl.where(unwritten, r, rows)
    if tl.min(r) < rows:
        zeros = tl.zeros([CLEARED_ROWS, CLEARED_COLS], out.dtype.element_ty)
        for left in range(0, cols, CLEARED_COLS):
            store_tile(out, zeros, r, left + tl.arange(0, CLEARED_COLS), rows, cols)


def gather_and_sum(product: Tensor, places: Tensor, factors: Tensor | None) -> Tensor:
    """Row `i` is the fp32 sum, in order, of the rows `places[i]` times their `factors`."""
    (rows, choices), cols = places.shape, product.shape[1]
    out = product.new_empty(rows, cols)
    grid = (ceil_div(rows, ROWS.value) * ceil_div(cols, COLS.value),)
    factors = None if factors is None else factors.contiguous()
    launch(sum_places, grid, out, (product, places.contiguous(), factors, out, rows, choices, cols))
    return out


def clear_unwritten(out: Tensor, places: Tensor | None, starts: Tensor) -> None:
    """Zero the rows whose one place is -1 or, without `places`, those past the last group."""
    rows, cols = out.shape
    places = None if places is None else places.contiguous()
    arguments = (out, places, starts, starts.shape[0] - 1, rows, cols)
    launch(clear_rows, (ceil_div(rows, CLEARED_ROWS.value),), out, arguments)
