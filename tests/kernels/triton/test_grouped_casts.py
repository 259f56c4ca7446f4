"""The Triton grouped casts and sums, beyond the fixed cases of `doctor`."""

import math

import pytest
import torch

from fp8train.doctor.grouped_cast_checks import (
    cast_arguments,
    compare_backward,
    compare_grouped_cast,
    compare_sums,
    exact_gates,
    shuffled_rows,
)
from fp8train.formats.elements import FLOAT_DTYPES
from fp8train.formats.grouped import even_groups
from fp8train.kernels import triton as backend
from fp8train.kernels.interface import Producer
from fp8train.kernels.self_check import copy_to
from fp8train.kernels.triton import grouped_cast_nvfp4, grouped_cast_tensor, grouped_guard, runtime
from fp8train.recipes import NVFP4, BlockScaling, DelayedScaling, RowwiseScaling
from tests import support
from tests.grouped_support import dequantized_groups
from tests.support import RECIPES

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

DEVICE = torch.device(support.DEVICE)
VARIANTS = [
    DelayedScaling(guard=False),
    RowwiseScaling(power_of_two=False),
    BlockScaling(power_of_two=False),
    NVFP4(guard=False),
    NVFP4(global_scaling="current", hadamard=False),
]
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.t().contiguous().t(),
    "unaligned": lambda x: torch.cat([x[:, :1], x], dim=1)[:, 1:],
    "one value": lambda x: x.nan_to_num(1.0)[:1, :1].expand_as(x),
}
interpreted = pytest.mark.skipif(not runtime.INTERPRETED, reason="needs kernels that are Python")


def compare(*arguments, **options):
    compare_grouped_cast(cast_arguments(*arguments, **options), DEVICE)


@pytest.mark.parametrize(("seed", "recipe"), list(enumerate([*RECIPES[:5] * 3, *VARIANTS])))
def test_grouped_casts_equal_the_reference(seed, recipe):
    torch.manual_seed(seed)

    def pick(*choices):
        return choices[torch.randint(len(choices), ())]

    counts, cols = pick([1], [0, 128], [0, 5, 0], [3, 1], [129], [0, 0]), pick(1, 16, 33, 128, 130)
    if isinstance(recipe, NVFP4):  # the interpreter is slow at its tiles
        counts, cols = pick([3, 1], [0, 5]), min(cols, 128)
    x, groups = shuffled_rows(counts, cols, unused=1)
    x[0, -1] = pick(0.0, math.inf, math.nan)
    up, factors = pick(None, x), pick(None, torch.randn(len(x)))
    dtype = pick(*FLOAT_DTYPES)
    x, up = (
        None if t is None else pick(*LAYOUTS.values())(t.to(dtype))
        for t in (x if up is None else exact_gates(x.roll(1, 1)), up)
    )
    if up is not None and not x.stride(0):
        x = exact_gates(x[:1, :1]).expand_as(x)
    drifts = [pick(1.0, 0.0, 30.0, 1e-3) for _ in counts]
    directions = pick((True, True), (True, False), (False, True))
    role = pick("input", "weight", "grad")
    compare(x, groups, recipe, role, drifts, directions, Producer("expert", (up, factors)))


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_one_group_with_all_rows_between_empty_ones(recipe):
    compare(*shuffled_rows([0, 257, 0], 20), recipe, "grad", (30.0,))


@pytest.mark.parametrize("recipe", ["current", "mxfp8"])
def test_stacked_weights(recipe):
    compare(torch.randn(2 * 40, 144), even_groups(2, 40, torch.device("cpu")), recipe, "weight")


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise", "mxfp8"])
def test_inf_and_nan_stay_in_their_group_and_out_of_the_padding(recipe):
    x, groups = shuffled_rows([3, 3], 20, unused=0)
    factors, (first, second) = -torch.rand(6), groups.sources[:2]
    x[first, 3], factors[second] = math.inf, math.nan
    arguments = cast_arguments(
        x, groups, recipe, "input", producer=Producer("expert", (None, factors))
    )
    compare_grouped_cast(arguments, DEVICE)
    for q in backend.grouped_cast(*copy_to(arguments, DEVICE))[:2]:
        spoiled, clean = dequantized_groups(q, [3, 3])
        assert spoiled.isnan().any() and clean.isfinite().all()


@interpreted
@pytest.mark.parametrize(
    ("recipe", "drifts", "runs"),
    [
        ("delayed", (1.0,), []),
        ("delayed", (30.0, 1.0, 1.0, 0.0), [0, 2]),
        ("nvfp4", (1.0, 1.0, 1e-3, 1.0), [1]),
    ],
)
def test_the_guard_casts_only_the_groups_that_left_the_window(
    monkeypatch, launches, recipe, drifts, runs
):
    module, name = {
        "delayed": (grouped_cast_tensor, "read_tile"),
        "nvfp4": (grouped_cast_nvfp4, "cast_tile"),
    }[recipe]
    read_again, function = set(), getattr(module, name)

    def recording(source, gather, rows, *rest):
        if launches:
            read_again.add(int(rows.handle.data.min()) // 128)
        return function(source, gather, rows, *rest)

    monkeypatch.setattr(module, name, recording)
    compare(*shuffled_rows([2, 0, 2, 2], 8, unused=0), recipe, "input", drifts, (False, True))
    assert sorted(read_again) == runs and len(launches) == 2


def test_more_groups_than_the_guard_looks_at_at_once():
    counts = [0] * (grouped_guard.GROUPS.value + 2)
    counts[3] = counts[-2] = 1
    compare(*shuffled_rows(counts, 8, unused=0), "delayed", "input", (30.0,))


@interpreted
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_sm_89_gives_the_same_bytes(recipe):
    with runtime.pretend(runtime.TARGETS["sm_89"]):
        compare(*shuffled_rows([40], 70), recipe, "input")


@pytest.mark.parametrize("recipe", ["current", "blockwise"])
def test_offsets_past_32_bits(recipe):
    x, groups = shuffled_rows([3], 48, unused=0)
    far = torch.empty(2**31 + 48, dtype=torch.bfloat16, device=DEVICE)
    far = far.as_strided((3, 48), (2**30, 1)).copy_(x)
    near, *rest = copy_to(cast_arguments(x.bfloat16(), groups, recipe, "input"), DEVICE)
    got, expected = (backend.grouped_cast(matrix, *rest).rowwise for matrix in (far, near))
    support.assert_same_bits(got.data, expected.data)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sums_and_gradients_in_any_layout(layout):
    x, groups = shuffled_rows([0, 9, 0], 33)
    compare_sums(LAYOUTS[layout](x.half()), groups, torch.randn(groups.rows), DEVICE)
    grad, x = (LAYOUTS[layout](torch.randn(9, cols)) for cols in (257, 2 * 257))
    compare_backward(grad, x, True, None, DEVICE)
    compare_backward(grad, x[:, :257], False, torch.randn(9), DEVICE)


def test_a_sum_over_more_runs_than_are_added_at_once():
    groups = even_groups(1, 65 * 128, torch.device("cpu"))
    x = torch.randint(-4, 5, (groups.rows, 2)).float()
    got = backend.sum_groups(*copy_to((x, groups), DEVICE), None, torch.float32)
    assert got.tolist() == [x.sum(0).tolist()]
