"""The 128×4 tiled layout in which tensor cores read one-byte block scales.

offset(r, c) = ((r // 128) * ceil(C / 4) + c // 4) * 512
               + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4
"""

import torch
from torch import Tensor

TILE_ROWS = 128
TILE_COLS = 4
TILE_BYTES = TILE_ROWS * TILE_COLS


def tile_counts(rows: int, cols: int) -> tuple[int, int]:
    return (rows + TILE_ROWS - 1) // TILE_ROWS, (cols + TILE_COLS - 1) // TILE_COLS


def swizzled_size(rows: int, cols: int) -> int:
    down, across = tile_counts(rows, cols)
    return down * across * TILE_BYTES


def swizzle(scales: Tensor) -> Tensor:
    """`[R, C]` to flat tiles, padded with zero bytes."""
    rows, cols = scales.shape
    down, across = tile_counts(rows, cols)
    padded = scales.new_zeros((down * TILE_ROWS, across * TILE_COLS), dtype=torch.uint8)
    padded[:rows, :cols] = scales.view(torch.uint8)
    return padded.view(down, 4, 32, across, 4).transpose(1, 3).flatten().view(scales.dtype)


def unswizzle(flat: Tensor, rows: int, cols: int) -> Tensor:
    """Flat tiles to contiguous `[rows, cols]`, without the padding."""
    down, across = tile_counts(rows, cols)
    tiles = flat.view(torch.uint8).reshape(down, across, 32, 4, 4).transpose(1, 3)
    padded = tiles.reshape(down * TILE_ROWS, across * TILE_COLS)
    return padded[:rows, :cols].clone(memory_format=torch.contiguous_format).view(flat.dtype)
