"""The reference backend against independent oracles."""

import copy
import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

from fp8train import convert, quantize
from fp8train.formats import Scheme
from fp8train.formats.elements import E4M3, E5M2, decode
from fp8train.kernels import reference
from fp8train.kernels.reference import noise
from fp8train.kernels.reference.rounding import to_e2m1, to_fp8
from fp8train.recipes import BlockScaling
from tests.support import RECIPES, assert_same_bits, raw, relative_error


def probes(grid):
    """Each value of a format, the midpoints, their fp32 neighbours, and random values."""
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    near = [points.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    values = torch.cat([points, *near, torch.randn(999) * torch.logspace(-6, 5, 999)])
    return values[: len(values) // 2 * 2][None]


@pytest.mark.parametrize(
    ("dtype", "oracle"), [(E4M3, ml_dtypes.float8_e4m3fn), (E5M2, ml_dtypes.float8_e5m2)]
)
def test_fp8_rounding_is_ml_dtypes_with_saturation(dtype, oracle):
    grid = torch.arange(256).byte().view(dtype).float().nan_to_num(0, 0, 0).unique()
    x = probes(grid)
    expected = x.clamp(grid[0], grid[-1]).numpy().astype(oracle).view(np.uint8)
    np.testing.assert_array_equal(to_fp8(x, 1.0, dtype).view(torch.uint8).numpy(), expected)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_inf_becomes_nan_but_a_finite_overflow_saturates(dtype):
    x = torch.tensor([math.inf, -math.inf, math.nan, -math.nan, 3e38, -3e38] * 9)
    out = to_fp8(x, 1e10, dtype).view(9, 6)
    assert (out.view(torch.uint8)[:, :4] == 0x7F).all()
    assert out.float()[0, 4:].tolist() == [torch.finfo(dtype).max, -torch.finfo(dtype).max]


def test_fp4_rounding_is_ml_dtypes():
    x = probes(decode(torch.arange(256).byte()[None], "e2m1").unique())
    expected = x.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert_same_bits(decode(to_e2m1(x, None), "e2m1"), torch.from_numpy(expected))


@pytest.mark.parametrize("role", ["input", "weight"])
@pytest.mark.parametrize("power_of_two", [True, False])
def test_blockwise_bytes_match_a_loop_over_blocks(role, power_of_two):
    x = torch.randn(130, 200) * torch.logspace(-3, 3, 200)
    q = quantize(x, BlockScaling(power_of_two=power_of_two), role=role, columnwise=True)
    height = 128 if role == "weight" else 1
    for matrix, got in ((x.numpy(), q), (x.numpy().T, q.columnwise)):
        for (i, j), scale in np.ndenumerate(got.compact_scales().numpy()):
            at = np.s_[i * height : (i + 1) * height, j * 128 : min((j + 1) * 128, len(matrix[0]))]
            gain = np.float32(448) / np.abs(matrix[at]).max()
            gain = np.float32(2.0 ** math.floor(math.log2(gain))) if power_of_two else gain
            assert scale == np.float32(1) / gain
            codes = np.clip(matrix[at] * gain, -448, 448).astype(ml_dtypes.float8_e4m3fn)
            np.testing.assert_array_equal(got.data.view(torch.uint8)[at], codes.view(np.uint8))


@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(1, 5), st.integers(-20, 20))
def test_mxfp8_bytes_match_torchao(seed, down, across, exponent):
    torch.manual_seed(seed)
    x = (torch.randn(32 * down, 32 * across) * 2.0**exponent).bfloat16()
    q = quantize(x, "mxfp8", columnwise=True)
    for matrix, got in ((x, q), (x.t().contiguous(), q.columnwise)):
        scales, data = to_mx(matrix, E4M3, 32, ScaleCalculationMode.RCEIL)
        assert torch.equal(raw(got.compact_scales()), raw(scales))
        assert torch.equal(raw(got.data), raw(data))


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 5), st.integers(-20, 20))
def test_nvfp4_bytes_match_torchao(seed, rows, across, exponent):
    torch.manual_seed(seed)
    x = torch.randn(rows, 32 * across)
    x[0, 0] = 5.25  # makes the global scale a power of two, whose reciprocal is exact
    x = x.clamp(-5.25, 5.25) * 2.0**exponent
    q = quantize(x, "nvfp4", role="input")
    scales, data = nvfp4_quantize(x, 16, (x.abs().max() / (448 * 6)))
    assert q.global_scale.item() == 2.0 ** (exponent - 9)
    assert torch.equal(raw(q.compact_scales()), raw(scales))
    assert torch.equal(raw(q.data), raw(data))


