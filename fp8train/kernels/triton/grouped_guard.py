"""The two passes of `guard.py`, with a gain and a guard for each group of a padded matrix.

A program of the first pass stays within one run of 128 rows, and raises its group's amax by an
integer maximum. The second pass stores the gains of all groups, empty ones too, and casts the
groups that have left the window. Without the guard it only stores the gains.

`state` is the frozen gains, their row stride, the amaxes, the number of groups and the window's
floor. The gains are None without history, and the floor is None without the guard.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats import Scheme
from fp8train.formats.grouped import Groups
from fp8train.kernels.interface import Delayed
from fp8train.kernels.triton.guard import frozen_gain, guarded_gain
from fp8train.kernels.triton.numerics import divide

# The groups that a second pass looks at at once.
GROUPS = tl.constexpr(128)
# What must not cause a recompilation, by the names that the kernels give their arguments.
UNSPECIALIZED = {
    "do_not_specialize": ["rows", "strips", "gain_stride", "number"],
    "do_not_specialize_on_alignment": ["gain"],
}


def state_arguments(
    groups: Groups, scheme: Scheme, delayed: Delayed | None, amax: Tensor | None
) -> tuple[tuple[Any, ...], float | None]:
    """All of `state` but the floor, and the floor. `amax` holds zeros, if there is one."""
    number = groups.number
    if delayed is None:
        amax = groups.starts.new_zeros((1 + scheme.hadamard, number), dtype=torch.float32)
        return (None, None, amax, number), None
    gain, _, window = delayed
    return (gain, gain.stride(0), amax, number), scheme.largest / window if window else None


@triton.jit
def group_gain(
    state: tl.tuple, group: tl.tensor, LARGEST: tl.constexpr, lane: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The final gain of one group or several, and whether the second pass must cast with it."""
    gain, gain_stride, amaxes, number, floor = state
    amax = tl.load(amaxes + lane * number + group)
    if gain is None:
        chosen, recast = guarded_gain(amax, None, None, floor, LARGEST)
    elif floor is None:
        # No guard, so never. The comparison gives that the shape of `amax`.
        chosen, recast = frozen_gain(gain, lane * gain_stride + group), amax < 0.0
    else:
        chosen, recast = guarded_gain(amax, gain, lane * gain_stride + group, floor, LARGEST)
        # Zeros have the same codes under any gain, so an idle group costs nothing.
        recast &= amax > 0.0
    return chosen, recast


@triton.jit
def settle_gains(
    state: tl.tuple,
    starts: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    out_t: tl.tensor,
    LARGEST: tl.constexpr,
    lane_t: tl.constexpr,
    SCALES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Begin a second pass: store each copy's gains, or with `SCALES` their reciprocals.

    Returns a range of rows that holds every group to cast. It is empty if there is none.
    """
    number = state[3]
    top, bottom = tl.zeros([GROUPS], tl.int32) + rows, tl.zeros([GROUPS], tl.int32)
    for first in range(0, number, GROUPS):
        group = tl.minimum(first + tl.arange(0, GROUPS), number - 1)
        chosen, recast = group_gain(state, group, LARGEST, 0)
        chosen_t, recast_t = group_gain(state, group, LARGEST, lane_t)
        if tl.program_id(0) == 0:
            if out is not None:
                tl.store(out + group, divide(1.0, chosen) if SCALES else chosen)
            if out_t is not None:
                tl.store(out_t + group, divide(1.0, chosen_t) if SCALES else chosen_t)
        recast |= recast_t
        top = tl.minimum(top, tl.where(recast, tl.load(starts + group), rows))
        bottom = tl.maximum(bottom, tl.where(recast, tl.load(starts + group + 1), 0))
    # Without history nothing has been written yet, not even the tail.
    return tl.min(top), rows if state[0] is None else tl.max(bottom)
