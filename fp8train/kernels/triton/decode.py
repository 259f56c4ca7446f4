"""MXFP8 and NVFP4 to bf16, for GPUs without block-scale instructions. Tiles are 32×128.

An element times its block scale has at most 6 significant bits, so bf16 holds it exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats import QuantizedTensor
from fp8train.formats.scheme import ceil_div
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import store_tile, swizzled_offsets
from fp8train.kernels.triton.numerics import nan_like

ROWS, COLS = tl.constexpr(32), tl.constexpr(128)


@triton.jit
def _e2m1_value(code: tl.tensor) -> tl.tensor:
    """In the low exponent bits of an fp16, a code reads as its value over 2^14."""
    bits = (((code & 7) << 9) | ((code & 8) << 12)).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit(do_not_specialize=["rows", "across"])
def decode_blocks(
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_bytes: tl.tensor,
    across: tl.tensor,
    PER_BYTE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = 32 // PER_BYTE
    strips = tl.cdiv(row_bytes * PER_BYTE, COLS)
    r = tl.program_id(0) // strips * ROWS + tl.arange(0, ROWS)
    strip = tl.program_id(0) % strips
    c = strip * (COLS // PER_BYTE) + tl.arange(0, COLS // PER_BYTE)
    mask = (r < rows)[:, None] & (c < row_bytes)[None, :]
    codes = tl.load(data + r.to(tl.int64)[:, None] * row_bytes + c[None, :], mask, other=0.0)
    s = strip * (COLS // BLOCK) + tl.arange(0, COLS // BLOCK)
    mask = (r < rows)[:, None] & (s < across * 4)[None, :]
    stored = tl.load(scales + swizzled_offsets(r, s, across), mask, other=0.0)
    if PER_BYTE == 2:
        pairs = codes.to(tl.int32)
        values, factors = (
            tl.join(_e2m1_value(pairs), _e2m1_value(pairs >> 4)),
            stored.to(tl.float32),
        )
    else:
        # The byte 0 stands for 2^-127, which is subnormal in fp32.
        factors = tl.maximum(stored.to(tl.int32) << 23, 0x400000).to(tl.float32, bitcast=True)
        values, factors = codes.to(tl.float32), tl.where(stored == 255, nan_like(factors), factors)
    scaled = values.reshape(ROWS, COLS // BLOCK, BLOCK) * factors[:, :, None]
    tile = scaled.reshape(ROWS, COLS).to(tl.bfloat16)
    store_tile(out, tile, r, strip * COLS + tl.arange(0, COLS), rows, row_bytes * PER_BYTE)


def to_bf16(q: QuantizedTensor) -> Tensor:
    """The values before any global gain, padded as `q.data` is."""
    rows, row_bytes = q.data.shape
    per_byte = 2 if q.scheme.element == "e2m1" else 1
    out = q.data.new_empty((rows, row_bytes * per_byte), dtype=torch.bfloat16)
    across = ceil_div(q.shape[1], 4 * q.scheme.block_cols)
    grid = (ceil_div(rows, ROWS.value) * ceil_div(out.shape[1], COLS.value),)
    arguments = (q.data.contiguous(), q.scales.contiguous(), out, rows, row_bytes, across, per_byte)
    launch(decode_blocks, grid, out, arguments)
    return out
