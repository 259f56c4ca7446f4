"""Cutting and joining entries by their rows, keeping quantized bytes wherever the scales allow.

Where they do not, the result is a `Plain` in fp32. Nothing is quantized twice, except by
`share_global_gain`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8train.checkpoint.contents import Layer, Plain, Stack, compact
from fp8train.checkpoint.layouts.tensors import scalar
from fp8train.formats import CompactTensor, QuantizedTensor, Scheme
from fp8train.formats.record import Record
from fp8train.formats.scheme import ceil_div
from fp8train.kernels import dispatch
from fp8train.kernels.interface import Delayed

Matrix = Layer | Plain
Weight = TypeVar("Weight", Layer, Stack)
Key = TypeVar("Key")


def cut(matrix: Matrix, start: int, stop: int) -> Matrix:
    return take(matrix, slice(start, stop))


def take(matrix: Matrix, index: slice | Tensor) -> Matrix:
    """The rows at `index`. A layer's rows are its outputs, however it is stored."""
    rows, cols = matrix.record.shape if isinstance(matrix, Layer) else matrix.shape
    shape = (len(range(rows)[index] if isinstance(index, slice) else index), cols)
    if isinstance(index, slice) and shape[0] == rows:
        return matrix
    if isinstance(matrix, Plain):
        return Plain(matrix.dtype, shape, lambda: _rows(matrix.read(), index))
    scheme = matrix.record.scheme
    blocks = _blocks(index, scheme.block_rows)
    if blocks is None and scheme.kind == "block":
        return take(as_plain(matrix), index)
    if blocks is None:
        scheme = dataclasses.replace(scheme, block_rows=1)  # NVFP4 has its scales on every row
    scale_index: Any = {"tensor": slice(None), "block": blocks}.get(scheme.kind, index)

    def read() -> CompactTensor:
        (whole,) = compact([matrix.read()])
        data, scales = _rows(whole.data, index), _rows(whole.scales, scale_index)
        return CompactTensor(data, scales, scheme, shape, whole.global_gain)

    own = matrix.master
    master = None if own is None else lambda: _rows(own(), index)
    return Layer(dataclasses.replace(matrix.record, scheme=scheme, shape=shape), read, master)


