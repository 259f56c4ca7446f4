"""Giving a model's modules a file's quantized weights, in place of their own."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from fp8train.checkpoint import rows, saving
from fp8train.checkpoint.contents import (
    BATCH_SIZE,
    Contents,
    Layer,
    Quantized,
    Stack,
    batches,
    compact,
    layout_backend,
    moved,
)
from fp8train.checkpoint.quantizing import saved_recipe
from fp8train.conversion.architectures import unwrapped
from fp8train.conversion.class_swap import own_class
from fp8train.conversion.convert import revert
from fp8train.conversion.converters import converter_for, obstacle, weights_of
from fp8train.conversion.freezing import FrozenWeight, freeze, freeze_attention, freeze_stacks
from fp8train.dtensors import is_dtensor
from fp8train.formats import QuantizedTensor
from fp8train.formats.record import Record
from fp8train.kernels import grouped_layout, layout
from fp8train.modules.base import Fp8Module
from fp8train.modules.frozen_base import FrozenModule
from fp8train.modules.grouped import Fp8GroupedLinear
from fp8train.modules.linear import Fp8Linear
from fp8train.recipes import Recipe


def weights_to_freeze(
    contents: Contents, modules: Mapping[str, Any], static_inputs: bool
) -> dict[str, Quantized]:
    """The quantized weights under all their keys, once their modules are known to take them."""
    entries = {key: contents.entries[contents.tied.get(key, key)] for key in contents.all_keys()}
    found = {key: entry for key, entry in entries.items() if isinstance(entry, Quantized)}
    if not found:
        raise ValueError(f"{contents.origin} has no quantized layer to freeze")
    found = {key: _oriented(entry, *saving.holder(modules, key)) for key, entry in found.items()}
    found = rows.stacks_alike(found)
    for key in found:
        _check_module(contents, key, found, *saving.holder(modules, key))
    _check_attention(contents, found, modules)
    if static_inputs and not any(_static_inputs(entry.record) for entry in found.values()):
        raise ValueError(
            f"{contents.origin} has no static input scales; they come from training with delayed "
            "scaling"
        )
    return found


def _attention_by_layer(modules: Mapping[str, Any]) -> dict[nn.Module, nn.Module]:
    """Each `nn.MultiheadAttention`, by its `out_proj`."""
    found = (one for one in modules.values() if isinstance(one, nn.MultiheadAttention))
    return {unwrapped(one.out_proj): one for one in found}


def _check_attention(
    contents: Contents, found: Mapping[str, Quantized], modules: Mapping[str, Any]
) -> None:
    """Only in our own files does a quantized `out_proj` mean that all projections ran in FP8."""
    owners = _attention_by_layer(modules)
    adapted = {unwrapped(one) for one in modules.values() if unwrapped(one) is not one}
    for key in found:
        layer = modules.get(key)
        if layer in owners:
            owner = owners[layer]
            ready = isinstance(owner, Fp8Module | FrozenModule) or not obstacle(owner)
            # PEFT swaps the weights of attention for merged ones in each call.
            fits = ready and owner not in adapted and contents.format in ("native", "lightning")
        else:
            fits = type(layer) is not NonDynamicallyQuantizableLinear
        if not fits:
            raise ValueError(
                f"{contents.origin}: tensor {key!r} belongs to attention that reads the weight "
                "itself, which cannot be frozen; load without frozen=True"
            )


def _oriented(entry: Any, module: Any, parameter: str) -> Quantized:
    """Where scales are square, only the module says which side of a weight has its inputs."""
    weights = {weight.parameter: weight.transposed for weight in weights_of(module)}
    swapped = weights.get(parameter, entry.record.transposed) != entry.record.transposed
    square = entry.record.scheme.kind in ("tensor", "block")
    return rows.reoriented(entry) if swapped and square else entry


def _check_module(
    contents: Contents, key: str, found: Mapping[str, Quantized], module: Any, parameter: str
) -> None:
    record, where = found[key].record, f"{contents.origin}: tensor {key!r}"
    if module is None:
        raise ValueError(f"{where} has no place in the model")
    cls, weights = own_class(module), {weight.parameter: weight for weight in weights_of(module)}
    converted = isinstance(module, FrozenModule) or "_plain_class" in vars(module)
    known = converted or cls in (Fp8Linear, Fp8GroupedLinear) or converter_for(cls) is not None
    if not known or not (record.groups or list(weights) == ["weight"]) or "forward" in vars(module):
        raise ValueError(
            f"{where} belongs to a {type(module).__name__} with a forward of its own, which "
            "cannot be frozen; load without frozen=True"
        )
    if parameter not in weights:
        raise ValueError(f"{where} has no place in the model")
    if any(map(is_dtensor, module.parameters())):
        raise ValueError(f"{where} belongs to a sharded layer; load without frozen=True")
    weight = weights[parameter]
    if weight.stored_shape != record.stored_shape:
        raise contents.misfit(key, record.stored_shape, weight.stored_shape)
    if weight.transposed != record.transposed:
        raise ValueError(
            f"{where} has its scales along the other side of the matrix than the model multiplies; "
            "load without frozen=True"
        )
    for sibling in (key.removesuffix(parameter) + name for name in weights):
        other = found[sibling].record if sibling in found else None
        if other is None or (other.scheme, other.recipe) != (record.scheme, record.recipe):
            raise ValueError(
                f"{where} and {sibling!r} are not quantized alike, so their module cannot be "
                "frozen; load without frozen=True"
            )
    _recipe(record, module, where)


def _recipe(record: Record, module: nn.Module, where: str = "") -> Recipe:
    name, own = record.recipe.get("name"), getattr(module, "recipe", None)
    if (recipe := saved_recipe(record.recipe)) is not None:
        return recipe
    if isinstance(own, Recipe) and own.name == name:
        return own
    raise ValueError(f"{where} has the unknown recipe {name!r}; convert the model with it first")


def freeze_modules(
    found: Mapping[str, Quantized], modules: Mapping[str, Any], static_inputs: bool
) -> None:
    """`found` is what `weights_to_freeze` returned."""
    by_module: dict[nn.Module, dict[str, str]] = defaultdict(dict)
    for key in found:
        module, parameter = saving.holder(modules, key)
        by_module[module][parameter] = key
    layers: dict[torch.device, dict[str, Layer]] = defaultdict(dict)
    for module, keys in by_module.items():
        device = next(itertools.chain(module.parameters(), module.buffers())).device
        device = torch.device("cpu") if device.type == "meta" else device
        stacks = {}
        for parameter, key in keys.items():
            if isinstance(entry := found[key], Stack):
                stacks[parameter] = _weight(entry, _stacked(entry, device), static_inputs)
            elif isinstance(entry, Layer):
                layers[device][key] = entry
        if stacks:
            freeze_stacks(module, stacks, *_make_plain(module, entry.record))
    for device, entries in layers.items():
        for batch in batches(entries, BATCH_SIZE // 4):
            matrices = _for_gemms(list(batch.values()), device)
            for (key, layer), matrix in zip(batch.items(), matrices, strict=True):
                weight = _weight(layer, matrix, static_inputs)
                freeze(modules[key], weight, *_make_plain(modules[key], layer.record))
    for module in modules.values():
        # The saved model ran these in high precision.
        if isinstance(module, Fp8Module) and "forward" not in module.recipe.high_precision:
            revert(module)
    for last, attention in _attention_by_layer(modules).items():
        if isinstance(last, FrozenModule):
            revert(attention)
            freeze_attention(attention)


def _make_plain(module: nn.Module, record: Record) -> tuple[Recipe, str]:
    """Revert an FP8 module. Returns the recipe and the backend that it is to have once frozen."""
    settings = _recipe(record, module), getattr(module, "backend", "auto")
    if isinstance(module, Fp8Module):
        revert(module)
    return settings


def _for_gemms(layers: list[Layer], device: torch.device) -> list[QuantizedTensor]:
    matrices = [moved(matrix, device) for matrix in compact([layer.read() for layer in layers])]
    return layout.from_compact(matrices, layout_backend(device))


def _stacked(stack: Stack, device: torch.device) -> QuantizedTensor:
    def matrix(index: int) -> QuantizedTensor:
        return _for_gemms([stack.member(index)], device)[0]

    record = stack.record
    return grouped_layout.stack(matrix, record.groups, record.scheme, record.shape, device)


def _static_inputs(record: Record) -> tuple[float, ...] | None:
    return record.static_inputs if record.static_input is None else (record.static_input,)


def _weight(entry: Quantized, values: QuantizedTensor, static_inputs: bool) -> FrozenWeight:
    record, gain = entry.record, None
    if static_inputs and (statics := _static_inputs(record)):
        gain = torch.tensor(statics, dtype=torch.float32, device=values.data.device)
        gain = gain if record.scheme.kind == "nvfp4" else gain.reciprocal()
    return FrozenWeight(values, record, gain)
