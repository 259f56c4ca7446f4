"""Matching a source's tensors with those of the model that its config describes."""

import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import Contents, Entry, Note, Plain, Quantized
from fp8train.checkpoint.huggingface import folder, names
from fp8train.checkpoint.storage.safetensors_io import F4
from fp8train.modules.frozen_base import FrozenModule


def within(source: Contents, model: Any, note: Note | None) -> tuple[Contents, list[Any] | None]:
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
    skeleton, notes = functools.cache(lambda: folder.skeleton_of(model)), defaultdict(list)
    identity, shapes = saving.identities(model), _shapes(model, state)
    note = (lambda text, key: notes[text].append(key)) if frozen else None
    contents, rules = names.in_memory(source, shapes, identity, skeleton, note)
    missing = names.missing(contents, shapes, identity)
    extra = [key for key in contents.all_keys() if key not in shapes and key not in state]
    if (missing or extra) and skeleton() is not None:
        left = names.tolerated(skeleton(), missing, extra)
        more = [key for key in extra if key not in left]
        if more and source.folder is not None and not part_of_larger(more, skeleton()):
            notes[f"left out, since {type(model).__name__} has no such tensor"] = more
            left.update(more)
        contents = contents.without(left)
        missing = [
            key for key in missing if key in left and key in state and not state[key].is_meta
        ]
    else:
        missing = []
    for text, keys in notes.items():
        warnings.warn(f"{source.origin}: {abridged(keys)}: {text}", stacklevel=4)
    return contents, rules, set(missing)


def _shapes(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Those of the state, with each frozen weight in place of its buffers."""
    shapes = {key: tuple(value.shape) for key, value in state.items()}
    modules = saving.modules_by_weight(model)
    for own, module in modules.items():
        for name, record in module._records.items() if isinstance(module, FrozenModule) else ():
            key = own.removesuffix("weight") + name
            for buffer in saving.stand_ins(modules, key):
                shapes.pop(buffer, None)
            shapes[key] = record.stored_shape
    return shapes


def abridged(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def part_of_larger(extra: Iterable[str], model: Any) -> str | None:
    """The first of these keys that shows more blocks or biases than `model` has.

    The others, such as those of a further head, can be left out.
    """

    def place(key: str) -> str:
        return re.sub(r"\b\d+\b", "*", key).removesuffix(".bias").removesuffix(".weight")

    places = {place(key) for key, _ in model.named_parameters()}
    found = [key for key in extra if place(key) in places]
    unused = names.tolerated(model, (), found)
    return next((key for key in found if key not in unused), None)


def arrange(
    source: Contents, model: Any, config: dict[str, Any], quantizing: bool, note: Note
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
