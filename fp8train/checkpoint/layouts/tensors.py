"""The tensors in which a file holds its entries: their names, and their values for one shard."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fp8train.checkpoint.contents import Entry, Layer, Plain, Stack, batches, compact
from fp8train.checkpoint.storage.parts import Streamed, raw_bytes
from fp8train.formats.scheme import round_up

_ALIGNMENT = 8

Named = Iterator[tuple[str, Tensor | Streamed]]


class Names(NamedTuple):
    """What a file calls the tensors of one layer."""

    data: str
    scales: str
    global_gain: str
    static_input: str


def tensor_names(key: str, kind: str) -> Names:
    stem = key.removesuffix("weight")
    if kind == "nvfp4":
        suffixes = ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")
    else:
        suffixes = ("weight", "weight_scale", "weight_global_scale", "input_scale")
    return Names(*(stem + suffix for suffix in suffixes))


def stack_names(key: str, kind: str) -> Names:
    """A module may have several stacked weights, so every name starts with the weight's key."""
    if kind == "nvfp4":
        suffixes = ("_packed", "_scale", "_global_scale", "_input_global_scale")
    else:
        suffixes = ("", "_scale", "_global_scale", "_input_scale")
    return Names(*(key + suffix for suffix in suffixes))


def scalar(value: float) -> Tensor:
    return torch.tensor([value], dtype=torch.float32, device="cpu")


def shard_tensors(
    entries: Mapping[str, Entry],
    shard_size: int,
    naming: Callable[[str, str], Names],
    taken: Mapping[str, str],
) -> dict[str, Tensor | Streamed]:
    """One shard's tensors on the CPU. A device holds only one batch of them at a time.

    A stack that is larger than a shard is left to be streamed.
    """
    held = (entry for entry in entries.values() if entry.nbytes <= shard_size)
    memory = _Memory(sum(entry.nbytes + 4 * _ALIGNMENT for entry in held), shard_size // 8)
    found: list[tuple[str, Tensor | Streamed]] = []
    for key, entry in entries.items():
        if isinstance(entry, Plain):
            found.append((key, _plain_tensor(key, entry, memory, entry.nbytes > shard_size)))
        elif isinstance(entry, Stack):
            found += _stack_tensors(key, entry, memory, entry.nbytes > shard_size)
    layers = {key: entry for key, entry in entries.items() if isinstance(entry, Layer)}
    for batch in batches(layers, memory.batch_size):
        found += ((name, memory.keep(tensor)) for name, tensor in layer_tensors(batch, naming))
    tensors: dict[str, Tensor | Streamed] = {}
    for name, tensor in found:
        if name in tensors or name in taken:
            raise ValueError(f"tensor {name!r} has the name of an FP8 layer's scale; rename it")
        tensors[name] = tensor
    return tensors


class _Memory:
    """One allocation: small ones among the temporaries of quantizing would fragment the heap."""

    def __init__(self, size: int, batch_size: int) -> None:
        self._free = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.batch_size = batch_size

    def take(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):  # part of an entry that is larger than a shard
            return torch.empty(shape, dtype=dtype, device="cpu")
        place, self._free = self._free[:size], self._free[round_up(size, _ALIGNMENT) :]
        return place.view(dtype).view(shape)

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes > self.batch_size:  # copying a large tensor would double its memory
            return tensor.cpu()
        return self.take(tensor.dtype, tensor.shape).copy_(tensor)


def _plain_tensor(key: str, entry: Plain, memory: _Memory, streamed: bool) -> Tensor | Streamed:
    if entry.part is None or entry.nbytes <= memory.batch_size:
        return memory.keep(entry.read())
    if streamed:
        return Streamed(key, entry.dtype, entry.shape, entry.part)
    whole = memory.take(entry.dtype, entry.shape)
    for index in range(len(whole)):
        whole[index].copy_(entry.part(index))
    return whole


def layer_tensors(
    layers: Mapping[str, Layer], naming: Callable[[str, str], Names]
) -> Iterator[tuple[str, Tensor]]:
    """The layers' tensors, on the device on which they are read."""
    matrices = compact([layer.read() for layer in layers.values()])
    for (key, layer), matrix in zip(layers.items(), matrices, strict=True):
        names = naming(key, matrix.scheme.kind)
        yield names.data, matrix.data
        yield names.scales, matrix.scales
        if matrix.global_gain is not None:
            yield names.global_gain, matrix.global_gain
        if layer.record.static_input is not None:
            yield names.static_input, scalar(layer.record.static_input).to(matrix.data.device)


def _stack_tensors(key: str, stack: Stack, memory: _Memory, streamed: bool) -> Named:
    """Each tensor is that of one matrix, under a first dimension for the matrices."""
    record, crc = stack.record, 0
    scheme, number, (rows, cols) = record.scheme, record.groups, record.shape
    names, shape = stack_names(key, scheme.kind), (number, rows, scheme.row_bytes(cols))
    data = None if streamed else memory.take(scheme.dtype, shape)
    scales = memory.take(scheme.scale_dtype, (number, *scheme.scale_shape(rows, cols)))
    gains = torch.empty(number, 1, dtype=torch.float32, device="cpu")
    for index in range(number):
        (matrix,) = compact([stack.read(index)])
        scales[index].copy_(matrix.scales)
        if matrix.global_gain is not None:
            gains[index].copy_(matrix.global_gain)
        if data is None:
            crc = zlib.crc32(raw_bytes(matrix.data), crc)
        else:
            data[index].copy_(matrix.data)
    again = Streamed(names.data, scheme.dtype, shape, functools.partial(_codes, stack), crc)
    yield names.data, again if data is None else data
    yield names.scales, scales
    if scheme.kind == "nvfp4":
        yield names.global_gain, gains
    if record.static_inputs is not None:
        yield names.static_input, torch.stack([scalar(value) for value in record.static_inputs])


def _codes(stack: Stack, index: int) -> Tensor:
    return compact([stack.read(index)])[0].data
