"""A live PEFT model's `Contents` as those of its base model, with its LoRA adapters merged."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import Contents, Entry, Layer, Plain, Quantized, Stack
from fp8train.modules.frozen_merging import after_merge, requantize
from fp8train.scaling.scaled_module import join

Read = Callable[[str], Tensor]  # by the key in the adapted model


class _Lora(NamedTuple):
    """One adapter of one of PEFT's layers."""

    layer: Any
    name: str  # the layer's
    adapter: str

    def delta(self, read: Read, shape: tuple[int, ...], index: int | None) -> Tensor:
        """What it adds to a weight of `shape`, or to one matrix of a stack."""
        layer, scaling = self.layer, self.layer.scaling[self.adapter]
        embedding = self.adapter in layer.lora_embedding_A
        key = "lora_embedding_{}.{}" if embedding else "lora_{}.{}.weight"
        a, b = (read(join(self.name, key.format(part, self.adapter))) for part in "AB")
        transposed = embedding or getattr(layer, "fan_in_fan_out", False)
        if hasattr(layer, "parameter_name") and len(shape) == 3:
            # A has the experts' rows one after another, and B has their columns interleaved.
            a, b = a.chunk(shape[0])[index or 0], b[:, index :: shape[0]]
            # PEFT takes a stack for `[experts, in, out]`, unless it has noted otherwise.
            transposed, shape = not getattr(layer, "_did_swap_in_out_features", False), shape[1:]
        with torch.autocast(a.device.type, enabled=False):
            product = b.flatten(1).float() @ a.flatten(1).float() * scaling
        return (product.t() if transposed else product).reshape(shape)

    def bias(self, read: Read) -> Tensor:
        values = read(join(self.name, "lora_B", self.adapter, "bias"))
        return values.float() * self.layer.scaling[self.adapter]


def merged(model: nn.Module, contents: Contents) -> Contents:
    """What `model` computes with, under the names of the model that PEFT wrapped.

    `contents` is from `saving.with_contents(model, ...)`. The model is not changed, and a matrix
    is merged only when it is read: summed in fp32, and then rounded to its own dtype or scheme.
    """
    if "peft" not in sys.modules:
        return contents
    modules = saving.modules_by_weight(saving.unwrap(model))
    loras = {
        key.removesuffix("weight"): _pending(key.removesuffix("weight")[:-1], module)
        for key, module in modules.items()
    }
    names = {key: name for key in contents.all_keys() if (name := _base_name(key, modules))}
    if all(names.get(key) == key for key in contents.all_keys()):
        return contents

    @functools.lru_cache(2)  # all experts of a stack have one A and one B
    def read(key: str) -> Tensor:
        entry = contents.entries[contents.owner(key)]
        return (_unrounded(entry) if isinstance(entry, Quantized) else entry).read()

    out = dataclasses.replace(contents, entries={}, tied={}, versions={})
    unchanged: dict[str, str] = {}  # an entry's key in `contents`, and its first one in `out`
    for key, name in names.items():
        source, (module, parameter) = contents.tied.get(key, key), saving.holder(modules, key)
        entry, own = contents.entries[source], _loras_of(key, loras)
        if own and parameter == "bias" and isinstance(entry, Plain):
            out.entries[name] = _with_biases(entry, own, read)
        elif own:
            out.entries[name] = _with_deltas(entry, own, read, module)
        elif unchanged.setdefault(source, name) == name:
            out.entries[name] = entry
        else:
            out.tied[name] = unchanged[source]
    for name, entry in out.quantized.items():
        if entry.record.tied_to is not None:
            out.entries[name] = entry.noting(tied_to=unchanged.get(entry.record.tied_to))
    return out