def test_square_nvfp4_blocks_give_both_directions_the_same_values():
    q = quantize(torch.randn(50, 70) * torch.logspace(-1, 1, 70), "nvfp4", columnwise=True)
    assert torch.equal(q.dequantize(), q.columnwise.dequantize().t())
    scales = q.compact_scales().float()
    assert (scales[:16] == scales[0]).all() and (scales[48:] == scales[48]).all()


@pytest.mark.parametrize(("ours", "theirs"), [("current", "tensorwise"), ("rowwise", "rowwise")])
def test_training_matches_torchao(ours, theirs):
    model = torch.nn.Sequential(torch.nn.Linear(96, 64, bias=False))
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(theirs), emulate=True)
    peer = convert_to_float8_training(copy.deepcopy(model), config=config)
    convert(model, ours)
    x, grad = torch.randn(48, 96, requires_grad=True), torch.randn(48, 64)
    results = []
    for net in (model, peer):
        out = net(x)
        results.append([out, *torch.autograd.grad(out, [x, net[0].weight], grad)])
    for got, expected in zip(*results, strict=True):
        assert relative_error(got, expected) < 1e-6


@pytest.mark.parametrize(
    ("recipe", "marker"), [("rowwise", None), ("blockwise", None), ("mxfp8", 255), ("nvfp4", 0x7F)]
)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_non_finite_element_marks_its_own_block_only(recipe, marker, value):
    x = torch.randn(3, 256)
    x[1, 0] = value
    q = quantize(x, recipe, role="input")
    scales = q.compact_scales()
    marked = scales.isnan() if marker is None else scales.view(torch.uint8) == marker
    assert marked.nonzero().tolist() == [[1, 0]]
    assert q.dequantize()[1, 0].isnan() and q.dequantize()[[0, 2]].isfinite().all()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-37, 1e-30, 1e30, 1e38])
def test_extreme_sizes_give_finite_scales(recipe, size):
    x = torch.randn(16, 64).clamp(-2, 2) * size
    got = quantize(x, recipe, role="input").dequantize()
    assert got.isfinite().all()
    assert relative_error(got, x) < 0.12 if size >= 1e-30 else got.abs().max() <= 4 * size


def test_the_rotation_is_a_signed_orthonormal_hadamard_matrix():
    sylvester = np.ones((1, 1))
    for _ in range(4):
        sylvester = np.block([[sylvester, sylvester], [sylvester, -sylvester]])
    signs = [-1 if noise.HADAMARD_SIGNS >> i & 1 else 1 for i in range(16)]
    np.testing.assert_array_equal(noise.rotate_columns(torch.eye(16)), sylvester * signs / 4)
    a, b = torch.randn(2, 37, 5)
    torch.testing.assert_close(noise.rotate_columns(a).t() @ noise.rotate_columns(b), a.t() @ b)


def stochastic(x, count):
    scheme = Scheme("nvfp4", "e2m1", stochastic=True)
    return reference.cast(x, scheme, None, None, torch.tensor([count]), None, None).rowwise


def test_stochastic_rounding_has_no_bias_where_nearest_has():
    row = torch.tensor(
        [6, 0.1, 0.24, -0.3, 0.7, 1.1, -1.4, 1.9, 2.2, -2.9, 3.3, 4.1, -4.9, 5.8, 3, 0]
    )
    x, draws = row.repeat(500, 2), 40
    mean = torch.stack([stochastic(x, count).dequantize() for count in range(draws)]).mean((0, 1))
    # A draw's deviation is at most half of the widest step, which is 2.
    assert (mean - x[0]).abs().max() < 4 / math.sqrt(500 * draws)
    assert (quantize(x, "nvfp4", role="input").dequantize() - x).abs().max() > 0.8


def test_the_dither_is_uniform_and_uncorrelated():
    keys = [(0, 0), (1, 0), (0, 1), (1 << 32, 0)]
    fields = [noise.dither(torch.tensor([c]), d, 256, 256).double() / 2**22 for c, d in keys]
    first = fields[0]
    samples = torch.stack(
        [*fields, first.roll(1, 0), first.roll(1, 1), first.roll(2, 1), first.t()]
    )
    correlation = samples.flatten(1).corrcoef() - torch.eye(8)
    assert correlation.abs().max() < 5 / 256
    assert (first.histc(16, 0, 1) / 4096 - 1).abs().max() < 5 / 64
