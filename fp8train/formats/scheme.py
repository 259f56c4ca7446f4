"""A scheme: the element type of a matrix, and which elements share a scale."""

import functools
from dataclasses import dataclass, field

import torch

from fp8train.formats.elements import E4M3, LARGEST, STORAGE
from fp8train.pickling import pickled_as

# Columns under one scale; 0 stands for the whole row.
_BLOCK_COLS = {"tensor": 0, "row": 0, "block": 128, "mxfp8": 32, "nvfp4": 16}
_SWIZZLED_DTYPE = {"mxfp8": torch.uint8, "nvfp4": E4M3}

HADAMARD_SIZE = 16


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


@pickled_as("Scheme")
@dataclass(frozen=True)
class Scheme:
    """How a `[rows, cols]` matrix is quantized. Blocks run along `cols`, the GEMM's reduction."""

    kind: str  # "tensor", "row", "block", "mxfp8" or "nvfp4"
    element: str = "e4m3"  # "e4m3", "e5m2" or "e2m1"
    block_rows: int = 1  # 128 for square "block" scales, 16 for square "nvfp4" ones
    power_of_two: bool = False  # round "row" and "block" scales up to a power of two
    stochastic: bool = False  # round the elements stochastically
    hadamard: bool = False  # rotate each run of 16 columns first
    key: str = field(init=False, repr=False, compare=False)  # the scheme as an operator argument

    def __post_init__(self) -> None:
        flags = (self.block_rows, self.power_of_two, self.stochastic, self.hadamard)
        key = ":".join([self.kind, self.element, *(str(int(flag)) for flag in flags)])
        object.__setattr__(self, "key", key)

    @staticmethod
    @functools.cache
    def from_key(key: str) -> "Scheme":
        kind, element, block_rows, *flags = key.split(":")
        return Scheme(kind, element, int(block_rows), *(flag == "1" for flag in flags))

    @property
    def dtype(self) -> torch.dtype:
        return STORAGE[self.element]

    @property
    def block_cols(self) -> int:
        return _BLOCK_COLS[self.kind]

    @property
    def swizzled(self) -> bool:
        return self.kind in _SWIZZLED_DTYPE

    @property
    def scale_dtype(self) -> torch.dtype:
        return _SWIZZLED_DTYPE.get(self.kind, torch.float32)

    @property
    def largest(self) -> float:
        """What a gain maps the amax to. NVFP4's global gain spans element and block scale."""
        return LARGEST[self.element] * (LARGEST["e4m3"] if self.kind == "nvfp4" else 1.0)

    @property
    def transposable(self) -> bool:
        """Whether the transpose of the quantized matrix is the quantized transpose."""
        return self.kind == "tensor" or self.block_rows == self.block_cols

    def logical_cols(self, cols: int) -> int:
        """The rotation spreads a ragged last run over all of its 16 columns."""
        return round_up(cols, HADAMARD_SIZE) if self.hadamard else cols

    def row_bytes(self, cols: int) -> int:
        return ceil_div(cols, 2) if self.element == "e2m1" else cols

    def padded_row_bytes(self, cols: int) -> int:
        """Rows are padded with zeros to the 16 bytes that vector loads and TMA need."""
        return round_up(self.row_bytes(cols), 16)

    def scale_shape(self, rows: int, cols: int) -> tuple[int, ...]:
        """The shape of the compact scales. A square NVFP4 block repeats its scale on each row."""
        if self.kind == "tensor":
            return (1,)
        if self.kind == "row":
            return (rows, 1)
        scale_rows = ceil_div(rows, self.block_rows) if self.kind == "block" else rows
        return (scale_rows, ceil_div(cols, self.block_cols))