def _blocks(index: slice | Tensor, height: int) -> slice | Tensor | None:
    """The block from which each run of `height` rows comes, or None if a run comes from two."""
    if isinstance(index, slice):
        first, offset = divmod(index.start, height)
        crosses = offset and index.stop > (first + 1) * height
        return None if crosses else slice(first, ceil_div(index.stop, height))
    blocks = index[::height] // height
    whole = torch.equal(index // height, blocks.repeat_interleave(height)[: len(index)])
    return blocks if whole else None


def _rows(tensor: Tensor, index: slice | Tensor) -> Tensor:
    index = index if isinstance(index, slice) else index.to(tensor.device)
    return _movable(tensor)[index].view(tensor.dtype)


def _movable(tensor: Tensor) -> Tensor:
    """Not every device indexes or concatenates FP8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def as_plain(matrix: Matrix) -> Plain:
    """`[out, in]`, and unrounded if the source allows."""
    if isinstance(matrix, Plain):
        return matrix
    return matrix.noting(transposed=False).unquantized(torch.float32, master=True)


def join(matrices: Sequence[Matrix]) -> Matrix:
    """The matrices one below the other. Per-tensor scales that differ become per-row ones."""
    if len(matrices) == 1:
        return matrices[0]
    layers = _alike(matrices)
    if layers and layers[0].record.scheme.kind == "tensor" and not _agree(layers):
        layers = _alike([per_row(layer) for layer in layers])
    if not layers or not _line_up(layers):
        plains = [as_plain(matrix) for matrix in matrices]
        dtype = max((plain.dtype for plain in plains), key=lambda one: one.itemsize)
        size = (sum(plain.shape[0] for plain in plains), plains[0].shape[1])
        return Plain(dtype, size, lambda: torch.cat([plain.to(dtype).read() for plain in plains]))
    first = layers[0].record
    shape = (sum(layer.record.shape[0] for layer in layers), first.shape[1])

    def read() -> CompactTensor:
        parts = compact([layer.read() for layer in layers])
        scales = [part.scales for part in parts[: 1 if first.scheme.kind == "tensor" else None]]
        data = _concatenate([part.data for part in parts])
        return CompactTensor(data, _concatenate(scales), first.scheme, shape, parts[0].global_gain)

    masters = [layer.master for layer in layers if layer.master is not None]
    master = (lambda: torch.cat([one() for one in masters])) if masters[len(layers) - 1 :] else None
    record = dataclasses.replace(first, shape=shape, static_input=widest_input(layers))
    return Layer(record, read, master)


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_movable(one) for one in tensors]).view(tensors[0].dtype)


def _alike(matrices: Sequence[Matrix]) -> list[Layer]:
    """All of them in one scheme, or none."""
    layers = [matrix for matrix in matrices if isinstance(matrix, Layer)]
    if any(layer.record.scheme.kind == "row" for layer in layers):
        layers = [per_row(layer) for layer in layers]
    schemes = {layer.record.scheme for layer in layers}
    return layers if len(layers) == len(matrices) and len(schemes) == 1 else []


def _factor(layer: Layer) -> float:
    """The one scale of a per-tensor layer, or NVFP4's global gain."""
    matrix = layer.read()
    return float(matrix.scales if matrix.global_gain is None else matrix.global_gain)


def _agree(layers: Sequence[Layer]) -> bool:
    return len(set(map(_factor, layers))) == 1


def _line_up(layers: Sequence[Layer]) -> bool:
    scheme = layers[0].record.scheme
    if any(layer.record.shape[0] % scheme.block_rows for layer in layers[:-1]):
        return False
    return scheme.kind != "nvfp4" or _agree(layers)


def widest_input(layers: Sequence[Layer]) -> float | None:
    """The static input scale that covers those of all the layers, if all have one."""
    known = [value for layer in layers if (value := layer.record.static_input) is not None]
    widest = min if layers[0].record.scheme.kind == "nvfp4" else max
    return widest(known) if len(known) == len(layers) else None


def stack(matrices: Sequence[Matrix], transposed: bool) -> Stack | Plain:
    """Matrices of one shape as one weight, which stores each as `[in, out]` if `transposed`."""
    if layers := _alike(matrices):
        statics: Any = tuple(layer.record.static_input for layer in layers)
        first, mastered = layers[0].record, all(layer.master for layer in layers)
        statics = None if None in statics else statics
        record = Record(first.scheme, first.shape, first.recipe, transposed)
        record = dataclasses.replace(record, groups=len(layers), static_inputs=statics)
        master = (lambda index: as_plain(layers[index]).read()) if mastered else None
        return Stack(record, lambda index: layers[index].read(), master)
    plains = [stored(as_plain(matrix), transposed) for matrix in matrices]
    dtype = max((plain.dtype for plain in plains), key=lambda one: one.itemsize)
    shape = (len(plains), *plains[0].shape)
    return Plain.of_parts(dtype, shape, lambda index: plains[index].read().to(dtype))


def stored(matrix: Matrix, transposed: bool) -> Any:
    """A matrix that was `[out, in]`, as a module stores it."""
    if isinstance(matrix, Layer):
        return matrix.noting(transposed=transposed)
    if not transposed:
        return matrix
    return Plain(matrix.dtype, matrix.shape[::-1], lambda: matrix.read().t().contiguous())


def per_row(weight: Weight) -> Weight:
    """An E4M3 weight's one scale, repeated on every row. Other weights stay as they are."""
    scheme, shape = Scheme("row"), weight.record.shape
    if weight.record.scheme != Scheme("tensor"):
        return weight

    def read(*index: int) -> CompactTensor:
        (matrix,) = compact([weight.read(*index)])
        return CompactTensor(matrix.data, matrix.scales.repeat(shape[0], 1), scheme, shape)

    return dataclasses.replace(weight.noting(scheme=scheme), read=read)


def stacks_alike(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Where joining gate and up gave one of a module's stacks row scales, the others get them."""
    stacks = {key: entry for key, entry in entries.items() if isinstance(entry, Stack)}
    by_row = {key.rpartition(".")[0] for key, e in stacks.items() if e.record.scheme.kind == "row"}
    return {
        **entries,
        **{k: per_row(e) for k, e in stacks.items() if k.rpartition(".")[0] in by_row},
    }


def reoriented(weight: Weight) -> Weight:
    """The same stored values, with inputs and outputs swapped. The scales must be square."""
    record, own = weight.record, weight.master
    shape = record.shape[::-1]

    def read(*index: int) -> CompactTensor:
        (matrix,) = compact([weight.read(*index)])
        data, scales = matrix.data.t().contiguous(), matrix.scales.t().contiguous()
        return CompactTensor(data, scales, record.scheme, shape)

    master = None if own is None else lambda *index: own(*index).t()
    swapped = weight.noting(shape=shape, transposed=not record.transposed)
    return dataclasses.replace(swapped, read=read, master=master)


def share_global_gain(matrices: Mapping[Key, Matrix]) -> dict[Key, Layer]:
    """If all are NVFP4, those that must be quantized again, under the smallest gain of all."""
    layers = {key: one for key, one in matrices.items() if isinstance(one, Layer)}
    if [one.record.scheme.kind for one in layers.values()] != ["nvfp4"] * len(matrices):
        return {}
    gains = {key: _factor(layer) for key, layer in layers.items()}
    shared = min(gains.values())
    return {key: _with_gain(layer, shared) for key, layer in layers.items() if gains[key] != shared}


def _with_gain(layer: Layer, gain: float) -> Layer:
    def read() -> QuantizedTensor:
        matrix = (layer.master or layer.dequantize)()
        frozen = Delayed(scalar(gain).to(matrix.device), None, 0.0)
        cast = dispatch.cast(matrix, layer.record.scheme, None, "reference", delayed=frozen)
        assert cast.rowwise is not None
        return cast.rowwise

    return dataclasses.replace(layer.noting(reciprocals={}), read=read)
