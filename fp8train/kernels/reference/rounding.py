"""Rounding fp32 to the narrow types, and the gains that bring values into their range."""

import math

import torch
from torch import Tensor

from fp8train.formats.elements import MAX_GAIN


def finite_amax(x: Tensor) -> Tensor:
    """The largest finite magnitude, with shape `[1]`; 0 if there is none."""
    if x.numel() == 0:
        return x.new_zeros(1)
    if x.is_cpu:
        # Looking at the result is free here, and the usual case then needs no temporary.
        amax = torch.stack(x.aminmax()).abs_().amax().view(1)
        if amax.isfinite():
            return amax
    return x.abs().nan_to_num_(0.0, 0.0).amax().view(1)


def divide(numerator: float | Tensor, denominator: float | Tensor, like: Tensor) -> Tensor:
    """One correctly rounded division. With a Python number, torch multiplies by a reciprocal."""
    top, bottom = (
        value if isinstance(value, Tensor) else torch.full_like(like, value)
        for value in (numerator, denominator)
    )
    return top / bottom


def gain_for(amax: Tensor, target: float | Tensor, power_of_two: bool = False) -> Tensor:
    """The gain that maps `amax` to `target`: 1 for an amax of 0, NaN for a non-finite one."""
    gain = divide(target, amax, amax).clamp_(max=MAX_GAIN)
    if power_of_two:
        gain = (gain.view(torch.int32) & 0x7F800000).view(torch.float32)
    return gain.masked_fill_(amax == 0, 1.0).masked_fill_(~amax.isfinite(), math.nan)


def to_fp8(x: Tensor, gain: Tensor | float, dtype: torch.dtype) -> Tensor:
    """Round `x * gain` to nearest even. Finite `x` saturates; inf and NaN become the byte 0x7F."""
    largest = torch.finfo(dtype).max
    scaled = x * gain
    if x.is_cpu and x.numel() and all(abs(float(end)) <= largest for end in scaled.aminmax()):
        return scaled.to(dtype)
    scaled.clamp_(-largest, largest)
    # Adding 0 * x turns inf into NaN and nothing else; the second step clears NaN's sign.
    return scaled.addcmul_(x, x.new_zeros(())).nan_to_num_(math.nan).to(dtype)


def to_e2m1(x: Tensor, dither: Tensor | None) -> Tensor:
    """Pack finite `x` two codes to a byte, rounding to nearest even or by a 22-bit `dither`."""
    magnitude = x.abs().clamp_(max=6.0)
    if dither is None:
        # The codes 0 to 7 step by 0.5 below 2, by 1 below 4 and by 2 from there.
        binade = (magnitude.view(torch.int32) >> 23).sub_(127).clamp_(min=0)
        steps = magnitude.mul_((128 - binade).bitwise_left_shift_(23).view(torch.float32))
        wide = steps.round_().to(torch.int32).add_(binade, alpha=2)
    else:
        # With [0, 1) moved to [0.5, 1), the bits count codes from 0.5, with 22 bits of fraction.
        bits = torch.maximum(magnitude, (magnitude * 0.5).add_(0.5)).view(torch.int32)
        wide = bits.sub_(0x3F000000).add_(dither).bitwise_right_shift_(22)
    codes = wide.to(torch.uint8).add_(x.signbit(), alpha=8)
    return codes[:, 0::2] | codes[:, 1::2] << 4
