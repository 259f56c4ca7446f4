"""Matching a source's tensors with those of the model that its config describes."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import Contents, Entry, Plain, Quantized
from fp8train.checkpoint.huggingface import folder, names
from fp8train.checkpoint.notes import Notes
from fp8train.checkpoint.storage.safetensors_io import F4
from fp8train.conversion.converters import weights_of
from fp8train.modules.frozen_base import FrozenModule

_BLOCK = re.compile(r".*?\.\d+\.")


def within(source: Contents, model: Any, note: Notes | None) -> tuple[Contents, list[Any] | None]:
    """The part of the source that is `model`, under the model's names, and the rules it took."""
    state, identity = model.state_dict(), saving.identities(model)
    shapes = {key: tuple(value.shape) for key, value in state.items()}
    contents, rules = names.in_memory(source, shapes, identity, lambda: model, note)
    missing = names.missing(contents, shapes, identity)
    optional = names.tolerated(model, missing, ()) | set(model._keys_to_ignore_on_save or ())
    if missing := [key for key in missing if key not in optional]:
        adapted = any(".base_layer." in key for key in source.entries)
        advice = "merge its adapters first" if adapted else "pass the base that it was built on"
        raise ValueError(
            f"{source.origin}: tensor {missing[0]!r} of {type(model).__name__} is missing "
            f"({len(missing)} in all); {advice}"
        )
    return contents, rules


def for_model(
    source: Contents, model: nn.Module, state: Mapping[str, Tensor], frozen: bool
) -> tuple[Contents, list[Any] | None, set[str]]:
    """`within`, for any live model. Also gives the keys that transformers lets stay unfilled."""
    skeleton, note = functools.cache(lambda: folder.skeleton_of(model)), Notes()
    identity, modules = saving.identities(model), saving.modules_by_weight(model)
    shapes = _shapes(modules, state)
    contents, rules = names.in_memory(source, shapes, identity, skeleton, note if frozen else None)
    missing = names.missing(contents, shapes, identity)
    extra = [key for key in contents.all_keys() if key not in shapes and key not in state]
    left: set[str] = set()
    if (missing or extra) and skeleton() is not None:
        left = names.tolerated(skeleton(), missing, extra)
        more = [key for key in extra if key not in left]
        # A tensor within one of the model's own blocks shows another architecture.
        blocks = {found[0] for key in shapes if (found := _BLOCK.match(key))}
        foreign = any((found := _BLOCK.match(key)) and found[0] in blocks for key in more)
        if source.folder and not foreign and not part_of_larger(more, shapes, skeleton()):
            for key in more:
                note(f"left out, since {type(model).__name__} has no such tensor", key)
            left.update(extra)
    for key, entry in contents.quantized.items() if frozen else ():
        module = saving.holder(modules, key)[0]
        unknown_stack = entry.record.groups and module is not None and not _takes_stacks(module)
        if unknown_stack or isinstance(module, nn.Embedding):
            note(f"dequantized, since {type(module).__name__} cannot be frozen", key)
            contents.entries[key] = entry.unquantized(torch.float32)
    note.warn(stacklevel=4, prefix=f"{source.origin}: ")
    unfilled = {key for key in missing if key in left and key in state and not state[key].is_meta}
    return contents.without(left), rules, unfilled


def _takes_stacks(module: nn.Module) -> bool:
    return isinstance(module, FrozenModule) or bool(weights_of(module))


def _shapes(
    modules: Mapping[str, nn.Module], state: Mapping[str, Tensor]
) -> dict[str, tuple[int, ...]]:
    """Those of the state, with each frozen weight in place of its buffers."""
    shapes = {key: tuple(value.shape) for key, value in state.items()}
    for own, module in modules.items():
        for name, record in module._records.items() if isinstance(module, FrozenModule) else ():
            key = own.removesuffix("weight") + name
            for buffer in saving.stand_ins(modules, key):
                shapes.pop(buffer, None)
            shapes[key] = record.stored_shape
    return shapes


def part_of_larger(extra: Iterable[str], own: Iterable[str], model: Any) -> str | None:
    """The first of these keys that shows more blocks or biases than the model's `own` do.

    The others, such as those of a further head, can be left out.
    """

    def place(key: str) -> str:
        return re.sub(r"\b\d+\b", "*", key).removesuffix(".bias").removesuffix(".weight")

    places = set(map(place, own))
    found = [key for key in extra if place(key) in places]
    unused = names.tolerated(model, (), found)
    return next((key for key in found if key not in unused), None)


def arrange(
    source: Contents, model: Any, config: dict[str, Any], quantizing: bool, note: Notes
) -> Contents:
    """Each of the model's tensors once, with the model's ties and not the source's."""
    state, identity, keys = model.state_dict(), saving.identities(model), source.all_keys()
    for key in keys:
        if key not in state:
            note(f"left out, since {type(model).__name__} has no such tensor", key)
    ties = defaultdict(list)
    for key in state:
        ties[identity[key]].append(key)
    entries, present = {}, set(keys) - set(model._keys_to_ignore_on_save or ())
    for tied in ties.values():
        # As in `save_pretrained`, the name that stays is the one that the others are tied to.
        tied.sort(key=lambda key: key in model.all_tied_weights_keys)
        held = [key for key in tied if key in present]
        apart = not all(source.agree(held[0], key) for key in held[1:])
        # The flag can be turned off only if this is the model's one tie.
        if apart and len(ties) == len(state) - 1 and config.get("tie_word_embeddings"):
            config["tie_word_embeddings"] = False
            note("not tied in the source, so tie_word_embeddings is off", held[-1])
        for key, name in zip(held if apart else tied[:1], held, strict=False):
            entry = source.entries[source.tied.get(name, name)]
            if len(tied) > 1:
                entry = source.entries[source.owner(name)]
                entry = in_bf16(key, entry, model) if isinstance(entry, Quantized) else entry
            if entry.shape != state[key].shape:
                raise ValueError(
                    f"{source.origin}: tensor {name!r} has shape {list(entry.shape)}, but the "
                    f"config gives {list(state[key].shape)}; pass a base whose config fits"
                )
            entries[key] = entry
        for key in held if len(tied) > 1 and quantizing else ():
            if isinstance(source.entries.get(key), Quantized):
                note("written in high precision, since it is tied", key)
    return Contents(source.origin, source.format, entries)


def in_bf16(key: str, entry: Entry, model: Any) -> Plain:
    if isinstance(entry, Quantized):
        return entry.unquantized(torch.bfloat16, master=True)
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if not entry.dtype.is_floating_point or entry.dtype == F4 or any(name in key for name in exact):
        return entry
    return entry.to(torch.bfloat16)
