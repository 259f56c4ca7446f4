"""Device twins of `reference.moments`. A row of a tile is a group, and `noise` is uint32."""

import triton
import triton.language as tl

from fp8train.kernels.reference import moments
from fp8train.kernels.triton.noise import mix

LARGEST = tl.constexpr(moments.LARGEST)
E4M3_MAX_BITS, NAN_BITS = tl.constexpr(moments.E4M3_MAX_BITS), tl.constexpr(moments.NAN_BITS)
FIRST_NAN, SECOND_NAN = tl.constexpr(moments.FIRST_NAN), tl.constexpr(moments.SECOND_NAN)
TOP_CODE = tl.constexpr(moments.TOP_CODE)
LEAST_SHIFT, MOST_SHIFT = tl.constexpr(moments.LEAST_SHIFT), tl.constexpr(moments.MOST_SHIFT)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def encode_first(values: tl.tensor, bad: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, ...]:
    size = tl.where(bad, 0.0, tl.abs(values))
    gains = tl.minimum(((E4M3_MAX_BITS - _bits(tl.max(size, 1))) >> 23) + 127, 253)
    size *= _float(gains << 23)[:, None]
    size = tl.maximum(size, tl.fma(size, 0.5, 0.0078125))
    codes = (_bits(size) - (120 << 23) + _bits(noise & 0xFFFFF)) >> 20
    codes |= (_bits(values) >> 24) & 0x80
    return tl.where(bad, FIRST_NAN, codes).to(tl.uint8), (254 - gains).to(tl.uint8)


@triton.jit
def decode_first(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    return values * _float(exponents.to(tl.int32) << 23)[:, None]


@triton.jit
def encode_second(values: tl.tensor, bad: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, ...]:
    bits = tl.where(bad, 0, _bits(values))
    high, low = tl.max(bits, 1), tl.min((bits - 1).to(tl.uint32, bitcast=True), 1)
    least_step = (high.to(tl.uint32, bitcast=True) - low) // (TOP_CODE - 2)
    shift = (_bits(least_step.to(tl.float32)) >> 23) - 126
    shift = tl.minimum(tl.maximum(shift, LEAST_SHIFT), MOST_SHIFT)
    base = ((high + (1 << shift) - 1) >> shift) - TOP_CODE
    dither = _bits(noise >> (32 - shift).to(tl.uint32)[:, None])
    codes = tl.maximum(((bits + dither) >> shift[:, None]) - base[:, None], 1)
    codes = tl.where(bad, SECOND_NAN, tl.where(bits == 0, 0, codes))
    return codes.to(tl.uint8), (base << shift) | shift


@triton.jit
def decode_second(codes: tl.tensor, spans: tl.tensor) -> tl.tensor:
    codes = codes.to(tl.int32)
    bits = (spans & -32)[:, None] + codes * (1 << (spans & 31))[:, None]
    return _float(tl.where(codes == SECOND_NAN, NAN_BITS, tl.where(codes == 0, 0, bits)))


@triton.jit
def checksum(weights: tl.tensor) -> tl.tensor:
    factors = _bits(mix(tl.arange(0, weights.shape[1]).to(tl.uint32) + 1) | 1)
    return tl.sum(weights.to(tl.uint16, bitcast=True).to(tl.int32) * factors[None, :], 1)


@triton.jit
def join_weight(widened: tl.tensor, correction: tl.tensor) -> tl.tensor:
    return _float(_bits(widened) + correction * 256)


@triton.jit
def split_weight(values: tl.tensor, coarse: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, ...]:
    """`values` has no NaN but the canonical one."""
    dropped = tl.where(coarse, 0xFFFF, 0xFF)[:, None]
    bits = (_bits(values) + (_bits(noise) & dropped)) & ~dropped
    weights = ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return weights, (bits >> 8).to(tl.int8)
