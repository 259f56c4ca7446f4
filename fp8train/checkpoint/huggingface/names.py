"""Between a transformers model's tensors in memory and on disk, by transformers' own rules.

The rules rename tensors, and split or join some: experts are stacked in memory, and apart on disk.
`model` is always a skeleton: the rules go by class, and wrappers such as FSDP change that.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from fp8train.checkpoint.contents import Contents, Quantized
from fp8train.checkpoint.huggingface.rearranging import Made, rearrange
from fp8train.checkpoint.layouts import compressed_tensors
from fp8train.checkpoint.notes import Notes


class Loader:
    """What `from_pretrained` does with the names in a file."""

    def __init__(self, model: Any, keys: Iterable[str] | None = None) -> None:
        """`keys` are those of a live model, which may have more modules than its skeleton."""
        from transformers import conversion_mapping, core_model_loading

        self._model, self._core = model, core_model_loading
        self._state = dict.fromkeys(model.state_dict() if keys is None else keys, True)
        self.rules = conversion_mapping.get_model_conversion_mapping(model)
        self._renamings = [rule for rule in self.rules if not hasattr(rule, "operations")]
        self._converters = [rule for rule in self.rules if hasattr(rule, "operations")]
        self._converters += _unstacking_rules(model)

    def finds(self, key: str, target: str) -> bool:
        """Whether a tensor of this name is loaded unchanged into `target`, had the model one."""
        rules, prefix = (self._renamings, self._converters), self._model.base_model_prefix
        return self._core.rename_source_key(key, *rules, prefix, {target: True}) == (target, None)

    def _targets(self, keys: Iterable[str]) -> Iterator[tuple[str, str, str | None]]:
        """Each key that has a place, with the first tensor that it goes into, and its pattern."""
        rename, within = self._core.rename_source_key, (self._model.base_model_prefix, self._state)
        for key in sorted(keys, key=self._core.dot_natural_key):
            target, pattern = rename(key, self._renamings, self._converters, *within)
            if target not in self._state and key in self._state:
                target, pattern = rename(key, [], [], *within)
            if target in self._state:
                yield key, target, pattern

    def rules_for(self, keys: Iterable[str]) -> list[Any]:
        """The rules that a model remembers for saving, once it is loaded from these names."""
        list(self._targets(keys))
        return [rule for rule in self.rules if rule.was_used()]

    def convert(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Tensors that have no place in the model keep their names."""
        by_pattern = {name: rule for rule in self._converters for name in rule.source_patterns}
        rest, loaded, pending = dict(tensors), {}, {}
        for key, target, pattern in self._targets(tensors):
            if target in loaded or (target in pending and pattern is None):
                raise ValueError(f"{key!r} and another tensor are both {target!r}")
            if pattern is None:
                loaded[target] = rest.pop(key)
                continue
            if target not in pending:
                pending[target] = copy.deepcopy(by_pattern[pattern])
            pending[target].add_tensor(target, key, pattern, rest.pop(key))
        for target, rule in pending.items():
            try:
                made = rule.convert(target, model=self._model, config=self._model.config)
            except (AttributeError, RuntimeError, ValueError) as error:
                raise ValueError(f"the parts of {target!r} do not fit together: {error}") from None
            loaded |= {k: v[0] if isinstance(v, list) else v for k, v in made.items()}
        return rest | loaded


def in_memory(
    source: Contents,
    shapes: Mapping[str, tuple[int, ...]],
    identity: Mapping[str, int],
    skeleton: Callable[[], Any],
    note: Notes | None,
) -> tuple[Contents, list[Any] | None]:
    """The part of `source` that is the model with these tensors, and the rules it took, if any.

    If no reading fits, this is the closest. Without a `note`, quantized weights that are split or
    joined are dequantized.
    """

    def misfits(contents: Contents) -> int:
        wrong = (k for k, v in contents.entries.items() if shapes.get(k, v.shape) != v.shape)
        return len([*wrong, *missing(contents, shapes, identity)])

    try:
        part, ambiguity = source.beneath(source.prefix_for(list(shapes))), None
    except ValueError as error:
        part, ambiguity = source, error
    best, rules = part, None
    # A file from an earlier transformers may have both a module's prefix and older names.
    for whole in [source] if part.all_keys() == source.all_keys() else [source, part]:
        if misfits(best) and (model := skeleton()) is not None:
            converted = _converted(whole, loader := Loader(model, shapes), note)
            if misfits(converted) < misfits(best):
                best, rules = converted, loader.rules_for(())
    if ambiguity and misfits(best):
        raise ambiguity
    return best, rules


