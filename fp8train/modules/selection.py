"""Which linear layers a conversion takes, with which recipe, and why it leaves the others."""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from fp8train.formats.elements import FLOAT_DTYPES
from fp8train.modules.classes import own_class
from fp8train.modules.linear import Fp8Linear, plain_name
from fp8train.recipes import Recipe

Patterns = str | Iterable[str] | None

EXCLUDED = "excluded"

_HEADS = {"head", "classifier", "cls", "score", "logits", "embed_out", "output_layer", "qa_outputs"}
# Names that mean the head only on the model's last linear layer.
_LAST_LAYER_HEADS = {"output", "out", "fc", "decoder"}


@dataclass
class Choice:
    name: str
    module: nn.Module
    recipe: Recipe | None  # None: leave it in high precision
    reason: str = ""


def is_conv1d(cls: type) -> bool:
    """GPT-2's linear layer, whose weight is stored transposed."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def features(module: nn.Module) -> tuple[int, int]:
    """`(in_features, out_features)`."""
    names = ("in_features", "out_features") if isinstance(module, nn.Linear) else ("nx", "nf")
    return getattr(module, names[0]), getattr(module, names[1])


def choose(
    model: nn.Module,
    recipe: Recipe,
    include: Patterns,
    exclude: Patterns,
    overrides: Mapping[str, Recipe],
    min_features: int,
) -> list[Choice]:
    """One choice per linear layer. Of two patterns that match a layer, the narrower wins."""
    modules = {plain_name(name): module for name, module in model.named_modules()}
    layers = {
        name: module
        for name, module in modules.items()
        if isinstance(module, nn.Linear) or is_conv1d(own_class(module))
    }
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
        parent = modules[name.rpartition(".")[0]]
        reason = _obstacle(layer, parent)
        if not reason and name in excluded:
            reason = "" if name in included and included[name][0] <= excluded[name][0] else EXCLUDED
        elif not reason and name not in included and not isinstance(layer, Fp8Linear):
            reason = _default_skip(name, layer, parent, heads, min_features)
        if name in overridden:
            own = overrides[overridden[name][1]]
        elif isinstance(layer, Fp8Linear) and not hasattr(layer, "_plain_class"):
            own = layer.recipe  # built by hand
        else:
            own = recipe
        choices.append(Choice(name, layer, None if reason else own, reason))
    return choices


def _matches(
    option: str, patterns: Patterns, layers: Mapping[str, nn.Module]
) -> dict[str, tuple[int, str]]:
    """For each matched layer, its narrowest pattern and the number of layers that one matches."""
    listed = [patterns] if isinstance(patterns, str) else patterns or []
    if not isinstance(listed, Iterable):
        raise TypeError(f"{option} takes glob patterns, got {patterns!r}")
    best: dict[str, tuple[int, str]] = {}
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{option} takes glob patterns as strings, got {pattern!r}")
        names = [name for name in layers if _covers(pattern, name)]
        if not names:
            raise ValueError(
                f"{option} pattern {pattern!r} matches no linear layer. Patterns match whole "
                f"qualified names, such as {', '.join(map(repr, list(layers)[:4]))}"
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
    if isinstance(layer, Fp8Linear):
        return ""
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention never calls it"
    if cls is not nn.Linear and not is_conv1d(cls):
        return f"{cls.__name__} is a subclass of nn.Linear"
    if "forward" in layer.__dict__:
        return "its forward was replaced"
    for parameter in layer.parameters():
        if parameter.dtype not in FLOAT_DTYPES:
            return f"its parameters are {parameter.dtype}"
    return ""


def _default_skip(
    name: str, layer: nn.Module, parent: nn.Module, heads: set[str], min_features: int
) -> str:
    parts = name.split(".")
    if any(_is_adapter(part) for part in parts):
        return "adapter"
    if name in heads:
        return "output head"
    if any("router" in part for part in parts) or (
        parts[-1].endswith("gate") and hasattr(parent, "experts")
    ):
        return "mixture-of-experts router"
    if min(features(layer)) < min_features:
        return f"narrower than min_features={min_features}"
    return ""


def _heads(modules: Mapping[str, nn.Module], layers: Mapping[str, nn.Module]) -> set[str]:
    """Layers that are named as heads, tied to an embedding, or last and as wide as a vocabulary."""
    embeddings = [module for module in modules.values() if isinstance(module, nn.Embedding)]
    tied = {id(parameter) for module in embeddings for parameter in module.parameters()}
    heads = {
        name
        for name, layer in layers.items()
        if any(part in _HEADS or part == "lm_head" for part in name.split("."))
        or name.endswith("_head")
        or any(id(parameter) in tied for parameter in layer.parameters())
    }
    if len(layers) > 1 and not heads:
        name, layer = list(layers.items())[-1]
        parts = name.split(".")
        named = parts[-1] in _LAST_LAYER_HEADS and not any(part.isdigit() for part in parts)
        if named or any(features(layer)[1] == module.num_embeddings for module in embeddings):
            heads.add(name)
    return heads
