"""The cast with one scale per group: `cast_tensor.py`'s tiles, under `grouped_guard.py`."""

import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.grouped import Groups
from fp8train.formats.scheme import ceil_div
from fp8train.kernels.interface import Delayed, GroupedCast
from fp8train.kernels.triton import guard
from fp8train.kernels.triton.cast_tensor import COLS, ROWS, WARPS, raise_amax, write_tile
from fp8train.kernels.triton.gather import GROUP_ROWS, Gather, read_tile
from fp8train.kernels.triton.grouped_guard import (
    UNSPECIALIZED,
    group_gain,
    settle_gains,
    state_arguments,
)
from fp8train.kernels.triton.guard import frozen_gain, report_amax
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import widest_load
from fp8train.kernels.triton.runtime import target_of


@triton.jit(**UNSPECIALIZED)
def grouped_tensor_first(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    strips: tl.tensor,
    gather: tl.tuple,
    owners: tl.tensor,
    out: tl.tensor,
    out_t: tl.tensor,
    gain: tl.tensor,
    gain_stride: tl.tensor,
    amaxes: tl.tensor,
    number: tl.tensor,
    VIA_FP16: tl.constexpr,
) -> None:
    source = (x, row_stride, col_stride, rows, cols)
    run = tl.program_id(0) // strips
    c = tl.program_id(0) % strips * COLS + tl.arange(0, COLS)
    group = tl.load(owners + run)
    if gain is not None:
        frozen = frozen_gain(gain, group)
    amax = tl.zeros([ROWS, COLS // (8 if gain is None else 16)], tl.float32)
    for top in range(run * GROUP_ROWS, (run + 1) * GROUP_ROWS, ROWS):
        r = top + tl.arange(0, ROWS)
        tile = read_tile(source, gather, r, c)
        amax = raise_amax(amax, tile)
        if gain is not None:
            write_tile(tile, frozen, out, out_t, r, c, rows, cols, VIA_FP16)
    report_amax(tl.max(amax), None, amaxes, group)


@triton.jit(**UNSPECIALIZED)
def grouped_tensor_second(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    strips: tl.tensor,
    gather: tl.tuple,
    owners: tl.tensor,
    out: tl.tensor,
    out_t: tl.tensor,
    gain: tl.tensor,
    gain_stride: tl.tensor,
    amaxes: tl.tensor,
    number: tl.tensor,
    VIA_FP16: tl.constexpr,
    starts: tl.tensor,
    scales: tl.tensor,
    scales_t: tl.tensor,
    floor: tl.tensor,
    LARGEST: tl.constexpr,
) -> None:
    source = (x, row_stride, col_stride, rows, cols)
    state = (gain, gain_stride, amaxes, number, floor)
    first, last = settle_gains(state, starts, rows, scales, scales_t, LARGEST, 0, True)
    if gain is None or floor is not None:
        for index in range(tl.program_id(0), (last - first) // ROWS * strips, tl.num_programs(0)):
            top = (first // ROWS + index // strips) * ROWS
            chosen, recast = group_gain(state, tl.load(owners + top // GROUP_ROWS), LARGEST, 0)
            if gain is None or recast:
                r, c = top + tl.arange(0, ROWS), index % strips * COLS + tl.arange(0, COLS)
                tile = read_tile(source, gather, r, c)
                write_tile(tile, chosen, out, out_t, r, c, rows, cols, VIA_FP16)


def cast(
    x: Tensor, groups: Groups, gather: Gather, out: GroupedCast, delayed: Delayed | None
) -> None:
    rowwise, columnwise, amax = out
    either = rowwise or columnwise
    assert either is not None
    scheme, rows, cols, target = either.scheme, groups.rows, x.shape[1], target_of(x)
    state, floor = state_arguments(groups, scheme, delayed, amax)
    # The kernels take this as an argument: ptxas 12 crashes where one column makes it a constant.
    strips = ceil_div(cols, COLS.value)
    shared = (
        *(x, *x.stride(), rows, cols, strips, gather, groups.owners),
        *(rowwise and rowwise.data, columnwise and columnwise.data, *state, target.arch == 89),
    )
    grid = (rows // GROUP_ROWS.value * strips,)
    # A processor holds three programs of 80 registers, but only the usual launch fits in so few.
    usual = widest_load(x) == 8 and gather[1] is None and rowwise is not None
    registers = 80 if usual else 128
    launch(grouped_tensor_first, grid, x, shared, WARPS, 0, registers)
    programs = guard.grids(rows, cols, ROWS.value, COLS.value, target)[2]
    scales = (rowwise and rowwise.scales, columnwise and columnwise.scales)
    arguments = (*shared, groups.starts, *scales, floor, scheme.largest)
    grid = (programs if floor or not delayed else 1,)
    launch(grouped_tensor_second, grid, x, arguments, WARPS, 0, registers)
