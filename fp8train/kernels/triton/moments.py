"""Device twins of `reference.moments`. A row of a tile is a group, and `noise` is uint32."""

import triton
import triton.language as tl

from fp8train.kernels.reference import moments
from fp8train.kernels.triton.noise import mix

E4M3_MAX_BITS = tl.constexpr(moments.E4M3_MAX_BITS)
EXPONENT_BITS, NAN_BITS = tl.constexpr(moments.EXPONENT_BITS), tl.constexpr(moments.NAN_BITS)
TOP_CODE = tl.constexpr(moments.TOP_CODE)
LEAST_SHIFT, MOST_SHIFT = tl.constexpr(moments.LEAST_SHIFT), tl.constexpr(moments.MOST_SHIFT)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def spread_nan(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, ...]:
    first = tl.fma(second * 2.0, 0.0, first)
    return first, tl.fma(first, 0.0, second)


@triton.jit
def encode_first(values: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, ...]:
    amax = tl.maximum(tl.max(tl.abs(values), 1), 0.0)  # both drop NaN
    gains = tl.minimum(((E4M3_MAX_BITS - _bits(amax)) >> 23) + 127, 253)
    scaled = values * _float(gains << 23)[:, None]
    binade = tl.maximum(_float(_bits(scaled) & EXPONENT_BITS), 2.0**-6)
    dither = _float(noise & 0x7FFF80 | 0x3E000040) - 0.1875
    # The products are exact, so fusing them changes nothing.
    rounded = tl.fma(binade, 1.5 * 2**20, tl.fma(dither, binade, scaled))
    codes = tl.fma(binade, -1.5 * 2**20, rounded).to(tl.float8e4nv)
    return codes.to(tl.uint8, bitcast=True), (254 - gains).to(tl.uint8)


@triton.jit
def decode_first(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    return values * _float(exponents.to(tl.int32) << 23)[:, None]


@triton.jit
def encode_second(values: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, ...]:
    bits = _bits(tl.maximum(values, 0.0))
    high, low = tl.max(bits, 1), tl.min((bits - 1).to(tl.uint32, bitcast=True), 1)
    least_step = (high.to(tl.uint32, bitcast=True) - low) // (TOP_CODE - 2)
    shift = (_bits(least_step.to(tl.float32)) >> 23) - 126
    shift = tl.minimum(tl.maximum(shift, LEAST_SHIFT), MOST_SHIFT)
    base = ((high + (1 << shift) - 1) >> shift) - TOP_CODE
    dither = _bits(noise >> (32 - shift).to(tl.uint32)[:, None])
    codes = tl.maximum(((bits + dither) >> shift[:, None]) - base[:, None], 1)
    return tl.where(bits == 0, 0, codes).to(tl.uint8), (base << shift) | shift


@triton.jit
def decode_second(codes: tl.tensor, spans: tl.tensor) -> tl.tensor:
    codes = codes.to(tl.int32)
    bits = (spans & -32)[:, None] + (codes << (spans & 31)[:, None])
    return _float(tl.where(codes == 0, 0, bits))


@triton.jit
def odd_factors(places: tl.tensor) -> tl.tensor:
    return mix(places + 1) | 1


@triton.jit
def _pattern(weights: tl.tensor) -> tl.tensor:
    return weights.to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def checksum(weights: tl.tensor, factors: tl.tensor) -> tl.tensor:
    return tl.sum(_pattern(weights) * _bits(factors), 1)


@triton.jit
def join_weight(weights: tl.tensor, correction: tl.tensor, stale: tl.tensor) -> tl.tensor:
    rest = correction.to(tl.int32) * tl.where(stale, 0, 256)[:, None]
    bits = _pattern(weights) << 16
    joined = _float(bits + rest)
    return tl.where(joined == joined, joined, _float(bits))


@triton.jit
def split_weight(values: tl.tensor, coarse: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, ...]:
    dropped = tl.where(coarse, 0xFFFF, 0xFF)[:, None]
    bits = (
        tl.where(values == values, _bits(values), NAN_BITS) + (_bits(noise) & dropped)
    ) & ~dropped
    weights = ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return weights, (bits >> 8).to(tl.int8)
