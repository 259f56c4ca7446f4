"""Bringing a model's entries to the names, the joined layers and the schemes that ComfyUI has."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fp8train.checkpoint import rows, saving
from fp8train.checkpoint.contents import Contents, Layer, Plain
from fp8train.checkpoint.diffusers.comfyui_names import Architecture
from fp8train.checkpoint.quantizing import quantizing
from fp8train.conversion.options import ConversionOptions
from fp8train.conversion.selection import choose
from fp8train.recipes import CurrentScaling, Recipe

Note = Callable[[str, str], None]  # what happened, and to which layer

_KINDS = ("tensor", "mxfp8", "nvfp4")
_REMEDY = "ComfyUI has per-tensor scales, MXFP8 and NVFP4; use --recipe current, mxfp8 or nvfp4"


def apply_recipe(contents: Contents, model: nn.Module, recipe: Recipe | None, note: Note) -> None:
    """Quantize a source in high precision, or the quantized layers of another with `recipe`."""
    entries, layers = contents.entries, contents.layers
    if recipe is None and not layers:
        recipe = CurrentScaling()
        note(f"not quantized, so the {recipe.name} recipe is applied", contents.origin)
    if recipe is None:
        return
    new = recipe.scheme("weight")
    if new.kind not in _KINDS:
        raise ValueError(f"the {recipe.name} recipe cannot be exported as comfyui: {_REMEDY}")
    for choice in () if layers else choose(model, ConversionOptions(recipe)):
        key = saving.weight_key(choice.name)
        if choice.recipe is not None and isinstance(weight := entries.get(key), Plain):
            entries[key] = quantizing(weight, recipe)
    for key, layer in layers.items():
        old = layer.record.scheme
        static = layer.record.static_input if recipe.delay and old.kind == new.kind else None
        if layer.master is None and (old.kind, old.element) == (new.kind, new.element):
            entries[key] = layer.noting(static_input=static)
            continue
        if layer.master is None:
            note(f"requantized from {old.kind} to {new.kind}: rounded twice", key)
        entries[key] = quantizing(rows.as_plain(layer), recipe, static_input=static)


def arrange(
    contents: Contents, architecture: Architecture, config: Mapping[str, Any], note: Note
) -> dict[str, rows.Matrix]:
    """The entries of ComfyUI's file, by its keys."""
    for key, layer in contents.layers.items():
        if (kind := layer.record.scheme.kind) not in _KINDS:
            raise ValueError(f"tensor {key!r} has a scale per {kind}, but {_REMEDY}")
    entries: dict[str, rows.Matrix] = {}
    for key, sources in architecture.sources(contents.entries).items():
        parts: list[Any] = [contents.entries[source] for source in sources]
        entry = parts[0] if len(parts) == 1 else _joined(key, parts, note)
        if key.rpartition(".")[0] in architecture.swapped:
            entry = _swapped(entry)
        if isinstance(entry, Layer):
            entry = _loadable(key, entry, key in architecture.measured, note)
        entries[key] = entry
    for setting, marker in architecture.markers.items():
        if config.get(setting):
            entries[marker] = Plain(torch.float32, (0,), lambda: torch.empty(0, device="cpu"))
    return entries


def _joined(key: str, parts: list[Any], note: Note) -> rows.Matrix:
    """The parts one below the other, under one tensor-wide scale."""
    layers = [part for part in parts if isinstance(part, Layer)]
    if not layers:
        dtype, shape = parts[0].dtype, (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return Plain(dtype, shape, lambda: torch.cat([part.read() for part in parts]).to(dtype))
    kinds = {part.record.scheme.kind if isinstance(part, Layer) else None for part in parts}
    shared = rows.share_global_gain(dict(enumerate(layers))) if kinds == {"nvfp4"} else {}
    joined = rows.join([shared.get(index, part) for index, part in enumerate(parts)])
    rescaled = kinds == {"tensor"} and not (
        isinstance(joined, Layer) and joined.record.scheme.kind == "tensor"
    )
    if rescaled:
        static = rows.widest_input(layers)
        joined = quantizing(rows.as_plain(joined), CurrentScaling(), static_input=static)
    if isinstance(joined, Plain):
        note("written in high precision, since ComfyUI joins layers whose schemes differ", key)
        return joined.to(torch.bfloat16)
    if (shared or rescaled) and any(layer.master is None for layer in layers):
        note("requantized under one scale, since ComfyUI joins layers: rounded twice", key)
    return joined


def _swapped(entry: rows.Matrix) -> rows.Matrix:
    half = entry.shape[0] // 2
    if isinstance(entry, Layer):
        return rows.take(entry, torch.arange(2 * half, device="cpu").roll(half))
    return Plain(entry.dtype, entry.shape, lambda: entry.read().roll(half, 0))


def _loadable(key: str, layer: Layer, measured: bool, note: Note) -> rows.Matrix:
    scheme = layer.record.scheme
    if scheme.swizzled and any(size % scheme.block_cols for size in layer.shape):
        reason = f"its sides are not multiples of {scheme.block_cols}"
    elif scheme.kind == "nvfp4" and measured:
        reason = "ComfyUI would take its packed width for the model's"
    else:
        if scheme.kind == "tensor" and layer.record.static_input is None:
            note("no history gives a static input scale, so inputs stay in high precision", key)
        return layer
    note(f"written in high precision, since {reason}", key)
    return layer.unquantized(torch.bfloat16, master=True)
