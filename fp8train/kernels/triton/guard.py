"""The two passes of a cast with a tensor-wide gain, as far as all such schemes share them.

The first pass casts with the frozen gain and leaves one partial amax per program. Every program
of the second reduces those, and leaves at once unless the tensor has moved out of the window.
Nothing needs zeroing and nothing reaches the host. Without a frozen gain the first pass only
measures and the second always casts. Without the guard there is no second pass.
"""

import torch
import triton
import triton.language as tl

from fp8train.formats.scheme import ceil_div
from fp8train.kernels.targets import Target
from fp8train.kernels.triton.numerics import gain_for

# The partial amaxes that a second pass reads at once.
PARTIALS = tl.constexpr(2048)
# The columns whose partial sums a program adds at once.
SUM_COLS = tl.constexpr(32)


def grids(
    rows: int, cols: int, tile_rows: int, tile_cols: int, target: Target
) -> tuple[int, int, int]:
    """The first pass's `(strips, groups)`, and the second's number of programs.

    A program of the first pass walks down one strip of columns, taking every `groups`-th tile.
    """
    down, strips = ceil_div(rows, tile_rows), ceil_div(cols, tile_cols)
    walk = ceil_div(down, max(1, target.first_pass // strips))
    return strips, ceil_div(down, walk), min(down * strips, 4 * target.processors)


def sum_parts(sums: torch.Tensor | None, column_sum: torch.Tensor | None) -> None:
    """Finish the column sums of a cast that has no second pass to do it."""
    if sums is not None and column_sum is not None:
        column_sum.copy_(sums.sum(0))


@triton.jit
def frozen_gain(gain: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """With no history, 1."""
    value = tl.load(gain + lane)
    return tl.where(value == 0.0, 1.0, value)


@triton.jit
def report_amax(amax: tl.tensor, partials: tl.tensor, pending: tl.tensor, lane: tl.tensor) -> None:
    """End a first pass. Without `partials` for a second, the amax goes straight to `pending`."""
    if partials is not None:
        programs = tl.num_programs(0) * tl.num_programs(1)
        own = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        tl.store(partials + lane * programs + own, amax)
    elif pending is not None:
        # Non-negative floats order as their bits do, and an integer maximum has one result.
        bits = pending.to(tl.pointer_type(tl.int32)) + lane
        tl.atomic_max(bits, amax.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def settle_gain(
    partials: tl.tensor,
    count: tl.tensor,
    gain: tl.tensor,
    pending: tl.tensor,
    floor: tl.tensor,
    LARGEST: tl.constexpr,
    lane: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Begin a second pass: record the amax, and return the gain and whether to cast with it."""
    seen = tl.zeros([PARTIALS], tl.float32)
    for start in range(0, count, PARTIALS):
        index = start + tl.arange(0, PARTIALS)
        seen = tl.maximum(seen, tl.load(partials + lane * count + index, index < count, other=0.0))
    amax = tl.max(seen)
    if pending is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.program_id(0) == 0:
            tl.store(pending + lane, tl.maximum(tl.load(pending + lane), amax))
    return guarded_gain(amax, gain, lane, floor, LARGEST)


@triton.jit
def guarded_gain(
    amax: tl.tensor, gain: tl.tensor, lane: tl.tensor, floor: tl.tensor, LARGEST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The frozen gain if there is one that fits, or else the amax's own; and whether it is that."""
    chosen = gain_for(amax, LARGEST, False)
    recast = amax >= 0.0
    if gain is not None:
        frozen = tl.load(gain + lane)
        peak = amax * frozen
        recast = (peak < floor) | (peak > LARGEST)
        chosen = tl.where(recast, chosen, frozen)
    return chosen, recast


@triton.jit
def finish_column_sums(sums: tl.tensor, out: tl.tensor, groups: tl.tensor, cols: tl.tensor) -> None:
    """Add the first pass's partial sums in a fixed order, unless `sums` is None."""
    if sums is not None:
        for start in range(tl.program_id(0) * SUM_COLS, cols, tl.num_programs(0) * SUM_COLS):
            c = start + tl.arange(0, SUM_COLS)
            total = add_partial_sums(sums, groups, c, cols)
            tl.store(out + c, total, c < cols)


@triton.jit
def add_partial_sums(sums: tl.tensor, count: tl.tensor, c: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """The sums of columns `c` of a contiguous `[count, cols]` matrix."""
    total = tl.zeros([64, SUM_COLS], tl.float32)
    for first in range(0, count, 64):
        part = first + tl.arange(0, 64)
        mask = (part < count)[:, None] & (c < cols)[None, :]
        total += tl.load(sums + part[:, None] * cols + c[None, :], mask, other=0.0)
    return tl.sum(total, 0)
