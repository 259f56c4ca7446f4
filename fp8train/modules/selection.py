"""Which linear layers a conversion takes, with which recipe, and why it leaves the others."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fp8train.formats.elements import FLOAT_DTYPES
from fp8train.modules.classes import forward_is_replaced, own_class
from fp8train.modules.linear import Fp8Linear, plain_name
from fp8train.modules.matmuls import FROZEN, ROUTER, is_router
from fp8train.recipes import Recipe

Patterns = str | Iterable[str] | None

EXCLUDED = "excluded"

_HEADS = {"head", "classifier", "cls", "score", "logits", "embed_out", "output_layer", "qa_outputs"}
# Names that mean the head only on the model's last linear layer.
_LAST_LAYER_HEADS = {"output", "out", "fc", "decoder", "proj_out"}
_PEFT_SUFFIX = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)$")


@dataclass
class Choice:
    name: str
    module: nn.Module
    recipe: Recipe | None  # None: leave it in high precision
    reason: str = ""
    overridden: bool = False  # whether a pattern of `overrides` matches it


def is_conv1d(cls: type) -> bool:
    """GPT-2's linear layer, whose weight is stored transposed."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def features(module: nn.Module) -> tuple[int, int]:
    """`(in_features, out_features)`."""
    names = ("in_features", "out_features") if isinstance(module, nn.Linear) else ("nx", "nf")
    return getattr(module, names[0]), getattr(module, names[1])


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Modules by their plain names. A wrapper yields to the module that it wraps."""
    return {plain_name(name): module for name, module in model.named_modules()}


def choose(
    model: nn.Module,
    recipe: Recipe,
    include: Patterns,
    exclude: Patterns,
    overrides: Mapping[str, Recipe],
    min_features: int,
) -> list[Choice]:
    """One choice per linear layer. Of two patterns that match a layer, the narrower wins."""
    modules = named_modules(model)
    layers = {
        name: module
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Fp8Linear) or is_conv1d(own_class(module))
    }
    if not layers:
        return []
    included, excluded, overridden = (
        _matches(option, patterns, layers)
        for option, patterns in (
            ("include", include),
            ("exclude", exclude),
            ("overrides", overrides),
        )
    )
    heads = _heads(modules, layers)
    choices = []
    for name, layer in layers.items():
        converted = isinstance(layer, Fp8Linear)
        by_hand = converted and "_plain_class" not in layer.__dict__
        reason = "" if converted else _obstacle(layer, modules[name.rpartition(".")[0]])
        if not reason and name in excluded:
            reason = "" if name in included and included[name][0] <= excluded[name][0] else EXCLUDED
        elif not reason and name not in included and not by_hand:
            # A layer that an earlier call included stays so.
            reason = "" if converted else _default_skip(name, modules, heads)
            if not reason and min(features(layer)) < min_features:
                reason = f"narrower than min_features={min_features}"
        if name in overridden:
            own = overrides[overridden[name][1]]
        elif by_hand and isinstance(layer, Fp8Linear):
            own = layer.recipe
        else:
            own = recipe
        choices.append(Choice(name, layer, None if reason else own, reason, name in overridden))
    return choices


def _matches(
    option: str, patterns: Patterns, layers: Mapping[str, nn.Module]
) -> dict[str, tuple[int, str]]:
    """For each matched layer, its narrowest pattern and the number of layers that one matches."""
    listed = [patterns] if isinstance(patterns, str) else [] if patterns is None else patterns
    if not isinstance(listed, Iterable):
        raise TypeError(f"{option} takes glob patterns, got {patterns!r}")
    best: dict[str, tuple[int, str]] = {}
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{option} takes glob patterns as strings, got {pattern!r}")
        names = [name for name in layers if _covers(pattern, name)]
        if not names:
            wider = f"*.{pattern}"
            hint = f"; did you mean {wider!r}?" if any(_covers(wider, n) for n in layers) else ""
            raise ValueError(
                f"{option} pattern {pattern!r} matches no linear layer. Patterns match whole "
                f"qualified names, such as {', '.join(map(repr, list(layers)[:4]))}{hint}"
            )
        for name in names:
            if name not in best or len(names) <= best[name][0]:
                best[name] = len(names), pattern
    return best


def _covers(pattern: str, name: str) -> bool:
    """A pattern covers the modules that it matches and, adapters apart, all beneath them."""
    parts = name.split(".")
    first = next((i for i, part in enumerate(parts) if _is_adapter(part)), 0)
    prefixes = (".".join(parts[: end + 1]) for end in range(first, len(parts)))
    return any(fnmatch.fnmatchcase(prefix, pattern) for prefix in prefixes)


def _is_adapter(part: str) -> bool:
    return part.startswith("lora_") or "adapter" in part


def _obstacle(layer: nn.Module, parent: nn.Module) -> str:
    """Why the layer cannot be converted, whatever the patterns say."""
    cls = own_class(layer)
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention never calls it"
    if hasattr(layer, "quantized_weight"):
        return FROZEN
    if cls is not nn.Linear and not is_conv1d(cls):
        return f"{cls.__name__} is a subclass of nn.Linear"
    if forward_is_replaced(layer):
        return "its forward was replaced"
    for parameter in layer.parameters():
        if parameter.dtype not in FLOAT_DTYPES:
            return f"its parameters are {parameter.dtype}"
        local = getattr(parameter, "_local_tensor", parameter)  # of a DTensor
        if is_traceable_wrapper_subclass(local):
            return f"its parameters are of type {type(local).__name__}"
    return ""


def _within_adapter(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """PEFT wraps a layer as `base_layer`, and all that it puts beside that is the adapter."""
    parts = name.split(".")
    return any(
        _is_adapter(part)
        or (part != "base_layer" and "base_layer" in modules[".".join(parts[:depth])]._modules)
        for depth, part in enumerate(parts)
    )


def _default_skip(name: str, modules: Mapping[str, nn.Module], heads: set[str]) -> str:
    if _within_adapter(name, modules):
        return "adapter"
    if name in heads:
        return "output head"
    return ROUTER if is_router(name, modules) else ""


def _heads(modules: Mapping[str, nn.Module], layers: Mapping[str, nn.Module]) -> set[str]:
    """Layers that are named as heads, tied to an embedding, or last and as wide as a vocabulary."""
    embeddings = [module for module in modules.values() if isinstance(module, nn.Embedding)]
    tied = {id(parameter) for module in embeddings for parameter in module.parameters()}
    # Each layer under the name that it had before PEFT wrapped it.
    own = {
        name: _PEFT_SUFFIX.sub("", name).split(".")
        for name in layers
        if not _within_adapter(name, modules)
    }
    heads = {
        name
        for name, parts in own.items()
        if any(part in _HEADS or part == "lm_head" for part in parts)
        or parts[-1].endswith("_head")
        or any(id(parameter) in tied for parameter in layers[name].parameters())
    }
    if len(own) > 1 and not heads:
        name, parts = list(own.items())[-1]
        layer = layers[name]
        named = parts[-1] in _LAST_LAYER_HEADS and not any(part.isdigit() for part in parts)
        if named or any(features(layer)[1] == module.num_embeddings for module in embeddings):
            heads.add(name)
    return heads
