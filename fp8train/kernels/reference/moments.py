"""The one-byte codes of AdamW's state. Values are fp32 `[..., GROUP]`, and `noise` is int32.

Each encoder rounds up with the probability that makes it unbiased, and reads other bits of the
noise as its most significant.
"""

import torch
from torch import Tensor

from fp8train.formats.elements import E4M3
from fp8train.kernels.adamw_tensors import GROUP
from fp8train.kernels.reference.noise import mix

E4M3_MAX_BITS, EXPONENT_BITS, NAN_BITS = 0x43E00000, 0x7F800000, 0x7FC00000
TOP_CODE = 255
# A span's step is 2**shift. Five bits hold the shift. The longest is an eighth of a binade.
LEAST_SHIFT, MOST_SHIFT = 5, 20


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _power_of_two(exponent: Tensor) -> Tensor:
    return (exponent << 23).view(torch.float32)


def spread_nan(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both moments become NaN where one is not finite, or twice the second is not."""
    first = first + second * 2 * 0
    return first, second + first * 0


def encode_first(values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and each group's scale as the exponent field of an fp32 power of two."""
    amax = values.abs().nan_to_num_(0, 0).amax(-1, keepdim=True)
    gains = ((E4M3_MAX_BITS - _bits(amax) >> 23) + 127).clamp_(max=253)
    scaled = values * _power_of_two(gains)
    binade = (_bits(scaled) & EXPONENT_BITS).view(torch.float32).clamp_(min=2.0**-6)
    # Up to half a step of E4M3 either way, from 16 bits that are read as a float in [1/8, 1/4).
    dither = (noise & 0x7FFF80 | 0x3E000040).view(torch.float32) - 0.1875
    # Beside this, fp32's last place is that step.
    rounder = binade * (1.5 * 2**20)
    codes = (scaled + dither * binade + rounder - rounder).to(E4M3).view(torch.uint8)
    return codes.masked_fill_(values.isnan(), 0x7F), (254 - gains).byte()


def decode_first(codes: Tensor, exponents: Tensor) -> Tensor:
    return codes.view(E4M3).float() * _power_of_two(exponents.int())


def encode_second(values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Even steps through the fp32 bit patterns of each group, from its least but 0 to its largest.

    A span is the pattern of code 0, with the step's shift in its low five bits. Code 0 itself
    means 0, and also stands for NaN, which the first moment records.
    """
    bits = _bits(values.nan_to_num(0))
    high, low = bits.amax(-1, keepdim=True), (bits - 1 & 0x7FFFFFFF).amin(-1, keepdim=True)
    least_step = (high - low).clamp_(min=0) // (TOP_CODE - 2)
    shift = ((_bits(least_step.float()) >> 23) - 126).clamp_(LEAST_SHIFT, MOST_SHIFT)
    base = (high + (1 << shift) - 1 >> shift) - TOP_CODE
    dither = (noise >> 12 & 0xFFFFF) >> MOST_SHIFT - shift
    codes = ((bits + dither >> shift) - base).clamp_(min=1).masked_fill_(bits == 0, 0)
    return codes.byte(), base * (1 << shift) | shift


def decode_second(codes: Tensor, spans: Tensor) -> Tensor:
    bits = (spans & -32) + (codes.int() << (spans & 31))
    return bits.masked_fill_(codes == 0, 0).view(torch.float32)


def odd_factors(device: torch.device) -> Tensor:
    """A random odd number for each place in a group."""
    return mix(torch.arange(1, GROUP + 1, dtype=torch.int32, device=device)) | 1


def checksum(weights: Tensor) -> Tensor:
    """Of each group of bf16 weights. The factors are odd, so any one changed weight shows."""
    halves = weights.view(torch.int16).int() & 0xFFFF
    return (halves * odd_factors(weights.device)).sum(-1, keepdim=True, dtype=torch.int32)


def join_weight(weights: Tensor, correction: Tensor) -> Tensor:
    """A stale correction that the checksum missed must not turn a weight of 0 into NaN."""
    joined = (_bits(weights.float()) + correction.int() * 256).view(torch.float32)
    return torch.where(joined.isnan(), weights.float(), joined)


def split_weight(values: Tensor, coarse: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bf16 to `values` rounded to 24 bits, and the rest. `coarse` groups keep 16."""
    dropped = torch.where(coarse, 0xFFFF, 0xFF).int()
    bits = _bits(values).masked_fill(values.isnan(), NAN_BITS) + (noise & dropped) & ~dropped
    return (bits + 0x8000 >> 16).short().view(torch.bfloat16), (bits >> 8).char()
