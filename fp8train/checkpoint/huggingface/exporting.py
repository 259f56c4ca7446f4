"""Writing a folder that transformers and servers load as it is."""

import dataclasses
import re
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import SHARD_SIZE, Contents, Entry, Layer, Plain, Quantized
from fp8train.checkpoint.huggingface import adapters, folder, serving
from fp8train.checkpoint.huggingface.folder import Base
from fp8train.checkpoint.layouts import compressed_tensors, deepseek, tensors
from fp8train.checkpoint.quantizing import quantizing
from fp8train.checkpoint.sources import WEIGHTS, open_source
from fp8train.checkpoint.storage import paths
from fp8train.checkpoint.storage.paths import Location, PathLike
from fp8train.checkpoint.storage.safetensors_io import F4
from fp8train.conversion.options import ConversionOptions
from fp8train.conversion.selection import choose
from fp8train.recipes import Recipe, RecipeLike, resolve

FORMATS = (compressed_tensors.NAME, deepseek.NAME, "bf16")

# The recipes for a source in high precision; neither needs an amax history.
_DEFAULT_RECIPES = {compressed_tensors.NAME: "rowwise", deepseek.NAME: "blockwise"}
_PER_TENSOR = ("delayed", "current")


def export(
    model_or_path: nn.Module | PathLike,
    out_dir: PathLike,
    *,
    format: str = "compressed-tensors",
    base: PathLike | None = None,
    recipe: RecipeLike | None = None,
    force: bool = False,
    shard_size: int = SHARD_SIZE,
) -> None:
    """Write a Hugging Face folder that transformers and servers load as it is.

    Whatever had to change on the way is reported as a warning. If the model holds DTensors, every
    rank must call this.

    Args:
        model_or_path: A transformers model, a module around one, or any path that `load` reads.
        out_dir: The folder to write: a local path or an fsspec URL.
        format: "compressed-tensors", "deepseek" or "bf16".
        base: A folder or a name on the Hub, for the config and tokenizer that the source lacks.
        recipe: Quantizes the weights afresh. By default they keep their scheme.
        force: Whether to replace the model in a folder that is not empty.
        shard_size: The most bytes in one file.

    Raises:
        ValueError: The source is damaged, does not fit the base, or cannot take this format.
        FileExistsError: `out_dir` is not empty, and `force` is false.
        FileNotFoundError: The source or the base does not exist.
        ImportError: transformers is not installed.

    Example:
        checkpoint.export("last.fp8.safetensors", "served", base="HuggingFaceTB/SmolLM2-135M")
    """
    chosen = format.strip().lower().replace("_", "-") if isinstance(format, str) else format
    if chosen not in FORMATS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    if recipe is not None and chosen == "bf16":
        raise ValueError("the bf16 format quantizes nothing, so it takes no recipe")
    own = None if recipe is None else resolve(recipe)
    job = _Export(Location.of(out_dir), chosen, own, force, shard_size)
    if isinstance(model_or_path, nn.Module):
        model = model_or_path
        saving.with_contents(
            model, lambda c: job.run(adapters.merged(model, c), folder.base_of(model, base), base)
        )
    elif base:
        job.run(open_source(model_or_path), None, base)
    else:
        job.run(*folder.open_with_base(model_or_path), None)
    for text, names in job.notes.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warnings.warn(f"{', '.join(names[:3])}{more}: {text}", stacklevel=2)