def missing(contents: Contents, keys: Iterable[str], identity: Mapping[str, int]) -> list[str]:
    """The keys that the contents lack. Folders hold a tied tensor under one of its names only."""
    found = {identity.get(key, key) for key in contents.all_keys()}
    return [key for key in keys if identity.get(key, key) not in found]


def _converted(source: Contents, loader: Loader, note: Notes | None) -> Contents:
    every = {key: source.entries[source.tied.get(key, key)] for key in source.all_keys()}
    try:
        made = rearrange(every, loader.convert, note)
    except ValueError as error:
        raise ValueError(f"{source.origin}: {error}") from None
    new = {next(iter(one.sources)): key for key, one in made.items() if one.only_renamed}
    tied = {new[a]: new[b] for a, b in source.tied.items() if a in new and b in new}
    entries = {key: one.entry for key, one in made.items() if key not in tied}
    for key, entry in entries.items():
        if isinstance(entry, Quantized) and entry.record.tied_to is not None:
            entries[key] = entry.noting(tied_to=new.get(entry.record.tied_to))
    return dataclasses.replace(source, entries=entries, tied=tied)


def on_disk(
    contents: Contents, model: Any, rules: list[Any] | None, format: str, note: Notes
) -> dict[str, Made]:
    """What `save_pretrained` makes of the entries, under these rules or, for None, its defaults."""
    from transformers.core_model_loading import revert_weight_conversion

    # A quantizer adds steps of its own to a model's rules, so the skeleton's stand for them.
    used = set(map(_identity, default_rules(model) if rules is None else rules))
    model._weight_conversions = [rule for rule in Loader(model).rules if _identity(rule) in used]
    if format == compressed_tensors.NAME:
        model._weight_conversions += _unstacking_rules(model)
    return rearrange(contents.entries, lambda state: revert_weight_conversion(model, state), note)


def default_rules(model: Any) -> list[Any]:
    """Those of a model that was not loaded from a folder."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if not isinstance(rule, PrefixChange)]


def _unstacking_rules(model: Any) -> list[Any]:
    """For compressed-tensors, transformers swaps Llama 4's stacked experts for linear layers.

    It has no rule for that, since it never loads such a folder into the stacks.
    """
    from transformers import core_model_loading as core

    if not any(type(module).__name__ == "Llama4TextExperts" for module in model.modules()):
        return []
    return [
        core.WeightConverter(
            [f"feed_forward.experts.*.{part}.weight" for part in parts],
            f"feed_forward.experts.{name}",
            [core.MergeModulelist(0), *joining, core.Transpose(1, 2)],
        )
        for name, parts, joining in (
            ("gate_up_proj", ["gate_proj", "up_proj"], [core.Concatenate(1)]),
            ("down_proj", ["down_proj"], []),
        )
    ]


def _identity(rule: Any) -> tuple[Any, ...]:
    sources = () if hasattr(rule, "operations") else tuple(rule.source_patterns)
    return rule.scope_prefix, sources, tuple(name.rstrip("$") for name in rule.target_patterns)


def tolerated(model: Any, missing: Iterable[str], extra: Iterable[str]) -> set[str]:
    """Those of the keys of which `from_pretrained` says nothing."""
    every = {*missing, *extra}
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(extra))
    model._adjust_missing_and_unexpected_keys(report)
    return every - report.missing_keys - report.unexpected_keys
