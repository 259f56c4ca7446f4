"""What an export holds: its tensors, as entries that are not yet read, and its config."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fp8train.checkpoint import rows, saving
from fp8train.checkpoint.contents import Contents, Quantized, Stack
from fp8train.checkpoint.export_options import ExportOptions
from fp8train.checkpoint.huggingface import fitting, folder, names, notices, serving
from fp8train.checkpoint.huggingface.folder import Base
from fp8train.checkpoint.huggingface.quantization_config import config_for, heads_of
from fp8train.checkpoint.huggingface.rearranging import Made
from fp8train.checkpoint.layouts import comfyui, compressed_tensors, deepseek, tensors
from fp8train.checkpoint.requantizing import apply_recipe
from fp8train.conversion import architectures
from fp8train.conversion.converters import weights_of

# The recipes for a source in high precision; neither needs an amax history.
_DEFAULT_RECIPES = {compressed_tensors.NAME: "rowwise", deepseek.NAME: "blockwise"}


class Planner:
    def __init__(self, options: ExportOptions) -> None:
        if options.format == comfyui.NAME:
            raise ValueError("the comfyui format is only for the export of a diffusers model")
        self.format, self.recipe, self.note = options.format, options.recipe, options.note
        self.naming: Callable[[str, str], tensors.Names] = (
            deepseek.tensor_names if self.format == deepseek.NAME else tensors.tensor_names
        )

    def plan(self, source: Contents, base: Base, *, foreign_base: bool = False) -> Contents:
        """The entries under their names on disk. `base.config` becomes the export's."""
        model, quantizing = folder.skeleton(base), self.format != "bf16"
        source, rules = fitting.within(source, model, self.note if quantizing else None)
        state = model.state_dict()
        extra = [key for key in source.all_keys() if key not in state]
        if foreign_base and (
            key := fitting.part_of_larger(extra, dict(model.named_parameters()), model)
        ):
            raise ValueError(
                f"{source.origin}: tensor {key!r} has no place in the base's "
                f"{type(model).__name__}; pass a base whose config fits"
            )
        rules = _rules(source, base, model, foreign_base) if rules is None else rules
        contents = fitting.arrange(source, model, base.config, quantizing, self.note)
        if quantizing:
            contents = self._quantized(contents, model, rules, base.config)
        else:
            contents.entries = {
                k: fitting.in_bf16(k, v, model) for k, v in contents.entries.items()
            }
            contents = _of(contents, names.on_disk(contents, model, rules, self.format, self.note))
        # Loaders decompress MXFP8 and NVFP4 to bf16, and FP8 kernels write 16-bit results.
        dtype = base.config.pop("torch_dtype", base.config.get("dtype"))
        halves = all(not layer.record.scheme.swizzled for layer in contents.layers.values())
        halves = halves and dtype == "float16" and quantizing
        base.config["dtype"] = base.config["torch_dtype"] = "float16" if halves else "bfloat16"
        return contents

    def _quantized(
        self, memory: Contents, model: Any, rules: list[Any] | None, config: dict[str, Any]
    ) -> Contents:
        """Bring the entries to what the format can hold, and say so in `config`."""
        modules, memory.entries = saving.modules_by_weight(model), rows.stacks_alike(memory.entries)
        apply_recipe(memory, model, self.recipe, _DEFAULT_RECIPES[self.format], self.note)
        made = self._on_disk(memory, model, rules, modules)
        for key, entry in memory.quantized.items():
            _check_weight(self.format, key, entry, saving.holder(modules, key)[0])
        disk = _of(memory, made)
        source_of = {key: min(one.sources) for key, one in made.items()}
        stacked = {key for key, entry in memory.entries.items() if len(entry.shape) == 3}
        experts = {
            k: v for k, v in disk.entries.items() if source_of[k] in stacked and len(v.shape) == 2
        }
        fusable = _fusable(model)
        widths = {
            key.removesuffix(".weight"): one.entry.shape[1]
            for key, one in made.items()
            if one.only_renamed and key.endswith(".weight") and source_of[key] in fusable
        }
        serving.keep_servable(disk, widths, experts, self.note)
        if not disk.layers:
            reasons = "".join(f" ({line})" for line in self.note)
            raise ValueError(f"no layer can stay quantized in a server{reasons}; use --format bf16")
        notices.note_limits(disk, self.format, experts, self.note)
        renamed = [k for k, one in made.items() if one.only_renamed and k not in one.sources]
        notices.note_uncast(disk, renamed, self.note)
        config["quantization_config"] = config_for(self.format, disk, made, model)
        return disk

    def _on_disk(
        self, memory: Contents, model: Any, rules: list[Any] | None, modules: Mapping[str, Any]
    ) -> dict[str, Made]:
        """Weights whose scales no loader would find there are dequantized, in `memory` too."""
        made = names.on_disk(memory, model, rules, self.format, self.note)
        if rules is not None and any(isinstance(one.entry, Stack) for one in made.values()):
            # The base had its experts stacked, but only single ones can have scales.
            rules = [*rules, *names.default_rules(model)]
            made = names.on_disk(memory, model, rules, self.format, self.note)
        loader, quantized, reasons = names.Loader(model), memory.quantized, {}
        for key, one in made.items():
            for source in one.sources & quantized.keys():
                if reason := self._why_unloadable(key, one, quantized[source], loader):
                    reasons[source] = reason
        for key in quantized.keys() & heads_of(model):
            if quantized[key].record.scheme.kind == "block":
                reasons[key] = "vLLM loads no output head in blocks"
        for key, entry in quantized.items():
            module, parameter = saving.holder(modules, key)
            if isinstance(module, nn.Embedding):
                reasons[key] = "it is an embedding"
            siblings = [key.removesuffix(parameter) + w.parameter for w in weights_of(module)]
            kinds = {quantized[k].record.scheme if k in quantized else None for k in siblings}
            if len(kinds) > 1 or (key not in reasons and not reasons.keys().isdisjoint(siblings)):
                reasons[key] = "servers need all of a block's experts in one scheme"
            if key in reasons:
                self.note(f"written in high precision, since {reasons[key]}", key)
                memory.entries[key] = fitting.in_bf16(key, entry, model)
        return names.on_disk(memory, model, rules, self.format, self.note) if reasons else made

    def _why_unloadable(
        self, key: str, made: Made, source: Quantized, loader: names.Loader
    ) -> str | None:
        """Why transformers would drop or misplace the scales of the tensor `key` on disk."""
        record, is_matrix = source.record, key.endswith(".weight") and len(made.entry.shape) == 2
        if record.groups:
            apart = is_matrix and not getattr(made.entry, "record", record).transposed
            return None if apart else "this model's folders do not hold its experts one by one"
        if not made.only_renamed or not is_matrix:
            return "this model's folders hold it split, joined or reordered"
        kind, (name,) = record.scheme.kind, made.sources
        pairs = zip(self.naming(key, kind), self.naming(name, kind), strict=True)
        if key != name and not all(loader.finds(*pair) for pair in pairs):
            return "transformers renames it when loading, but not its scales"
        outputs = record.shape[0]
        if self.format == deepseek.NAME and kind == "block" and deepseek.is_misread(outputs):
            return f"transformers would misread the blocks of its {outputs} outputs"
        return None


