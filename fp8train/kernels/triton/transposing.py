"""Transposing FP8 data in 128×128 tiles, for weights that are held or gathered in one direction."""

import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.scheme import ceil_div, round_up
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import store_tile

TILE = tl.constexpr(128)


@triton.jit
def transpose_bytes(
    data: tl.tensor, out: tl.tensor, rows: tl.tensor, width: tl.tensor, cols: tl.tensor
) -> None:
    strips = tl.cdiv(cols, TILE)
    r = tl.program_id(0) // strips * TILE + tl.arange(0, TILE)
    c = tl.program_id(0) % strips * TILE + tl.arange(0, TILE)
    mask = (r < rows)[:, None] & (c < width)[None, :]
    tile = tl.load(data + r.to(tl.int64)[:, None] * width + c[None, :], mask, other=0.0)
    store_tile(out, tl.trans(tile), c, r, cols, tl.cdiv(rows, 16) * 16)


def transpose(data: Tensor, cols: int) -> Tensor:
    rows, width = data.shape
    out = data.new_empty((cols, round_up(rows, 16)))
    grid = (ceil_div(rows, TILE.value) * ceil_div(cols, TILE.value),)
    launch(transpose_bytes, grid, out, (data.contiguous(), out, rows, width, cols), warps=8)
    return out
