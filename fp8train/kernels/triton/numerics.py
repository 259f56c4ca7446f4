"""Device functions for rounding and gains. Each matches its twin in `reference` bit for bit."""

import triton
import triton.language as tl

from fp8train.formats import elements

MAX_GAIN = tl.constexpr(elements.MAX_GAIN)
FP32_MAX = tl.constexpr(3.4028234663852886e38)
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def nan_like(x: tl.tensor) -> tl.tensor:
    return tl.full(x.shape, 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def finite_magnitude(x: tl.tensor) -> tl.tensor:
    """inf becomes NaN, which `tl.max` and `tl.maximum` drop."""
    return tl.abs(tl.fma(x, 0.0, x))


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order as the magnitudes do, with inf and NaN on top: `tl.max` drops NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def divide(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not. The numerator may be a constant."""
    return tl.math.div_rn(tl.zeros_like(denominator) + numerator, denominator)


@triton.jit
def gain_for(amax: tl.tensor, target: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    """The gain that maps `amax` to `target`: 1 for an amax of 0, NaN for a non-finite one."""
    if POWER_OF_TWO:
        # The exponent of target / amax, from the difference of their bits: no division.
        bits = tl.cast(target, tl.float32).to(tl.int32, bitcast=True) - magnitude_bits(amax)
        gain = (tl.minimum((bits >> 23) + 127, 253) << 23).to(tl.float32, bitcast=True)
    else:
        gain = tl.minimum(divide(target, amax), MAX_GAIN)
    gain = tl.where(amax == 0.0, 1.0, gain)
    return tl.where(amax <= FP32_MAX, gain, nan_like(gain))


@triton.jit
def scale_for(gain: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    if POWER_OF_TWO:
        scale = (0x7F000000 - gain.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        scale = tl.where(gain > 0.0, scale, gain)
    else:
        scale = divide(1.0, gain)
    return scale


@triton.jit
def round_to_fp8(x: tl.tensor, dtype: tl.constexpr, VIA_FP16: tl.constexpr) -> tl.tensor:
    """Round to nearest even, saturating.

    Where the conversion passes through fp16 (sm_89), it would round twice. Keeping five mantissa
    bits, the last of them sticky, makes that first step exact and changes no final result.
    """
    if VIA_FP16:
        bits = x.to(tl.int32, bitcast=True)
        sticky = (bits & 0x3FFFF) + 0x3FFFF
        x = ((bits | sticky) & -0x40000).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def to_fp8(x: tl.tensor, gain: tl.tensor, dtype: tl.constexpr, VIA_FP16: tl.constexpr) -> tl.tensor:
    """Round `x * gain`. Finite `x` saturates; adding 0 * x turns inf into NaN."""
    return round_to_fp8(tl.fma(x, 0.0, x * gain), dtype, VIA_FP16)


@triton.jit
def e2m1_code(x: tl.tensor, dither: tl.tensor) -> tl.tensor:
    """The code of finite `x`, rounded to nearest even, or by `dither` unless that is None."""
    magnitude = tl.minimum(tl.abs(x), 6.0)
    if dither is None:
        # Adding 2^22 times the binade's start leaves the rounded count of steps in the low bits.
        binade = tl.maximum(magnitude, 1.0).to(tl.int32, bitcast=True) & INFINITY_BITS
        anchor = (binade + (22 << 23)).to(tl.float32, bitcast=True)
        code = ((magnitude + anchor).to(tl.int32, bitcast=True) + (binade >> 22) - 254) & 7
    else:
        bits = tl.maximum(magnitude, tl.fma(magnitude, 0.5, 0.5)).to(tl.int32, bitcast=True)
        code = (bits - 0x3F000000 + dither) >> 22
    return code | ((x.to(tl.int32, bitcast=True) >> 28) & 8)


@triton.jit
def pack_e2m1(even: tl.tensor, odd: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Two values rounded to nearest even in one byte. sm_100 and later have an instruction."""
    if NATIVE:
        packed = tl.inline_asm_elementwise(
            "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $1, $2; cvt.u16.u8 $0, pair; }",
            "=h,f,f",
            [odd, even],
            dtype=tl.uint16,
            is_pure=True,
            pack=1,
        )
    else:
        packed = e2m1_code(even, None) | (e2m1_code(odd, None) << 4)
    return packed.to(tl.uint8)
