"""The one-byte codes of AdamW's state. Values are fp32 `[..., GROUP]`, and `noise` is int32.

Each encoder rounds up with the probability that makes it unbiased, and reads other bits of the
noise as its most significant.
"""

import torch
from torch import Tensor

from fp8train.formats.elements import E4M3
from fp8train.kernels.adamw_tensors import GROUP
from fp8train.kernels.reference.noise import mix

LARGEST = 2.0**127  # a second moment above this counts as not finite
E4M3_MAX_BITS, NAN_BITS = 0x43E00000, 0x7FC00000
FIRST_NAN, SECOND_NAN, TOP_CODE = 0x7F, 255, 254
# A span's step is 2**shift. Five bits hold the shift. The longest is an eighth of a binade.
LEAST_SHIFT, MOST_SHIFT = 5, 20


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _power_of_two(exponent: Tensor) -> Tensor:
    return (exponent << 23).view(torch.float32)


def encode_first(values: Tensor, bad: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and each group's scale as the exponent field of an fp32 power of two."""
    size = values.abs().masked_fill_(bad, 0)
    gains = ((E4M3_MAX_BITS - _bits(size.amax(-1, keepdim=True)) >> 23) + 127).clamp_(max=253)
    size *= _power_of_two(gains)
    # The second term lays E4M3's subnormals out as the binade below its normal numbers.
    size = torch.maximum(size, size * 0.5 + 2.0**-7)
    codes = (_bits(size) - (120 << 23) + (noise & 0xFFFFF) >> 20) | (_bits(values) >> 24 & 0x80)
    return codes.masked_fill_(bad, FIRST_NAN).byte(), (254 - gains).byte()


def decode_first(codes: Tensor, exponents: Tensor) -> Tensor:
    return codes.view(E4M3).float() * _power_of_two(exponents.int())


def encode_second(values: Tensor, bad: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Even steps through the fp32 bit patterns of each group, from its least but 0 to its largest.

    A span is the pattern of code 0, with the step's shift in its low five bits.
    """
    bits = _bits(values).masked_fill(bad, 0)
    high, low = bits.amax(-1, keepdim=True), (bits - 1 & 0x7FFFFFFF).amin(-1, keepdim=True)
    least_step = (high - low).clamp_(min=0) // (TOP_CODE - 2)
    shift = ((_bits(least_step.float()) >> 23) - 126).clamp_(LEAST_SHIFT, MOST_SHIFT)
    base = (high + (1 << shift) - 1 >> shift) - TOP_CODE
    dither = (noise >> 12 & 0xFFFFF) >> MOST_SHIFT - shift
    codes = ((bits + dither >> shift) - base).clamp_(min=1).masked_fill_(bits == 0, 0)
    return codes.masked_fill_(bad, SECOND_NAN).byte(), base * (1 << shift) | shift


def decode_second(codes: Tensor, spans: Tensor) -> Tensor:
    bits = (spans & -32) + (codes.int() << (spans & 31))
    bits = bits.masked_fill_(codes == 0, 0).masked_fill_(codes == SECOND_NAN, NAN_BITS)
    return bits.view(torch.float32)


def checksum(weights: Tensor) -> Tensor:
    """Of each group of bf16 weights. The factors are odd, so any one changed weight shows."""
    factors = mix(torch.arange(1, GROUP + 1, dtype=torch.int32, device=weights.device)) | 1
    halves = weights.view(torch.int16).int() & 0xFFFF
    return (halves * factors).sum(-1, keepdim=True, dtype=torch.int32)


def join_weight(weights: Tensor, correction: Tensor) -> Tensor:
    return (_bits(weights.float()) + correction.int() * 256).view(torch.float32)


def split_weight(values: Tensor, coarse: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bf16 to `values` rounded to 24 bits, and the rest. `coarse` groups keep 16."""
    dropped = torch.where(coarse, 0xFFFF, 0xFF).int()
    bits = _bits(values).masked_fill(values.isnan(), NAN_BITS) + (noise & dropped) & ~dropped
    return (bits + 0x8000 >> 16).short().view(torch.bfloat16), (bits >> 8).char()
