"""Merging a delta into a `FrozenLinear`, and taking it out again.

The layer computes with the sum, rounded to its own scheme. It also keeps the sum in fp32, for
further merges and for export, and its earlier codes, for unmerging. Both lie in CPU memory and are
no buffers, so `.to()` neither moves nor rounds them.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor
from fp8train.formats.record import Record
from fp8train.kernels import dispatch
from fp8train.recipes import Recipe

# The sum as `[out, in]`, then the record and the buffers from before. Pickles hold this tuple.
Merge = tuple[Tensor, Record, list[Tensor]]

_BITS = {1: torch.uint8, 4: torch.int32}


def as_bits(tensor: Tensor) -> Tensor:
    """A view as integers, which is how frozen modules hold codes and scales."""
    return tensor.view(_BITS[tensor.element_size()])


def requantize(matrix: Tensor, record: Record, recipe: Recipe, backend: str) -> QuantizedTensor:
    """`matrix` in the record's scheme, which for an imported weight may not be the recipe's."""
    scheme = dataclasses.replace(record.scheme, power_of_two=recipe.scheme("weight").power_of_two)
    cast = dispatch.cast(matrix, scheme, None, backend if matrix.is_cuda else "reference")
    assert cast.rowwise is not None
    return cast.rowwise


def after_merge(record: Record) -> Record:
    """The weight has scales of its own now, and no longer equals a tensor that it was tied to."""
    own = {name: value for name, value in record.reciprocals.items() if "weight" not in name}
    return dataclasses.replace(record, reciprocals=own, tied_to=None)


def merged_weight(layer: Any) -> Tensor:
    """The most exact `[out, in]` that the layer knows, in fp32."""
    if not layer._merges:
        return layer.quantized_weight().dequantize()
    return layer._merges[-1][0].to(layer.weight_codes.device)


def stored_weight(layer: Any) -> Tensor:
    """A copy of `merged_weight`, the way round that the plain layer had it."""
    return _turned(layer, merged_weight(layer)).clone(memory_format=torch.contiguous_format)


def is_rounded_from(layer: Any, weight: Tensor) -> bool:
    """Whether each row is about as near to `weight` as rounding that again would bring it.

    The bits need not agree, since loading may have cast `weight` to 16 bits.
    """
    if weight.shape != layer._record.stored_shape:
        return False
    matrix = _matrix(layer, weight)
    rounded = requantize(matrix, layer._record, layer.recipe, layer.backend).dequantize()
    allowed = 1.25 * (rounded - matrix).norm(dim=1) + 2**-7 * matrix.norm(dim=1)
    return not ((merged_weight(layer) - matrix).norm(dim=1) > allowed).any()


def assign(layer: Any, weight: Tensor) -> None:
    matrix = _matrix(layer, weight).clone(memory_format=torch.contiguous_format)
    rounded = requantize(matrix, layer._record, layer.recipe, layer.backend)
    before = [tensor.to("cpu", copy=True) for tensor in _buffers(layer.quantized_weight())]
    layer._merges += ((matrix.cpu(), layer._record, before),)
    _write(layer, _buffers(rounded), after_merge(layer._record))


def add(layer: Any, delta: Tensor) -> None:
    assign(layer, _turned(layer, merged_weight(layer) + _matrix(layer, delta)))


def subtract(layer: Any, delta: Tensor) -> None:
    """If `delta` is what the last merge added, the layer gets its earlier bits back."""
    change, merges, current = _matrix(layer, delta), layer._merges, merged_weight(layer)
    if merges:
        _, record, before = merges[-1]
        latest = [tensor.clone() for tensor in _buffers(layer.quantized_weight())], layer._record
        layer._merges = merges[:-1]
        _write(layer, before, record)
        # PEFT has rounded the delta to the model's dtype, and the sum was rounded to fp32.
        kind, error = torch.finfo(delta.dtype), current - merged_weight(layer) - change
        slack = kind.eps * (change.abs() + kind.tiny) + 2**-22 * (current.abs() + change.abs())
        if not (error.abs() > slack).any():
            return
        layer._merges = merges
        _write(layer, *latest)
    assign(layer, _turned(layer, current - change))


def _matrix(layer: Any, values: Tensor) -> Tensor:
    if values.shape != layer._record.stored_shape:
        raise ValueError(
            f"a frozen FP8 layer's weight has shape {list(layer._record.stored_shape)}, so it "
            f"cannot take values of shape {list(values.shape)}"
        )
    return _turned(layer, values.to(layer.weight_codes.device, torch.float32))


def _turned(layer: Any, matrix: Tensor) -> Tensor:
    return matrix.t() if layer._record.transposed else matrix


def _buffers(q: QuantizedTensor) -> list[Tensor]:
    tensors = (q.data, q.scales, q.global_gain)
    return [as_bits(one) for one in tensors if one is not None]


def _write(layer: Any, values: list[Tensor], record: Record) -> None:
    """In place, since captured graphs hold the buffers' addresses."""
    for own, new in zip(_buffers(layer.quantized_weight()), values, strict=True):
        own.copy_(new)
    layer._record = record
