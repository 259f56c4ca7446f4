"""A hash, and NVFP4's two sources of randomness. None touches torch's random streams."""

import torch
from torch import Tensor

from fp8train.formats.scheme import HADAMARD_SIZE

# Bit i set: element i of each run changes sign before the Hadamard transform.
HADAMARD_SIGNS = 0x6B1D
# Odd 32-bit multipliers: those of the "lowbias32" integer hash, and the golden ratio.
MIX_FIRST, MIX_SECOND, GOLDEN = 0x7FEB352D, 0x846CA68B, 0x9E3779B9


def _signed(value: int) -> int:
    return value - (1 << 32) if value >= 1 << 31 else value


def mix(x: Tensor) -> Tensor:
    """Hash int32 as if it were unsigned: products wrap, and masks make the shifts logical."""
    x = (x ^ (x >> 16) & 0xFFFF).mul_(_signed(MIX_FIRST))
    x = x.bitwise_xor_((x >> 15) & 0x1FFFF).mul_(_signed(MIX_SECOND))
    return x.bitwise_xor_((x >> 16) & 0xFFFF)


def dither(counter: Tensor, direction: int, rows: int, cols: int) -> Tensor:
    """Uniform 22-bit integers that depend on the counter, the direction and the position alone.

    One hash gives 16 bits to each of two adjacent columns, so `cols` is even.
    """
    key = mix(mix((counter >> 32).int() * 2 + direction) + counter.int())
    row, pair = (torch.arange(n, dtype=torch.int32, device=key.device) for n in (rows, cols // 2))
    bits = mix(mix(row + key)[:, None] + pair * _signed(GOLDEN))
    halves = torch.stack([bits, bits >> 16], dim=2).bitwise_and_(0xFFFF)
    return halves.view(rows, cols).bitwise_left_shift_(6).add_(32)


def rotate_columns(x: Tensor) -> Tensor:
    """The orthonormal random Hadamard transform of each run of 16 rows, padding with zeros.

    Scaling comes first so that no finite result overflows on the way. The butterflies have a
    fixed order, which makes the fp32 result the same on every backend.
    """
    x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[0] % HADAMARD_SIZE))
    rows, cols = x.shape
    flips = (HADAMARD_SIGNS >> torch.arange(HADAMARD_SIZE, device=x.device)) & 1
    x = (
        x.reshape(rows // HADAMARD_SIZE, HADAMARD_SIZE, cols)
        * (0.25 - 0.5 * flips.float())[:, None]
    )
    for distance in (1, 2, 4, 8):
        low, high = x.reshape(rows // (2 * distance), 2, distance, cols).unbind(1)
        x = torch.stack([low + high, low - high], dim=1)
    return x.reshape(rows, cols)
