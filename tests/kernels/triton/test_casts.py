"""The Triton casts against the reference, beyond the fixed cases of `doctor`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.doctor.cast_checks import compare_cast
from fp8train.formats.elements import FLOAT_DTYPES
from fp8train.kernels.triton import guard, runtime
from fp8train.recipes import NVFP4, BlockScaling, CurrentScaling, DelayedScaling, RowwiseScaling
from tests.support import DEVICE, RECIPES

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

VARIANTS = [
    DelayedScaling(guard=False),
    CurrentScaling(formats="e4m3"),
    RowwiseScaling(power_of_two=False),
    BlockScaling(power_of_two=False),
    NVFP4(guard=False),
    NVFP4(global_scaling="current"),
    NVFP4(hadamard=False, square_weight_blocks=False, stochastic_rounding=False),
]


@pytest.mark.parametrize("recipe", [*RECIPES, *VARIANTS], ids=lambda r: getattr(r, "name", r))
@settings(max_examples=7)
@given(
    shape=st.tuples(st.integers(1, 140), st.integers(1, 128)),
    role=st.sampled_from(["input", "weight", "grad"]),
    dtype=st.sampled_from(FLOAT_DTYPES),
    drift=st.sampled_from([1.0, 0.0, 30.0, 1e-3]),
    directions=st.sampled_from([(True, True), (True, False), (False, True)]),
    special=st.sampled_from([0.0, math.inf, math.nan]),
    transposed=st.booleans(),
)
def test_casts_equal_the_reference(
    recipe, shape, role, dtype, drift, directions, special, transposed
):
    torch.manual_seed(shape[0])
    x = torch.randn(shape).to(DEVICE, dtype)
    x[-1, -1] = special
    compare_cast(x.t() if transposed else x, recipe, role, drift, directions)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("size", [0.0, 1e-43, 1e-36, 1e38, math.nan])
def test_extreme_sizes_equal_the_reference(recipe, size):
    compare_cast(torch.rand(5, 40, device=DEVICE) * size, recipe, "input")


@pytest.mark.skipif(not runtime.INTERPRETED, reason="a GPU runs only its own paths")
@pytest.mark.parametrize("target", ["sm_89", "sm_100"])
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "mxfp8", "nvfp4"])
def test_other_gpus_paths_give_the_same_bytes(target, recipe):
    with runtime.pretend(runtime.TARGETS[target]):
        compare_cast(torch.randn(40, 70), recipe, "input")


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
@pytest.mark.parametrize("drift", [1.0, 30.0])
def test_programs_that_walk_several_tiles(monkeypatch, recipe, drift):
    grids = guard.grids
    monkeypatch.setattr(guard, "grids", lambda *arguments: (grids(*arguments)[0], 2, 3))
    compare_cast(torch.randn(290, 100, device=DEVICE), recipe, "grad", drift)


def test_nvfp4_finds_a_finite_amax_that_shares_its_block_with_inf(monkeypatch):
    grids = guard.grids
    monkeypatch.setattr(guard, "grids", lambda *arguments: (grids(*arguments)[0], 1, 3))
    x = torch.randn(100, 40, device=DEVICE)
    x[70, 3], x[70, 4], x[71, 4] = math.inf, 50.0, math.nan
    for view in (x, x.t()):
        compare_cast(view, "nvfp4", "input")
    compare_cast(x, "nvfp4", "weight", directions=(False, True))


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_block_casts_of_aligned_and_unaligned_rows(recipe, dtype):
    x = torch.randn(48, 96).to(DEVICE, dtype)
    x[40, 78] = math.nan
    compare_cast(x[:, :80], recipe, "grad")
    compare_cast(x[:, :80].t(), recipe, "input")
    compare_cast(x[:45, 1:80], recipe, "weight")


@given(st.integers(1, 10**6), st.integers(1, 10**6))
def test_the_first_pass_has_a_bounded_grid_and_no_idle_program(rows, cols):
    strips, groups, _ = guard.grids(rows, cols, 64, 128, runtime.TARGETS["sm_90"])
    assert (strips - 1) * 128 < cols <= strips * 128
    assert 1 <= groups <= math.ceil(rows / 64) and strips * groups <= max(2048, strips)
