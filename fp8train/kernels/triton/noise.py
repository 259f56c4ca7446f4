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
def dither_pairs(
    counter: tl.tensor, direction: tl.constexpr, r: tl.tensor, pair: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The dither of the even and the odd column of `pair` in row `r`; the two broadcast."""
    count = tl.load(counter)
    key = _mix(_mix((count >> 32).to(tl.uint32) * 2 + direction) + count.to(tl.uint32))
    bits = _mix(_mix(r.to(tl.uint32) + key) + pair.to(tl.uint32) * GOLDEN)
    return ((bits & 0xFFFF) * 64 + 32).to(tl.int32), ((bits >> 16) * 64 + 32).to(tl.int32)


@triton.jit
def rotate(run: tl.tuple) -> tl.tuple:
    """The random Hadamard transform across 16 tensors, element by element."""
    signed = ()
    for i in tl.static_range(16):
        signed += (run[i] * (0.25 - 0.5 * ((SIGNS >> i) & 1)),)
    # Each stage pairs neighbours and files sums before differences; four restore the order.
    return _stage(_stage(_stage(_stage(signed))))


@triton.jit
def _stage(run: tl.tuple) -> tl.tuple:
    sums, differences = (), ()
    for i in tl.static_range(8):
        sums += (run[2 * i] + run[2 * i + 1],)
        differences += (run[2 * i] - run[2 * i + 1],)
    return sums + differences
