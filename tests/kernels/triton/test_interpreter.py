"""The corrections to Triton's interpreter, each against values worked out independently."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from fp8train.formats.elements import E4M3, E5M2
from fp8train.kernels.triton import runtime
from fp8train.kernels.triton.numerics import e2m1_code, pack_e2m1, round_to_fp8
from fp8train.kernels.triton.swiglu import swiglu_gradients

pytestmark = pytest.mark.skipif(not runtime.INTERPRETED, reason="the kernels run on a GPU")

FORMATS = [(E4M3, ml_dtypes.float8_e4m3fn), (E5M2, ml_dtypes.float8_e5m2)]


@triton.jit
def convert(x, out, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out + index, tl.load(x + index).to(out.dtype.element_ty))


def converted(x, dtype):
    out = torch.empty(len(x), dtype=dtype)
    convert[(1,)](x, out, len(x))
    return out


def near_ties(dtype):
    """1024 values: the format's midpoints, and just beside them."""
    grid = torch.arange(256).byte().view(dtype).float().nan_to_num(0, 0, 0).sort().values
    middle = (grid + grid.roll(1)) / 2
    return torch.cat([grid, middle, middle * (1 + 2**-20), middle * (1 - 2**-20)])


@pytest.mark.parametrize(("dtype", "oracle"), [*FORMATS, (torch.bfloat16, ml_dtypes.bfloat16)])
def test_conversions_round_to_nearest_even(dtype, oracle):
    x = near_ties(dtype) if dtype.itemsize == 1 else torch.randn(1024)
    x[0] = 31.0
    expected = x.numpy().astype(oracle).astype(np.float32)
    np.testing.assert_array_equal(converted(converted(x, dtype), torch.float32), expected)


def test_fp8_saturates_and_has_one_nan():
    got = converted(torch.tensor([1e9, -math.inf, math.nan, -math.nan]), E4M3)
    assert got.view(torch.uint8).tolist() == [0x7E, 0xFE, 0x7F, 0x7F]


@triton.jit
def convert_safely(x, out, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out + index, round_to_fp8(tl.load(x + index), tl.float32, True))


@pytest.mark.parametrize(("dtype", "oracle"), FORMATS)
def test_the_sticky_bit_mends_a_conversion_through_fp16(dtype, oracle):
    x, prepared = near_ties(dtype), torch.empty(1024)
    convert_safely[(1,)](x, prepared, 1024)
    expected = x.numpy().astype(oracle).view(np.uint8)
    twice, mended = (v.half().numpy().astype(oracle).view(np.uint8) for v in (x, prepared))
    assert (twice != expected).any()
    np.testing.assert_array_equal(mended, expected)
    assert torch.equal(prepared.half().float()[x.abs() > 2**-18], prepared[x.abs() > 2**-18])


@triton.jit
def fp4(x, native, software):
    index = tl.arange(0, 128)
    values = tl.load(x + index)
    tl.store(native + index, pack_e2m1(values, tl.zeros_like(values), True))
    tl.store(software + index, e2m1_code(values, None))


def test_the_fp4_instruction_and_its_software_twin():
    x = torch.arange(-64, 64) / 8
    x[::7] *= 1 + 2**-22
    native, software = torch.empty(2, 128, dtype=torch.uint8)
    fp4[(1,)](x, native, software)
    expected = x.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    np.testing.assert_array_equal(native, expected)
    np.testing.assert_array_equal(software, expected)


@triton.jit
def products(a, scales, plain, scaled, loops):
    square = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x, total = tl.load(a + square), tl.zeros([32, 32], tl.float32)
    for _ in range(loops):
        total = tl.dot(x.to(tl.bfloat16), x.to(tl.bfloat16).T, total)
    tl.store(plain + square, tl.maximum(total, float("nan")))
    s = tl.load(scales + tl.arange(0, 32)[:, None])
    tl.store(scaled + square, tl.dot_scaled(x, s, "e4m3", x.T, s, "e4m3"))


def test_bf16_dot_loop_bounds_maximum_and_dot_scaled():
    a, exponents = torch.randint(-4, 5, (32, 32)).float(), torch.randint(-2, 3, (32, 1))
    plain, scaled = torch.empty(2, 32, 32)
    products[(1,)](a.to(E4M3), (exponents + 127).byte(), plain, scaled, 3)
    assert torch.equal(plain, 3 * a @ a.t())
    assert torch.equal(scaled, (a * 2.0**exponents) @ (a * 2.0**exponents).t())


@pytest.mark.parametrize("access", ["load", "store"])
def test_an_access_past_a_view_is_refused(access):
    whole, short = torch.zeros(4, 8), torch.zeros(5, 8)[:3]
    read, written = (short, whole) if access == "load" else (whole, short)
    with pytest.raises(Exception, match=f"out-of-bounds {access}"):
        swiglu_gradients[(1,)](*[(read, 8, 1)] * 3, written, written, 4, 8)
