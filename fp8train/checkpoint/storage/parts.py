"""Tensors that are too large to hold whole, and so are written or read a matrix at a time."""

import json
import math
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order; not a copy if they already lie so on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


@dataclass
class Streamed:
    """Stands for a tensor that is to be written. `part(i)` makes `tensor[i]`.

    A header precedes the data and holds its checksum, so each part may be made twice.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    part: Callable[[int], Tensor]
    crc: int | None = None  # known once all parts have been made

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self) -> Iterator[memoryview]:
        crc = 0
        for index in range(self.shape[0]):
            piece = raw_bytes(self.part(index))
            crc = zlib.crc32(piece, crc)
            yield piece
        if self.crc not in (None, crc):
            raise ValueError(f"tensor {self.name!r} changed while it was being saved; save again")
        self.crc = crc

    def checksum(self) -> int:
        if self.crc is None:
            for _ in self.pieces():
                pass
        assert self.crc is not None
        return self.crc


class PartReader:
    """Reads part of a tensor from a valid safetensors file, which it holds open.

    Unless it maps the file, the safetensors package reads a whole tensor for every slice of it.
    """

    def __init__(self, path: str) -> None:
        self._stream = stream = open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, stream.close)
        length = int.from_bytes(stream.read(8), "little")
        table = json.loads(stream.read(length))
        table.pop("__metadata__", None)
        self._starts = {name: 8 + length + one["data_offsets"][0] for name, one in table.items()}

    def read(self, name: str, dtype: torch.dtype, shape: tuple[int, ...], index: int) -> Tensor:
        """`tensor[index]`, where the whole tensor has this dtype and shape."""
        part = torch.empty(shape[1:], dtype=dtype, device="cpu")
        self._stream.seek(self._starts[name] + index * part.nbytes)
        if self._stream.readinto(raw_bytes(part)) != part.nbytes:
            raise EOFError("the file ends within it")
        return part