@dataclasses.dataclass
class _Export:
    out: Location
    format: str
    recipe: Recipe | None
    force: bool
    shard_size: int
    notes: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def note(self, text: str, name: str) -> None:
        self.notes.setdefault(text, []).append(name.removesuffix(".weight"))

    def run(self, source: Contents, base: Base | None, given: PathLike | None) -> None:
        if base is None:
            if not given:
                raise ValueError(
                    f"{source.origin} has no Hugging Face config; pass --base (base=) with the "
                    "folder or the name of the model that it was trained from"
                )
            base = folder.base_in(folder.locate(given))
        folder.check_output(self.out, [*source.files, source.folder, base.folder], self.force)
        model = folder.skeleton(base)
        source = self._within(source, model)
        if given:
            _check_nothing_dropped(source, model)
        contents = self._arrange(source, model, base.config)
        if not base.has_tokenizer:
            self.note("has no tokenizer, since the base has none; see --base", str(self.out))
        if self.format == "bf16":
            contents.entries = {k: _in_bf16(k, v, model) for k, v in contents.entries.items()}
        else:
            base.config["quantization_config"] = self._quantize(contents, model)
        # Loaders decompress MXFP8 and NVFP4 to bf16, and FP8 kernels write 16-bit results.
        dtype = base.config.pop("torch_dtype", base.config.get("dtype"))
        halves = all(not layer.record.scheme.swizzled for layer in contents.layers.values())
        halves = halves and dtype == "float16" and self.format != "bf16"
        base.config["dtype"] = base.config["torch_dtype"] = "float16" if halves else "bfloat16"
        naming = deepseek.tensor_names if self.format == deepseek.NAME else tensors.tensor_names
        folder.write_folder(contents, self.out, base, self.shard_size, naming)

    def _within(self, source: Contents, model: Any) -> Contents:
        """The part of the source that is `model`, under the model's own names."""
        contents = source.beneath(source.prefix_for(list(model.state_dict())))
        identity = saving.identities(model)
        found = {identity.get(key) for key in contents.all_keys()}
        missing = [key for key in model.state_dict() if identity[key] not in found]
        if missing and (home := _pretrained_folder(source)):
            # Only transformers knows the older names that published folders use.
            loaded, info = type(model).from_pretrained(home, output_loading_info=True)
            if not info["missing_keys"]:
                return saving.with_contents(loaded, lambda whole: whole)
        if missing:
            adapted = any(".base_layer." in key for key in source.entries)
            advice = "merge its adapters first" if adapted else "pass the base that it was built on"
            raise ValueError(
                f"{source.origin}: tensor {missing[0]!r} of {type(model).__name__} is missing "
                f"({len(missing)} in all); {advice}"
            )
        return contents

    def _arrange(self, source: Contents, model: Any, config: dict[str, Any]) -> Contents:
        """Each of the model's tensors once, with the model's ties and not the source's."""
        state, identity, keys = model.state_dict(), saving.identities(model), source.all_keys()
        for key in keys:
            if key not in state:
                self.note(f"left out, since {type(model).__name__} has no such tensor", key)
        ties = defaultdict(list)
        for key in state:
            ties[identity[key]].append(key)
        entries, present = {}, set(keys)
        for tied in ties.values():
            held = [key for key in tied if key in present]
            apart = not all(source.agree(held[0], key) for key in held[1:])
            # The flag can be turned off only if this is the model's one tie.
            if apart and len(ties) == len(state) - 1 and config.get("tie_word_embeddings"):
                config["tie_word_embeddings"] = False
                self.note("not tied in the source, so tie_word_embeddings is off", held[-1])
            for key, name in zip(held if apart else tied[:1], held, strict=False):
                entry = source.entries[source.tied.get(name, name)]
                if len(tied) > 1:
                    entry = source.entries[source.owner(name)]
                    entry = _in_bf16(key, entry, model) if isinstance(entry, Quantized) else entry
                if entry.shape != state[key].shape:
                    raise ValueError(
                        f"{source.origin}: tensor {name!r} has shape {list(entry.shape)}, but the "
                        f"config gives {list(state[key].shape)}; pass a base whose config fits"
                    )
                entries[key] = entry
            for key in held if len(tied) > 1 and self.format != "bf16" else ():
                if isinstance(source.entries.get(key), Quantized):
                    self.note("written in high precision, since it is tied", key)
        return Contents(source.origin, source.format, entries)

    def _quantize(self, contents: Contents, model: Any) -> dict[str, Any]:
        """Bring `contents` to what the format can hold, and return its `quantization_config`."""
        _check_no_stacks(contents)
        modules = saving.modules_by_weight(model)
        if self.recipe is not None or not contents.layers:
            self._apply_recipe(contents, model)
        for key, layer in contents.layers.items():
            _check_layer(self.format, key, layer, modules[key])
        serving.keep_servable(contents, self.note)
        records = {k.removesuffix(".weight"): v.record for k, v in contents.layers.items()}
        if not records:
            raise ValueError("no layer can stay quantized in a server; use --format bf16")
        for name, record in records.items():
            kind, per_tensor = record.scheme.kind, record.recipe.get("name") in _PER_TENSOR
            if record.static_input is None and (per_tensor or kind == "nvfp4"):
                how = "stay in high precision" if kind == "nvfp4" else "are dynamic, per token"
                self.note(f"no history gives a static input scale, so activations {how}", name)
        if len({record.scheme.kind for record in records.values()}) > 1:
            self.note(
                "mixes schemes, which transformers loads by default but not with dequantize=True; "
                "--recipe gives all layers one",
                str(self.out),
            )
        linears = (key for key, module in modules.items() if isinstance(module, nn.Linear))
        rest = [name for key in linears if (name := key.removesuffix(".weight")) not in records]
        if self.format == deepseek.NAME:
            return deepseek.config_for(rest)
        return compressed_tensors.config_for(records, rest)

    def _apply_recipe(self, contents: Contents, model: Any) -> None:
        recipe, entries = self.recipe or resolve(_DEFAULT_RECIPES[self.format]), contents.entries
        if self.recipe is None:
            self.note(f"not quantized, so the {recipe.name} recipe is applied", contents.origin)
        if not contents.layers:
            for choice in choose(model, ConversionOptions(recipe)):
                key = saving.weight_key(choice.name)
                if choice.recipe is not None and isinstance(weight := entries.get(key), Plain):
                    entries[key] = quantizing(weight, recipe)
            return
        for key, layer in contents.layers.items():
            old, new = layer.record, recipe.scheme("weight")
            static = old.static_input if recipe.delay and old.scheme.kind == new.kind else None
            if layer.master is None:
                if (old.scheme.kind, old.scheme.element) == (new.kind, new.element):
                    entries[key] = layer.noting(static_input=static)
                    continue
                self.note(f"requantized from {old.scheme.kind} to {new.kind}: rounded twice", key)
            weight = layer.unquantized(torch.float32, master=True)
            entries[key] = quantizing(
                weight, recipe, transposed=old.transposed, static_input=static
            )


