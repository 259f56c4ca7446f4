"""Device twins of `reference.noise`: counter-keyed random numbers and the Hadamard transform."""

import triton
import triton.language as tl

from fp8train.kernels.reference import noise

SIGNS = tl.constexpr(noise.HADAMARD_SIGNS)
MIX_FIRST, MIX_SECOND = tl.constexpr(noise.MIX_FIRST), tl.constexpr(noise.MIX_SECOND)
GOLDEN = tl.constexpr(noise.GOLDEN)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 15)) * MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def noise_key(counter: tl.tensor, direction: tl.constexpr) -> tl.tensor:
    count = tl.load(counter)
    return mix(mix((count >> 32).to(tl.uint32) * 2 + direction) + count.to(tl.uint32))


@triton.jit
def noise_for_blocks(key: tl.tensor, r: tl.tensor, block: tl.tensor) -> tl.tensor:
    """`[rows, blocks, 8]`: 32 random bits for each pair of columns in each block of 16."""
    start = mix(r.to(tl.uint32) + key)[:, None] + (block.to(tl.uint32) * 8 * GOLDEN)[None, :]
    # Hidden from the optimizer, which would regroup the sum and hold its parts in registers.
    start = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [start], tl.uint32, True, 1)
    return mix(start[:, :, None] + (tl.arange(0, 8).to(tl.uint32) * GOLDEN)[None, None, :])


@triton.jit
def rotate(runs: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    """The random Hadamard transform of each row of `[n, 16]`.

    `NARROW` says that the values came from a 16-bit type. A quarter of one is then exact, so the
    first additions can absorb a multiplication.
    """
    N: tl.constexpr = runs.shape[0]
    pair = tl.arange(0, 8)[None, :]
    even, odd = runs.reshape(N, 8, 2).split()
    factor = 0.25 - 0.5 * ((SIGNS >> (2 * pair)) & 1)
    odd *= 0.25 - 0.5 * ((SIGNS >> (2 * pair + 1)) & 1)
    if NARROW:
        sums, differences = tl.fma(even, factor, odd), tl.fma(even, factor, odd * -1.0)
    else:
        sums, differences = even * factor + odd, even * factor - odd
    # Each stage pairs neighbours and files sums before differences; four restore the order.
    for _ in tl.static_range(3):
        even, odd = tl.join(sums, differences).permute(0, 2, 1).reshape(N, 8, 2).split()
        sums, differences = even + odd, even - odd
    return tl.join(sums, differences).permute(0, 2, 1).reshape(N, 16)
