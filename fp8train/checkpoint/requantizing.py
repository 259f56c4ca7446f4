"""Giving a source's weights the recipe that an export asks for."""

from typing import Any

import torch
from torch import nn

from fp8train.checkpoint.contents import Contents, Layer, Plain, Stack
from fp8train.checkpoint.notes import Notes
from fp8train.checkpoint.quantizing import as_trained
from fp8train.conversion.architectures import output_projections
from fp8train.conversion.converters import weights_of
from fp8train.conversion.options import ConversionOptions
from fp8train.conversion.selection import choose
from fp8train.recipes import Recipe, resolve
from fp8train.scaling.scaled_module import join


def apply_recipe(
    contents: Contents, model: nn.Module, recipe: Recipe | None, default: str, note: Notes
) -> None:
    """Quantize again what is quantized. If nothing is, take the weights that `convert` would."""
    entries, quantized = contents.entries, contents.quantized
    attention = output_projections(dict(model.named_modules()))
    for key in (key for name in attention.values() if (key := join(name, "weight")) in quantized):
        note("written in high precision, since loaders cannot quantize MultiheadAttention", key)
        entries[key] = quantized[key].unquantized(torch.bfloat16, master=True)
    if quantized:
        if recipe is not None:
            entries |= {
                key: _again(key, one, recipe, note) for key, one in contents.quantized.items()
            }
        return
    if recipe is None:
        recipe = resolve(default)
        note(f"not quantized, so the {default} recipe is applied", contents.origin)
    for choice in choose(model, ConversionOptions(recipe)):
        if choice.recipe is None or choice.name in attention or choice.name in attention.values():
            continue
        for weight in weights_of(choice.module):
            key = join(choice.name, weight.parameter)
            if isinstance(plain := entries.get(key), Plain):
                entries[key] = as_trained(plain, recipe, None, transposed=weight.transposed)


def _again(key: str, entry: Any, recipe: Recipe, note: Notes) -> Layer | Stack:
    old, new = entry.record, recipe.scheme("weight")
    keep = recipe.delay and old.scheme.kind == new.kind
    statics = {n: getattr(old, n) if keep else None for n in ("static_input", "static_inputs")}
    if entry.master is None:
        if (old.scheme.kind, old.scheme.element) == (new.kind, new.element):
            return entry.noting(**statics)
        note(f"requantized from {old.scheme.kind} to {new.kind}: rounded twice", key)
    weight = entry.unquantized(torch.float32, master=True)
    return as_trained(weight, recipe, None, transposed=old.transposed).noting(**statics)
