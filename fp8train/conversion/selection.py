"""Which layers a conversion takes, with which recipe, and why it leaves the others."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from fp8train.conversion import architectures, converters
from fp8train.conversion.options import ConversionOptions
from fp8train.conversion.patterns import Matcher
from fp8train.modules.base import Fp8Module
from fp8train.recipes import Recipe
from fp8train.scaling.scaled_module import join, named_modules

EXCLUDED = "excluded"

Matches = Mapping[str, tuple[int, str]]


@dataclass
class Choice:
    name: str
    module: nn.Module
    recipe: Recipe | None  # None: leave it in high precision
    reason: str = ""
    overridden: bool = False  # whether a pattern of `overrides` matches it
    overruled: str = ""  # a weight that follows its sibling, against its own patterns


def choose(model: nn.Module, options: ConversionOptions) -> list[Choice]:
    """One choice per layer. Of two patterns that match a weight, the narrower wins.

    A layer's weights go together. It is skipped if one is, and takes the narrowest override.
    """
    modules = named_modules(model, nn.Module)
    layers = {name: found for name in modules if (found := converters.weights_of(modules[name]))}
    if not layers:
        return []
    keys = {name: [join(name, w.name) for w in weights] for name, weights in layers.items()}
    matcher = Matcher(key for own in keys.values() for key in own)
    included, excluded, overridden = (
        matcher.narrowest(option, getattr(options, option))
        for option in ("include", "exclude", "overrides")
    )
    widths = {name: weights[-1].shape[-2] for name, weights in layers.items()}
    heads = architectures.output_heads(modules, widths)
    order = {pattern: at for at, pattern in enumerate(options.overrides)}  # the later wins a tie
    choices, least = [], options.min_features
    for name, weights in layers.items():
        layer, parent = modules[name], modules[name.rpartition(".")[0]]
        converted = isinstance(layer, Fp8Module)
        by_hand = converted and "_plain_class" not in vars(layer)
        # The reason where no pattern matches. A layer that an earlier call included stays so.
        default = "" if converted else _default_skip(name, modules, heads)
        if not (default or by_hand) and min(min(w.shape[-2:]) for w in weights) < least:
            default = f"narrower than min_features={least}"
        obstacle = "" if converted else converters.obstacle(layer, parent)
        reasons = {key: obstacle or _reason(key, included, excluded, default) for key in keys[name]}
        reason = max(reasons.values(), key=bool)

        own = layer.recipe if by_hand and isinstance(layer, Fp8Module) else options.recipe
        matches = {key: overridden[key] for key in keys[name] if key in overridden}
        wanted = {key: options.overrides[pattern] for key, (_, pattern) in matches.items()}
        best = min(matches.values(), key=lambda match: (match[0], -order[match[1]]), default=None)
        recipe = own if best is None else options.overrides[best[1]]
        overruled = (
            key
            for key in keys[name]
            if not reasons[key] and (reason or wanted.get(key, own) != recipe)
        )
        chosen = None if reason else recipe
        choices.append(Choice(name, layer, chosen, reason, bool(matches), next(overruled, "")))
    return choices


def _reason(key: str, included: Matches, excluded: Matches, default: str) -> str:
    if key in excluded:
        return "" if key in included and included[key][0] <= excluded[key][0] else EXCLUDED
    return "" if key in included else default


def _default_skip(name: str, modules: Mapping[str, nn.Module], heads: set[str]) -> str:
    if architectures.within_adapter(name, modules):
        return "adapter"
    if name in heads:
        return "output head"
    return architectures.ROUTER if architectures.is_router(name, modules) else ""