def _pretrained_folder(source: Contents) -> str | None:
    """The folder from which transformers would read this very source."""
    home = source.folder
    if source.format != "unquantized" or home is None or not home.is_local:
        return None
    return home.path if source.files[0] in paths.parts(home / WEIGHTS) else None


def _check_nothing_dropped(source: Contents, model: Any) -> None:
    """Refuse a source with more blocks or biases than the base. An extra head may be left out."""

    def place(key: str) -> str:
        return re.sub(r"\b\d+\b", "*", key).removesuffix(".bias").removesuffix(".weight")

    state, unused = model.state_dict(), model._keys_to_ignore_on_load_unexpected or ()
    places = {place(key) for key, _ in model.named_parameters()}
    for key in source.all_keys():
        if key not in state and place(key) in places and not any(re.search(p, key) for p in unused):
            raise ValueError(
                f"{source.origin}: tensor {key!r} has no place in the base's "
                f"{type(model).__name__}; pass a base whose config fits"
            )


def _in_bf16(key: str, entry: Entry, model: Any) -> Plain:
    if isinstance(entry, Quantized):
        return entry.unquantized(torch.bfloat16, master=True)
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if not entry.dtype.is_floating_point or entry.dtype == F4 or any(name in key for name in exact):
        return entry
    return entry.to(torch.bfloat16)


def _check_layer(format: str, key: str, layer: Layer, module: nn.Module) -> None:
    """Refuse what transformers would fail on, or load as garbage."""
    scheme, (rows, cols) = layer.record.scheme, layer.record.shape
    if not isinstance(module, nn.Linear):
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
    elif format == deepseek.NAME and rows % 128:
        problem = f"its {rows} outputs are not a multiple of the 128 in a block"
        remedy = "--format compressed-tensors"
    else:
        return
    raise ValueError(f"tensor {key!r} cannot be exported as {format}: {problem}; use {remedy}")


def _check_no_stacks(contents: Contents) -> None:
    """Unquantized experts are refused too, since servers would take them to be quantized."""
    for key, entry in contents.entries.items():
        if len(entry.shape) == 3 and (isinstance(entry, Quantized) or ".experts." in key):
            raise ValueError(
                f"tensor {key!r} holds stacked experts, which fp8train cannot write in a server's "
                "FP8 layout; use --format bf16"
            )
