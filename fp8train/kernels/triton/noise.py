"""Device twins of `reference.noise`: counter-keyed random numbers and the Hadamard transform."""

import triton
import triton.language as tl

from fp8train.kernels.reference import noise

SIGNS = tl.constexpr(noise.HADAMARD_SIGNS)
MIX_FIRST, MIX_SECOND = tl.constexpr(noise.MIX_FIRST), tl.constexpr(noise.MIX_SECOND)
GOLDEN = tl.constexpr(noise.GOLDEN)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 15)) * MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def uniform_pairs(
    counter: tl.tensor, direction: tl.constexpr, r: tl.tensor, pairs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Uniform numbers for the even and the odd column of each pair, in rows `r`."""
    count = tl.load(counter)
    key = _mix(_mix((count >> 32).to(tl.uint32) * 2 + direction) + count.to(tl.uint32))
    bits = _mix(_mix(r.to(tl.uint32) + key)[:, None] + (pairs.to(tl.uint32) * GOLDEN)[None, :])
    # 16 bits and a half beneath the exponent of 1.0 give a number in (1, 2), with no conversion.
    even = (((bits & 0xFFFF) << 7) | 0x3F800040).to(tl.float32, bitcast=True)
    odd = (((bits >> 16) << 7) | 0x3F800040).to(tl.float32, bitcast=True)
    return even - 1.0, odd - 1.0


@triton.jit
def rotate_rows(tile: tl.tensor) -> tl.tensor:
    """The random Hadamard transform of each run of 16 columns."""
    HEIGHT: tl.constexpr = tile.shape[0]
    RUNS: tl.constexpr = tile.shape[1] // 16
    flips = (tl.full([16], SIGNS, tl.int32) >> tl.arange(0, 16)) & 1
    runs = tile.reshape(HEIGHT, RUNS, 16) * tl.where(flips == 1, -0.25, 0.25)[None, None, :]
    # Each stage pairs neighbours and files sums before differences; four restore the order.
    for _ in tl.static_range(4):
        low, high = runs.reshape(HEIGHT, RUNS, 8, 2).split()
        runs = tl.join(low + high, low - high).permute(0, 1, 3, 2).reshape(HEIGHT, RUNS, 16)
    return runs.reshape(HEIGHT, RUNS * 16)
