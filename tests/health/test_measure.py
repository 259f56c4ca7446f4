"""The figures of a sample, against numpy and ml_dtypes; and values known by construction."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8train import Fp8Linear, Fp8NormLinear, Fp8SwiGLU, quantize, update_scales
from fp8train.health import measure, monitor
from fp8train.kernels.reference.noise import HADAMARD_SIGNS
from fp8train.recipes import NVFP4, DelayedScaling
from tests.health.helpers import by_key
from tests.support import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore::fp8train.health.HealthWarning")


def sample(layer, inputs, grads=None):
    with monitor(layer, every=1) as watcher:
        for index, x in enumerate(inputs):
            out = layer(x.requires_grad_())
            out.backward(torch.ones_like(out) if grads is None else grads[index])
        watcher.step()
    return by_key(watcher)


def assert_figures(row, exact, rounded):
    exact, rounded = (np.asarray(values, np.float64) for values in (exact, rounded))
    noise = ((exact - rounded) ** 2).sum()
    snr = 10 * np.log10((exact**2).sum() / noise) if noise else math.inf
    assert row["amax"] == pytest.approx(np.abs(exact).max(), rel=1e-5)
    assert min(row["snr_db"], 100) == pytest.approx(min(snr, 100), abs=0.01)
    assert row["flushed"] == pytest.approx(
        ((exact != 0) & (rounded == 0)).sum() / (exact != 0).sum()
    )


def round_with_ml_dtypes(x, gain, dtype=ml_dtypes.float8_e4m3fn):
    largest = float(ml_dtypes.finfo(dtype).max)
    scaled = np.clip(x.detach().numpy() * np.float32(gain), -largest, largest)
    return scaled.astype(dtype).astype(np.float64) / gain


def heavy_tailed(*shape):
    return torch.randn(shape) * torch.randn(shape).mul(4).exp()


@given(st.integers(1, 40), st.integers(2, 40), st.integers(-25, 25))
def test_per_tensor_figures_match_ml_dtypes_at_any_shape_and_magnitude(rows, cols, exponent):
    torch.manual_seed(rows * cols)
    x, grad = heavy_tailed(rows, cols) * 10.0**exponent, heavy_tailed(rows, 8)
    got = sample(Fp8Linear(cols, 8, recipe="current"), [x], [grad])
    for operand, exact, dtype, largest, smallest in (
        ("input", x.detach(), ml_dtypes.float8_e4m3fn, 448, 2.0**-9),
        ("grad", grad, ml_dtypes.float8_e5m2, 57344, 2.0**-16),
    ):
        row, gain = got["", operand, "rowwise"], float(torch.tensor(largest) / exact.abs().max())
        assert_figures(row, exact, round_with_ml_dtypes(exact, gain, dtype))
        assert row["clipped"] == 0
        expected = [1 / gain, largest / gain, smallest / gain]
        assert [row["scale"], row["largest"], row["smallest"]] == pytest.approx(expected, 1e-5, 0)


def test_a_stale_scale_clips_the_values_that_rounding_would_not_have_brought_back():
    layer = Fp8Linear(10, 4, recipe=DelayedScaling(guard=False, margin=0))
    layer(torch.full((1, 10), 448.0))
    update_scales(layer)
    x = torch.tensor([[448, 463, 465, -1000, 1, 2.0**-9, 2.0**-11, -(2.0**-12), 0, 0]])
    row = sample(layer, [x])["", "input", "rowwise"]
    assert (row["amax"], row["scale"], row["largest"]) == (1000, 1, 448)
    assert (row["clipped"], row["flushed"]) == (2 / 10, 2 / 8)


def test_nvfp4_clips_at_the_top_of_its_range_only():
    layer = Fp8Linear(48, 4, recipe=NVFP4(guard=False, margin=0))
    layer(torch.full((1, 48), 448.0 * 6))
    update_scales(layer)
    x = torch.zeros(1, 48)
    # Past 7 under the greatest scale; below it; and past it under a subnormal scale.
    x[0, ::16] = torch.tensor([448 * 7.1, 448 * 6.9, 6 * 1.4 * 2.0**-9])
    assert sample(layer, [x])["", "input", "rowwise"]["clipped"] == 1 / 48


def rotated(transpose):
    """The random Hadamard transform as a matrix product."""
    hadamard = np.array([[(-1) ** bin(i & j).count("1") for j in range(16)] for i in range(16)])
    signs = np.array([-1 if HADAMARD_SIGNS >> i & 1 else 1 for i in range(16)])
    padded = np.pad(transpose.double().numpy(), ((0, 0), (0, -transpose.shape[1] % 16)))
    return ((padded.reshape(-1, 16) * signs) @ hadamard / 4).reshape(padded.shape)


@pytest.mark.parametrize("chunk", [1 << 23, 1], ids=["whole", "in chunks"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_copy_is_set_against_its_own_source(recipe, chunk, monkeypatch):
    monkeypatch.setattr(measure, "_CHUNK", chunk)
    layer = Fp8Linear(141, 135, recipe=recipe)
    exact = {"input": heavy_tailed(133, 141), "grad": heavy_tailed(133, 135)}
    exact["weight"] = layer.weight.detach().copy_(heavy_tailed(135, 141))
    got = sample(layer, [exact["input"].clone()], [exact["grad"]])
    two_copies = {"delayed": 0, "current": 0, "blockwise": 2, "nvfp4": 2}.get(recipe, 3)
    assert len(got) == 3 + two_copies
    for (_, operand, copy), row in got.items():
        source = exact[operand]
        q = quantize(source, recipe, role=operand, columnwise=True)
        if copy == "columnwise":
            q, source = q.columnwise, rotated(source.t()) if recipe == "nvfp4" else source.t()
        assert_figures(row, source, q.dequantize())
        assert row["amax"] <= row["largest"] * 1.07  # NVFP4 rounds its block scales to nearest


def test_the_scale_of_a_block_of_zeros_is_ignored():
    x = torch.zeros(2, 16)
    x[0, 0] = 448 * 2.0**-20
    row = sample(Fp8Linear(16, 4, recipe="rowwise"), [x])["", "input", "rowwise"]
    assert (row["scale"], row["snr_db"]) == (2.0**-20, measure.EXACT_DB)


def test_microbatches_are_pooled():
    inputs = [heavy_tailed(9, 16) * size for size in (1, 100, 0.01)]
    row = sample(Fp8Linear(16, 4, recipe="current"), inputs)["", "input", "rowwise"]
    rounded = [round_with_ml_dtypes(x, float(448 / x.detach().abs().max())) for x in inputs]
    assert_figures(row, torch.cat(inputs).detach(), np.concatenate(rounded))
    assert row["casts"] == 3


def test_a_fused_cast_is_set_against_what_its_producer_made():
    x = torch.randn(30, 16) * 50
    norm, mlp = Fp8NormLinear(16, 8, recipe="current"), Fp8SwiGLU(16, 24, recipe="current")
    with torch.no_grad():
        made = (norm.norm(x), torch.nn.functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
    for module, name, exact in zip((norm, mlp), ("linear", "down_proj"), made, strict=True):
        row = sample(module, [x])[name, "input", "rowwise"]
        assert_figures(row, exact, round_with_ml_dtypes(exact, float(448 / exact.abs().max())))


@pytest.mark.parametrize("recipe", RECIPES)
def test_zeros_empty_batches_and_non_finite_values_give_no_nan(recipe):
    layer = Fp8Linear(32, 4, recipe=recipe)
    row = sample(layer, [torch.zeros(3, 32), torch.zeros(0, 32)])["", "input", "rowwise"]
    assert (row["casts"], row["amax"], row["flushed"], row["snr_db"]) == (1, 0, None, None)
    x = torch.randn(20, 32)
    x[0, 0] = math.inf
    row = sample(layer, [x])["", "input", "rowwise"]
    assert row["nonfinite"] == 1 and 2 < row["amax"] < 5 and 18 < row["snr_db"] < 35
