"""The one-byte codes of AdamW's state, against their definitions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8train.kernels.reference import moments

DRAWS = 4096
E4M3_GRID = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
groups = given(st.integers(0, 2**31), st.integers(-80, 60), st.integers(0, 30))


def group(seed, top, binades):
    """128 magnitudes up to about `2 ** top`, with one 0, each repeated with its own noise."""
    torch.manual_seed(seed)
    values = (2 ** (top - binades * torch.rand(128).double())).float()
    values[5] = 0
    return values.expand(DRAWS, 128), torch.randint(-(2**31), 2**31, (DRAWS, 128)).int()


def assert_unbiased(got, exact, gap):
    """Within five standard errors of a choice between two values that are `gap` apart."""
    assert ((got.double().mean(0) - exact).abs() <= 2.5 * gap / DRAWS**0.5).all()


@groups
def test_a_first_moment_becomes_one_of_its_e4m3_neighbours_without_bias(seed, top, binades):
    values, noise = group(seed, top, binades)
    values = values * (1 - 2 * (torch.arange(128) % 2))
    codes, exponents = moments.encode_first(values, noise)
    scale = 2.0 ** (exponents[0].item() - 127)
    size = values[0].abs().double() / scale
    assert 224 < size.max() <= 448
    above = E4M3_GRID[torch.searchsorted(E4M3_GRID, size)]
    below = E4M3_GRID[torch.searchsorted(E4M3_GRID, size, right=True) - 1]
    got = moments.decode_first(codes, exponents).double() / scale * values.sign()
    assert ((got == above) | (got == below)).all()
    assert_unbiased(got, size, above - below)


@groups
def test_a_second_moment_is_unbiased_and_as_fine_as_its_group_allows(seed, top, binades):
    values, noise = group(seed, top, binades)
    got, exact = moments.decode_second(*moments.encode_second(values, noise)), values[0].double()
    # The step is a power of two, so at most twice the finest that would span the group.
    gap = exact * max(2 * (binades + 0.2) / 253, 2**-18)
    assert ((got - exact).abs() <= gap).all() and (got[:, 5] == 0).all()
    assert_unbiased(got, exact, gap)


def test_a_second_moment_beyond_the_span_errs_towards_a_smaller_step():
    values = torch.tensor([[1.0, 2.0**-50, 2.0**-149, 0.0]])
    got = moments.decode_second(*moments.encode_second(values, torch.zeros(1, 4).int()))[0]
    assert got.tolist() == [1.0, 1.25 * 2.0**-32, 1.25 * 2.0**-32, 0.0]


@pytest.mark.parametrize(("coarse", "bits"), [(False, 15), (True, 7)])
def test_a_weight_keeps_its_bits_without_bias(coarse, bits):
    values, noise = group(0, 3, 20)
    values = values * (1 - 2 * (torch.arange(128) % 2))
    weights, correction = moments.split_weight(values, torch.tensor(coarse), noise)
    got, exact = moments.join_weight(weights, correction), values[0].double()
    gap = 2 ** (exact.abs().log2().floor() - bits)
    assert ((got - exact).abs() <= gap).all() and correction.any() != coarse
    assert_unbiased(got, exact, gap)
    # No other bf16 is nearer.
    assert torch.equal((weights.float() - got).abs(), (got.bfloat16().float() - got).abs())


def test_weights_that_are_not_finite_stay_so():
    values = torch.tensor([0x7F800000, -0x800000, 0x7FFFFFFF, -1]).int().view(torch.float32)
    weights, _ = moments.split_weight(values, torch.tensor(False), torch.full((4,), -1).int())
    assert weights[:2].tolist() == [math.inf, -math.inf] and weights[2:].isnan().all()


def test_a_checksum_shows_any_changed_bit_and_swapped_weights():
    weights = torch.randn(128).bfloat16()
    flips = (torch.eye(128)[:, None] * 2 ** torch.arange(16)[:, None]).int().short()
    changed = (weights.view(torch.int16) ^ flips.flatten(0, 1)).view(torch.bfloat16)
    others = torch.cat([changed, torch.stack([weights.flip(0), weights.roll(1), -weights])])
    assert (moments.checksum(others) != moments.checksum(weights)).all()
