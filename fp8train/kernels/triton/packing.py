"""Device functions that round values and pack the codes into 32-bit words, first code lowest.

Where Triton changes a tensor's layout, codes may go through shared memory one byte at a time.
Packing them first, in registers, makes it move whole words.

Each function takes a matrix and packs along its rows. It moves no data between threads if the
values of a word lie in one.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.numerics import INFINITY_BITS

_ANCHOR = tl.constexpr(2.0**22 + 107)
_HALF_BITS, _SIX_BITS = tl.constexpr(0x3F000000), tl.constexpr(0x40C00000)


@triton.jit
def even_and_odd(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, SELECTOR: tl.constexpr) -> tl.tensor:
    """Each hex digit of `SELECTOR` picks a byte: 0 to 3 of `low`, or 4 to 7 of `high`."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;",
        "=r,r,r,r",
        [low, high, tl.full(low.shape, SELECTOR, tl.int32)],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def pack_bytes(x: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """Byte number `BYTE` of each 32-bit value, four to a word."""
    even, odd = even_and_odd(x.to(tl.int32, bitcast=True))
    low, high = even_and_odd(_permute(even, odd, 0x40 + 0x11 * BYTE))
    return _permute(low, high, 0x5410)


@triton.jit
def pack_e4m3(x: tl.tensor) -> tl.tensor:
    """Round to nearest even, saturating, four to a word.

    Triton's own conversion passes through fp16 on sm_89. This instruction rounds once there too.
    """
    even, odd = even_and_odd(x)
    first, third = even_and_odd(even)
    second, fourth = even_and_odd(odd)
    return tl.inline_asm_elementwise(
        "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; "
        "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }",
        "=r,f,f,f,f",
        [first, second, third, fourth],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def _e2m1_signs(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return (pack_bytes(even, 3) >> 4) & 0x08080808 | pack_bytes(odd, 3) & ~0x7F7F7F7F


@triton.jit
def pack_e2m1(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Round to nearest even, saturating, eight to a word. sm_100 and later have an instruction."""
    if NATIVE:
        even, odd = even_and_odd(x)
        pairs = tl.inline_asm_elementwise(
            "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $1, $2; cvt.u32.u8 $0, pair; }",
            "=r,f,f",
            [odd, even],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
        words = pack_bytes(pairs, 0)
    else:
        # Adding 2^22 times the start of its binade rounds a magnitude to a count of steps, in
        # the low bits. The code is that count plus twice the exponent. Two codes share the shift
        # and the addition, since both fields have room for a second number.
        # The anchor's 107 adds 214 steps. With twice the biased exponent of 2^22 that makes 512,
        # which falls off the end of a byte.
        magnitude = tl.minimum(tl.abs(x), 6.0)
        binade = tl.maximum(magnitude, 1.0).to(tl.int32, bitcast=True) & INFINITY_BITS
        rounded = tl.fma(binade.to(tl.float32, bitcast=True), _ANCHOR, magnitude)
        low, high = even_and_odd(rounded.to(tl.uint32, bitcast=True))
        pairs = low + high * 16
        even, odd = even_and_odd(x)
        words = pack_bytes(pairs + (pairs >> 22), 0) | _e2m1_signs(even, odd)
    return words


@triton.jit
def _dithered(x: tl.tensor, dither: tl.tensor) -> tl.tensor:
    """The code of `x`'s magnitude in byte 2, after adding `(dither + 0.5) / 2^16` of a step."""
    # With [0, 1) moved to [0.5, 1), the bits count codes from 0.5, with 22 bits of fraction.
    m = tl.abs(x)
    bits = tl.maximum(m, tl.fma(m, 0.5, 0.5)).to(tl.uint32, bitcast=True)
    return (tl.minimum(bits - (_HALF_BITS - 32), _SIX_BITS - _HALF_BITS) >> 6) + dither


@triton.jit
def pack_e2m1_stochastic(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Round by uint32 `noise`, eight to a word. Two columns share a value, the even one's below."""
    even, odd = even_and_odd(x)
    low, high = _dithered(even, noise & 0xFFFF), _dithered(odd, noise >> 16)
    return (pack_bytes(low, 2) + pack_bytes(high, 2) * 16) | _e2m1_signs(even, odd)
