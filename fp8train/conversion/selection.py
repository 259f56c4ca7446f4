"""Which layers a conversion takes, with which recipe, and why it leaves the others."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from fp8train.conversion import architectures, converters
from fp8train.conversion.options import ConversionOptions
from fp8train.conversion.patterns import Matcher
from fp8train.modules.base import Fp8Module
from fp8train.recipes import Recipe
from fp8train.scaling.scaled_module import named_modules

EXCLUDED = "excluded"


@dataclass
class Choice:
    name: str
    module: nn.Module
    recipe: Recipe | None  # None: leave it in high precision
    reason: str = ""
    overridden: bool = False  # whether a pattern of `overrides` matches it


def choose(model: nn.Module, options: ConversionOptions) -> list[Choice]:
    """One choice per layer. Of two patterns that match a layer, the narrower wins."""
    modules = named_modules(model, nn.Module)
    layers = {name: found for name in modules if (found := converters.weights_of(modules[name]))}
    if not layers:
        return []
    matcher = Matcher(layers, [(name, w.name) for name in layers for w in layers[name] if w.name])
    included, excluded, overridden = (
        matcher.narrowest(option, getattr(options, option))
        for option in ("include", "exclude", "overrides")
    )
    widths = {name: weights[-1].shape[-2] for name, weights in layers.items()}
    heads = architectures.output_heads(modules, widths)
    choices = []
    for name, weights in layers.items():
        layer, parent = modules[name], modules[name.rpartition(".")[0]]
        converted = isinstance(layer, Fp8Module)
        by_hand = converted and "_plain_class" not in vars(layer)
        reason = "" if converted else converters.obstacle(layer, parent)
        if not reason and name in excluded:
            reason = "" if name in included and included[name][0] <= excluded[name][0] else EXCLUDED
        elif not reason and name not in included and not by_hand:
            # A layer that an earlier call included stays so.
            reason = "" if converted else _default_skip(name, modules, heads)
            if not reason and min(min(w.shape[-2:]) for w in weights) < options.min_features:
                reason = f"narrower than min_features={options.min_features}"
        if name in overridden:
            own = options.overrides[overridden[name][1]]
        elif by_hand and isinstance(layer, Fp8Module):
            own = layer.recipe
        else:
            own = options.recipe
        choices.append(Choice(name, layer, None if reason else own, reason, name in overridden))
    return choices


def _default_skip(name: str, modules: Mapping[str, nn.Module], heads: set[str]) -> str:
    if architectures.within_adapter(name, modules):
        return "adapter"
    if name in heads:
        return "output head"
    return architectures.ROUTER if architectures.is_router(name, modules) else ""
