"""The reference quantizes each group as the dense reference quantizes that group alone."""

import math

import pytest
import torch

from fp8train.doctor.grouped_cast_checks import cast_arguments, shuffled_rows
from fp8train.formats.elements import decode
from fp8train.formats.grouped import gather_rows
from fp8train.kernels import reference
from fp8train.kernels.compare import same_bits
from fp8train.kernels.interface import Delayed, Producer
from fp8train.recipes import NVFP4, DelayedScaling, RowwiseScaling
from tests.grouped_support import COUNTS
from tests.support import RECIPES

VARIANTS = [
    DelayedScaling(guard=False),
    RowwiseScaling(power_of_two=False),
    NVFP4(global_scaling="current"),
]


def stored(q, across, start, length, group):
    """The elements of `length` rows of the cast matrix, and every factor that applies to them."""
    scheme, scales = q.scheme, q.compact_scales()
    elements = decode(q.data, scheme.element)[:, : q.shape[1]].narrow(int(across), start, length)
    if scheme.kind == "tensor" or (scheme.kind == "row" and across):
        scales = scales[group] if hasattr(q, "groups") else scales
    else:
        side = scheme.block_cols if across else scheme.block_rows if scheme.kind == "block" else 1
        scales = scales.narrow(int(across), start // side, -(-length // side))
    gain = None if q.global_gain is None else q.global_gain[group]
    return {"elements": elements, "scales": scales.flatten(), "gain": gain}


@pytest.mark.parametrize("recipe", [*RECIPES, *VARIANTS], ids=lambda r: getattr(r, "name", r))
@pytest.mark.parametrize("role", ["input", "weight", "grad"])
def test_each_group_is_cast_as_if_alone(recipe, role):
    x, groups = shuffled_rows(COUNTS, 136)
    x[groups.sources[5], 7], x[groups.sources[int(groups.starts[4])], -1] = math.inf, math.nan
    # Of the groups with rows, the first keeps its frozen gain and the others leave the window.
    arguments = cast_arguments(x, groups, recipe, role, (1.0, 1.0, 0.0, 1.0, 30.0, 1e-3))
    _, _, rowwise, columnwise, delayed, counter, _ = arguments
    got = reference.grouped_cast(*arguments)
    for group, (start, count) in enumerate(zip(groups.starts.tolist(), COUNTS, strict=False)):
        own = None
        if delayed is not None:
            own = Delayed(delayed.gain[:, group], torch.zeros(len(delayed.gain)), delayed.window)
        if count:
            # Stochastic rounding depends on an element's place, which rows of zeros preserve.
            above = start * rowwise.stochastic
            alone = torch.cat([x.new_zeros(above, 136), x[groups.sources[start : start + count]]])
            dense = reference.cast(alone, rowwise, columnwise, own, counter, None, None)
            for q, single in zip(got[:2], dense[:2], strict=True):
                length = single.shape[q.across] - above
                own_part = stored(single, q.across, above, length, 0)
                for name, part in stored(q, q.across, start, length, group).items():
                    same_bits(f"group {group} {name}", part, own_part[name])
        if own is not None:
            same_bits("amax", got.amax[:, group], own.pending)


@pytest.mark.parametrize("recipe", RECIPES)
def test_padding_is_zero_whatever_the_factors(recipe):
    x, groups = shuffled_rows(COUNTS, 40)
    producer = Producer("expert", (x.flip(1), -torch.rand(len(x))))
    got = reference.grouped_cast(*cast_arguments(x, groups, recipe, "weight", producer=producer))
    padding = groups.sources < 0
    assert not got.rowwise.dequantize()[padding].any()
    assert not got.columnwise.dequantize()[:, padding].any()
    exact = torch.nn.functional.silu(x) * x.flip(1) * producer.tensors[1][:, None]
    exact = gather_rows(exact, groups.sources)
    assert (got.rowwise.dequantize() - exact).norm() < 0.2 * exact.norm()