def _pending(name: str, module: Any) -> list[_Lora]:
    """The adapters that `module` adds to its base layer's result. Other kinds are refused."""
    from peft import PeftModel
    from peft.tuners.lora import layer as lora
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper

    def refusal(what: str, remedy: str = "call merge_and_unload() first") -> ValueError:
        return ValueError(f"{name or 'the model'!r} {what}, which export cannot merge; {remedy}")

    apart = "save the adapter with its save_pretrained"
    if isinstance(module, PeftModel) and not isinstance(module.base_model, BaseTuner):
        raise refusal("has learned prompts", apart)
    if isinstance(module, BaseTuner) and "model" not in module._modules:
        raise refusal(f"is a {type(module).__name__}", apart)
    if isinstance(module, AuxiliaryTrainingWrapper) and not isinstance(
        module, ModulesToSaveWrapper
    ):
        raise refusal(f"is a {type(module).__name__}")
    if not isinstance(module, BaseTunerLayer):
        return []
    if module.merged and module.disable_adapters:
        raise ValueError(f"{name!r} has adapters both merged and disabled; call unmerge_adapter()")
    if module.merged or module.disable_adapters:
        return []
    kinds = (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d, lora.ParamWrapper)
    layer: Any = module
    base = layer.get_base_layer()
    if type(layer) not in kinds or getattr(base, "groups", 1) != 1:
        raise refusal(f"has an adapter of class {type(layer).__module__}.{type(layer).__name__}")
    held = {*layer.lora_A, *layer.lora_embedding_A}
    adapters = [adapter for adapter in layer.active_adapters if adapter in held]
    for adapter in adapters:
        if adapter in layer.lora_variant:
            raise refusal(f"has a {type(layer.lora_variant[adapter]).__name__}")
        if layer.lora_bias[adapter] and getattr(base, "bias", None) is None:
            raise refusal("has lora_bias=True and no bias of its own", apart)
    return [_Lora(layer, name, adapter) for adapter in adapters]


def _base_name(key: str, modules: Mapping[str, Any]) -> str | None:
    """`key` without the levels that PEFT added, or None if the base model has no use for it."""
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper

    done, rest, kept = "", key, []
    while rest:
        module = modules.get(saving.weight_key(done))
        if isinstance(module, PeftModel | PeftMixedModel):
            step = "base_model"
        elif isinstance(module, BaseTuner):
            step = "model"
        elif isinstance(module, BaseTunerLayer):
            step = "base_layer"
        elif isinstance(module, ModulesToSaveWrapper):
            active = [] if module.disable_adapters else module.active_adapters
            saved = active and all(adapter in module.modules_to_save for adapter in active)
            step = f"modules_to_save.{active[0]}" if saved else "original_module"
        else:
            kept.append(step := rest.partition(".")[0])
        if not f"{rest}.".startswith(f"{step}."):
            return None
        done, rest = join(done, step), rest[len(step) + 1 :]
    return ".".join(kept)


def _loras_of(key: str, loras: Mapping[str, list[_Lora]]) -> list[_Lora]:
    """Those that change a tensor. PEFT nests one layer for each adapted parameter of a module."""
    parameter, found = key.rpartition(".")[2], []
    stem = key.removesuffix(parameter)
    while f".{stem}".endswith(".base_layer."):
        stem = stem.removesuffix("base_layer.")
        for one in loras.get(stem, ()):
            biased = parameter == "bias" and one.layer.lora_bias[one.adapter]
            if biased or parameter == getattr(one.layer, "parameter_name", "weight"):
                found.append(one)
    return found


def _unrounded(entry: Quantized) -> Plain:
    return entry.unquantized(torch.float32, master=True)


def _plus(values: Tensor, delta: Tensor) -> Tensor:
    return values + delta.to(values.device)  # the delta's fp32 widens the sum


def _with_biases(entry: Plain, loras: list[_Lora], read: Read) -> Plain:
    def whole() -> Tensor:
        deltas = (one.bias(read) for one in loras)
        return functools.reduce(_plus, deltas, entry.read()).to(entry.dtype)

    return Plain(entry.dtype, entry.shape, whole)


def _with_deltas(entry: Entry, loras: list[_Lora], read: Read, module: Any) -> Entry:
    base = _unrounded(entry) if isinstance(entry, Quantized) else entry

    def total(index: int | None = None) -> Tensor:
        values = base.read() if index is None or base.part is None else base.part(index)
        deltas = (one.delta(read, base.shape, index) for one in loras)
        return functools.reduce(_plus, deltas, values).to(base.dtype)

    if isinstance(entry, Plain):
        if len(entry.shape) != 3 or not hasattr(loras[0].layer, "parameter_name"):
            return Plain(entry.dtype, entry.shape, total)
        matrices = range(entry.shape[0])
        return Plain(entry.dtype, entry.shape, lambda: torch.stack([*map(total, matrices)]), total)
    record = after_merge(entry.record)

    def master(*index: int) -> Tensor:
        return total(*index).t() if record.transposed else total(*index)

    def rounded(*index: int) -> Any:
        return requantize(master(*index), record, module.recipe, module.backend)

    return (Stack if record.groups else Layer)(record, rounded, master)
