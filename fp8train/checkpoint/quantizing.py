"""Master weights and scale histories as entries, which are quantized only when they are read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fp8train.checkpoint.contents import Layer, Plain, Stack
from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.record import Record
from fp8train.kernels.reference.rounding import gain_for
from fp8train.recipes import Recipe
from fp8train.recipes.names import RECIPES
from fp8train.scaling.quantize import quantize


def as_trained(
    weight: Plain,
    recipe: Recipe,
    history: Tensor | None,
    backend: str = "auto",
    transposed: bool = False,
) -> Layer | Stack:
    """An FP8 module's weight, with the static scales that the `history` of its input gives."""
    if len(weight.shape) == 2:
        statics = _static_inputs(recipe, history, 1)
        static = None if statics is None else statics[0]
        return quantizing(weight, recipe, backend, transposed, static_input=static)

    def master(index: int) -> Tensor:
        assert weight.part is not None
        return weight.part(index).t() if transposed else weight.part(index)

    number = weight.shape[0]
    statics = _static_inputs(recipe, history, number)
    record = _record(weight.shape[1:], recipe, transposed, groups=number, static_inputs=statics)
    return Stack(record, lambda index: _quantize(master(index), recipe, backend), master)


def quantizing(
    weight: Plain, recipe: Recipe, backend: str = "auto", transposed: bool = False, **notes: Any
) -> Layer:
    """A layer that quantizes `weight` when it is read."""

    def master() -> Tensor:
        return weight.read().t() if transposed else weight.read()

    record = _record(weight.shape, recipe, transposed, **notes)
    return Layer(record, lambda: _quantize(master(), recipe, backend), master)


def saved_recipe(fields: Mapping[str, Any]) -> Recipe | None:
    """The recipe of `Recipe.to_dict`, less its amax rule, which a file holds by name only."""
    kind = RECIPES.get(str(fields.get("name")))
    if kind is None:
        return None
    known = {field.name for field in dataclasses.fields(kind)} - {"amax_rule"}
    return kind(**{name: value for name, value in fields.items() if name in known})


def _record(shape: tuple[int, ...], recipe: Recipe, transposed: bool, **notes: Any) -> Record:
    scheme, (rows, cols) = recipe.scheme("weight"), shape[:: -1 if transposed else 1]
    stored = Scheme(scheme.kind, scheme.element, scheme.block_rows)
    return Record(stored, (rows, cols), recipe.to_dict(), transposed, **notes)


def _quantize(matrix: Tensor, recipe: Recipe, backend: str) -> QuantizedTensor:
    # All backends cast to the same bits, and only the reference runs on a CPU.
    return quantize(matrix, recipe, backend=backend if matrix.is_cuda else "reference")


def _static_inputs(recipe: Recipe, history: Tensor | None, number: int) -> tuple[float, ...] | None:
    """For each matrix, the input scale, or NVFP4's gain, that covers its history with the margin.

    An expert that has seen no token takes the widest range of the others.
    """
    delay, scheme = recipe.delay, recipe.scheme("input")
    if delay is None or history is None or not (amax := history[:number].amax(1).cpu()).max() > 0:
        return None
    gain = gain_for(amax.where(amax > 0, amax.max()), scheme.largest / 2**delay.margin)
    return tuple((gain if scheme.kind == "nvfp4" else gain.reciprocal()).tolist())
