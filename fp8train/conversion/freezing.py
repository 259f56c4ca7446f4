"""Turning a linear layer into one that keeps only its quantized weight."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from fp8train.conversion.class_swap import own_class, set_own_class
from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.record import Record
from fp8train.modules.frozen import BUFFERS, FrozenLinear
from fp8train.pickling import derive
from fp8train.recipes import Recipe

_BITS = {1: torch.uint8, 4: torch.int32}


def freeze(
    layer: Any,
    weight: QuantizedTensor,
    record: Record,
    recipe: Recipe,
    backend: str,
    input_gain: Tensor | None,
) -> None:
    """Give a plain or frozen linear layer this weight, in place. `input_gain` fixes its inputs'."""
    dtype = layer.weight.dtype
    if parametrize.is_parametrized(layer, "weight"):
        parametrize.remove_parametrizations(layer, "weight")
    if not isinstance(layer, FrozenLinear):
        del layer.weight
        set_own_class(layer, derive(FrozenLinear, own_class(layer)))
    for name, tensor in zip(BUFFERS, (weight.data, weight.scales, weight.global_gain), strict=True):
        layer.register_buffer(name, _bits(tensor))
    layer.register_buffer("_input_gain_bits", _bits(input_gain), persistent=False)
    layer.register_buffer("_like", weight.data.new_empty(0, dtype=dtype), persistent=False)
    layer._record, layer.recipe, layer.backend = record, recipe, backend
    layer._scheme, layer._shape = weight.scheme, weight.shape
    layer._input_scheme, grad = recipe.scheme("input"), recipe.scheme("grad")
    if input_gain is not None and layer._input_scheme.kind == "row":
        layer._input_scheme = Scheme("tensor")  # a static scale is one for all tokens
    quantized = weight.scheme.transposable and "grad_input" not in recipe.high_precision
    # Rounding to nearest needs no state, which a frozen layer has none of.
    layer._grad_scheme = dataclasses.replace(grad, stochastic=False) if quantized else None


def _bits(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.view(_BITS[tensor.element_size()])
