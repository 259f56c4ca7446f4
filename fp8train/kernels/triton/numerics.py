"""Device functions for rounding and gains. All but `sigmoid` match `reference` bit for bit."""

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
def widen(x: tl.tensor) -> tl.tensor:
    """To fp32, in assembly. Triton moves a later change of layout ahead of its own widening, even
    where that sends a whole tile through shared memory in place of its codes.
    """
    if x.dtype == tl.bfloat16:
        both_halves: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        x = tl.inline_asm_elementwise(both_halves, "=r,=r,r", [x], tl.float32, True, 2)
    elif x.dtype == tl.float16:
        x = tl.inline_asm_elementwise("cvt.f32.f16 $0, $1;", "=f,h", [x], tl.float32, True, 1)
    return x


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Approximate, as `tl.sigmoid` is. That takes thrice the instructions, to keep subnormals."""
    return tl.inline_asm_elementwise(
        "{ .reg .f32 t; mul.rn.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t; "
        "add.rn.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 $0, t; }",
        "=f,f",
        [x],
        dtype=tl.float32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * sigmoid(gate) * up


@triton.jit
def finite_magnitude(x: tl.tensor) -> tl.tensor:
    """inf becomes NaN, which `tl.max` and `tl.maximum` drop."""
    return tl.abs(tl.fma(x, 0.0, x))


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order as the magnitudes do, with inf and NaN on top: `tl.max` drops NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max_or_nan(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """As `tl.max`, but NaN wins."""
    return tl.reduce(x, axis, larger_or_nan)


@triton.jit
def divide(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not. The numerator may be a constant."""
    return tl.math.div_rn(tl.zeros_like(denominator) + numerator, denominator)


@triton.jit
def short_root(x: tl.tensor) -> tl.tensor:
    """Correctly rounded from 2⁻¹⁰¹ up: `sqrt.rn` without its branch for the rest."""
    return tl.inline_asm_elementwise(
        "{ .reg .f32 r, s, e; rsqrt.approx.ftz.f32 r, $1; mul.rn.f32 s, $1, r; "
        "mul.rn.f32 r, r, 0f3F000000; neg.f32 e, s; fma.rn.f32 e, e, s, $1; "
        "fma.rn.f32 $0, e, r, s; }",
        "=f,f",
        [x],
        dtype=tl.float32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def short_reciprocal(x: tl.tensor) -> tl.tensor:
    """Correctly rounded from 2⁻¹²⁵ to 2¹²⁵: `rcp.rn` without its branch for the rest."""
    return tl.inline_asm_elementwise(
        "{ .reg .f32 r, e; rcp.approx.ftz.f32 r, $1; fma.rn.f32 e, $1, r, 0fBF800000; "
        "neg.f32 e, e; fma.rn.f32 $0, r, e, r; }",
        "=f,f",
        [x],
        dtype=tl.float32,
        is_pure=True,
        pack=1,
    )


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
