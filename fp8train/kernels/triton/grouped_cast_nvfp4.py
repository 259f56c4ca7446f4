"""NVFP4 with global gains per group: `cast_nvfp4.py`'s tiles, under `grouped_guard.py`."""

import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.grouped import Groups
from fp8train.formats.scheme import round_up
from fp8train.kernels.interface import Delayed, GroupedCast
from fp8train.kernels.triton import guard
from fp8train.kernels.triton.cast_nvfp4 import LARGEST, cast_strip, cast_tile
from fp8train.kernels.triton.gather import GROUP_ROWS, Gather, widest_gather
from fp8train.kernels.triton.grouped_guard import (
    UNSPECIALIZED,
    group_gain,
    settle_gains,
    state_arguments,
)
from fp8train.kernels.triton.guard import frozen_gain
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.noise import noise_key
from fp8train.kernels.triton.nvfp4_tiles import TILE
from fp8train.kernels.triton.runtime import target_of


@triton.jit(**UNSPECIALIZED)
def grouped_nvfp4_first(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    gather: tl.tuple,
    owners: tl.tensor,
    out: tl.tuple,
    out_t: tl.tuple,
    counter: tl.tensor,
    gain: tl.tensor,
    gain_stride: tl.tensor,
    amaxes: tl.tensor,
    number: tl.tensor,
    WIDEST: tl.constexpr,
    ROTATE: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    source, strips = (x, row_stride, col_stride, rows, cols), tl.cdiv(cols, 128) * (128 // TILE)
    run, left = tl.program_id(0) // strips, tl.program_id(0) % strips * TILE
    group = tl.load(owners + run)
    frozen = None if gain is None else frozen_gain(gain, group)
    frozen_t = None if gain is None else frozen_gain(gain, ROTATE * gain_stride + group)
    walk = (left, run * (GROUP_ROWS // TILE), (run + 1) * (GROUP_ROWS // TILE), 1)
    copies, report = (out, out_t), (None, amaxes + group, number)
    cast_strip(
        source,
        gather,
        walk,
        copies,
        frozen,
        frozen_t,
        counter,
        report,
        None,
        WIDEST,
        False,
        ROTATE,
        SQUARE,
        ARCH,
    )


@triton.jit(**UNSPECIALIZED)
def grouped_nvfp4_second(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    gather: tl.tuple,
    owners: tl.tensor,
    out: tl.tuple,
    out_t: tl.tuple,
    counter: tl.tensor,
    gain: tl.tensor,
    gain_stride: tl.tensor,
    amaxes: tl.tensor,
    number: tl.tensor,
    WIDEST: tl.constexpr,
    ROTATE: tl.constexpr,
    SQUARE: tl.constexpr,
    ARCH: tl.constexpr,
    starts: tl.tensor,
    floor: tl.tensor,
) -> None:
    source, strips = (x, row_stride, col_stride, rows, cols), tl.cdiv(cols, 128) * (128 // TILE)
    state = (gain, gain_stride, amaxes, number, floor)
    gains, gains_t = None if out is None else out[2], None if out_t is None else out_t[2]
    first, last = settle_gains(state, starts, rows, gains, gains_t, LARGEST, ROTATE, False)
    if gain is None or floor is not None:
        key = None if counter is None else noise_key(counter, 0)
        key_t = None if counter is None else noise_key(counter, 1)
        for index in range(tl.program_id(0), (last - first) // TILE * strips, tl.num_programs(0)):
            top, left = (first // TILE + index // strips) * TILE, index % strips * TILE
            group = tl.load(owners + top // GROUP_ROWS)
            chosen, recast = group_gain(state, group, LARGEST, 0)
            chosen_t, recast_t = group_gain(state, group, LARGEST, ROTATE)
            if gain is None or recast | recast_t:
                copies = (out, chosen, out_t, chosen_t)
                cast_tile(
                    source,
                    gather,
                    top,
                    left,
                    copies,
                    key,
                    key_t,
                    WIDEST,
                    False,
                    ROTATE,
                    SQUARE,
                    ARCH,
                )


def cast(
    x: Tensor,
    groups: Groups,
    gather: Gather,
    out: GroupedCast,
    delayed: Delayed | None,
    counter: Tensor | None,
) -> None:
    rowwise, columnwise, amax = out
    either = columnwise or rowwise
    assert either is not None
    scheme, rows, cols, target = either.scheme, groups.rows, x.shape[1], target_of(x)
    # The tiles go as far as the swizzled scales' padding does.
    strips, _, programs = guard.grids(rows, round_up(cols, 128), TILE.value, TILE.value, target)
    state, floor = state_arguments(groups, scheme, delayed, amax)
    shared = (
        *(x, *x.stride(), rows, cols, gather, groups.owners),
        *(q and (q.data, q.scales, q.global_gain) for q in (rowwise, columnwise)),
        *(counter if scheme.stochastic else None, *state, widest_gather(x, gather)),
        *(int(scheme.hadamard), scheme.block_rows > 1, target.arch),
    )
    grid = (rows // GROUP_ROWS.value * strips,)
    # The budget of registers is that of `cast_nvfp4`, for its reasons.
    launch(grouped_nvfp4_first, grid, x, shared, 4, 0, 128 if target.arch < 100 else None)
    grid = (programs if floor or not delayed else 1,)
    launch(grouped_nvfp4_second, grid, x, (*shared, groups.starts, floor))
