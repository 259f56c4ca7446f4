"""The corrections to Triton's interpreter, each against values worked out independently."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from fp8train.formats.elements import E4M3, E5M2
from fp8train.kernels.reference.rounding import to_e2m1
from fp8train.kernels.triton import runtime
from fp8train.kernels.triton.numerics import max_or_nan, round_to_fp8, widen
from fp8train.kernels.triton.packing import pack_bytes, pack_e2m1, pack_e2m1_stochastic, pack_e4m3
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
def pack(x, noise, out, SIZE: tl.constexpr, HOW: tl.constexpr, OPTION: tl.constexpr):
    values = tl.load(x + tl.arange(0, SIZE))[None, :]
    if HOW == "bytes":
        words = pack_bytes(values, OPTION)
    elif HOW == "e4m3":
        words = pack_e4m3(values)
    elif HOW == "e2m1":
        words = pack_e2m1(values, OPTION)
    else:
        bits = tl.load(noise + tl.arange(0, SIZE // 2))[None, :]
        words = pack_e2m1_stochastic(values, bits.to(tl.uint32, bitcast=True))
    tl.store(out + tl.arange(0, words.shape[1])[None, :], words)


def packed(x, how, option=None, noise=None):
    """The codes, one to a byte."""
    per_word = 4 if how in ("bytes", "e4m3") else 8
    out = torch.empty(len(x) // per_word, dtype=torch.int32)
    pack[(1,)](x, noise, out, len(x), how, option)
    data = out.numpy().view(np.uint8)
    return data if per_word == 4 else np.stack([data & 15, data >> 4], 1).reshape(-1)


@pytest.mark.parametrize("byte", range(4))
def test_permutations_pick_their_bytes(byte):
    x = torch.randint(-(2**31), 2**31, (64,), dtype=torch.int32)
    np.testing.assert_array_equal(packed(x, "bytes", byte), (x >> 8 * byte) & 255)


def test_the_fp8_instruction_rounds_saturates_and_keeps_order():
    x = near_ties(E4M3)[torch.randperm(1024)]
    x[:5] = torch.tensor([1e9, -math.inf, math.nan, -math.nan, -1e-40])
    expected = x.clamp(-448, 448).numpy().astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    expected[2:4] = 0x7F
    np.testing.assert_array_equal(packed(x, "e4m3"), expected)


def fp4_edges():
    """256 values: every code and midpoint, their fp32 neighbours, and some far out of range."""
    points = torch.arange(-32, 32) / 4
    near = [points.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    far = torch.tensor([-0.0, 1e-30, 1e30, -math.inf])
    return torch.cat([points, *near, far, torch.randn(60) * 3])


@pytest.mark.parametrize("native", [True, False])
def test_the_fp4_instruction_and_its_software_twin(native):
    x = torch.cartesian_prod(fp4_edges(), fp4_edges()).flatten()
    expected = x.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    np.testing.assert_array_equal(packed(x, "e2m1", native), expected)


def test_stochastic_fp4_rounds_up_exactly_where_the_reference_does():
    ulps = torch.arange(-128, 128, dtype=torch.int32)[:, None]
    x = (fp4_edges().view(torch.int32) + ulps).view(torch.float32).nan_to_num().flatten()
    noise = torch.tensor([0, 1, 0x7FFF, 0x8000, 0xFFFE, 0xFFFF])[torch.randint(6, x.shape)]
    expected = to_e2m1(x[None], (noise * 64 + 32).int()[None])[0]
    got = packed(x, "stochastic", noise=(noise[0::2] | noise[1::2] << 16).int())
    np.testing.assert_array_equal(got[0::2] | got[1::2] << 4, expected)


@triton.jit
def widen_all(x, out):
    index = tl.arange(0, 2**16)
    tl.store(out + index, widen(tl.load(x + index)))


@pytest.mark.parametrize(
    ("dtype", "oracle"), [(torch.bfloat16, ml_dtypes.bfloat16), (torch.float16, np.float16)]
)
def test_widening_keeps_every_value(dtype, oracle):
    bits, out = torch.arange(2**16).short(), torch.empty(2**16)
    widen_all[(1,)](bits.view(dtype), out)
    expected = bits.numpy().view(oracle).astype(np.float32)
    np.testing.assert_array_equal(out, expected)
    assert out[2**15].signbit()


@triton.jit
def row_maxima(x, out):
    r = tl.arange(0, 4)
    tl.store(out + r, max_or_nan(tl.load(x + r[:, None] * 2 + tl.arange(0, 2)[None, :]), 1))


def test_nan_wins_our_maximum():
    x = torch.tensor([[1.0, 2.0], [math.nan, 3.0], [math.inf, math.nan], [math.inf, 0.0]])
    out = torch.empty(4)
    row_maxima[(1,)](x, out)
    np.testing.assert_array_equal(out, [2.0, math.nan, math.nan, math.inf])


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