def _of(contents: Contents, made: Mapping[str, Made]) -> Contents:
    return dataclasses.replace(contents, entries={key: one.entry for key, one in made.items()})


def _rules(source: Contents, base: Base, model: Any, foreign_base: bool) -> list[Any] | None:
    """Those under which the weights were first loaded, where something still shows them."""
    if base.rules is not None:
        return base.rules
    known = folder.tensor_names_in(base.folder) if foreign_base and base.folder else []
    if not foreign_base and source.folder is not None and source.format != "native":
        known = source.all_keys()
    return names.Loader(model).rules_for(known) if known else None


def _fusable(model: nn.Module) -> set[str]:
    """The weights of the linear layers, less heads and routers."""
    modules = dict(model.named_modules())
    linears = (name for name, module in modules.items() if isinstance(module, nn.Linear))
    keys = (saving.weight_key(n) for n in linears if not architectures.is_router(n, modules))
    return set(keys) - heads_of(model)


def _check_weight(format: str, key: str, entry: Quantized, module: nn.Module) -> None:
    """Refuse what transformers would fail on, or load as garbage."""
    scheme, (_, cols) = entry.record.scheme, entry.record.shape
    if not isinstance(module, nn.Linear) and not entry.record.groups:
        problem = f"loaders quantize only nn.Linear, and this is a {type(module).__name__}"
        remedy = "--format bf16"
    elif scheme.element == "e5m2":
        problem, remedy = "loaders read no E5M2 weights", "--recipe rowwise"
    elif format == deepseek.NAME and scheme.kind != "block":
        problem = f"the format holds 128×128 blocks, and this layer's scheme is {scheme.kind}"
        remedy = "--format compressed-tensors, or --recipe blockwise"
    elif scheme.block_cols and cols % scheme.block_cols:
        problem = f"its {cols} inputs are not a multiple of the {scheme.block_cols} in a block"
        remedy = "--format compressed-tensors with --recipe rowwise"
    else:
        return
    raise ValueError(f"tensor {key!r} cannot be exported as {format}: {problem}; use {remedy}")
