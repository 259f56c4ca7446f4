"""Which layers a conversion takes, with which recipe, and why it leaves the others."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn

from fp8train.conversion import architectures, converters, diffusion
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
    skips = dict.fromkeys(heads, "output head") | diffusion.default_skips(layers, modules)
    choices, least = {}, options.min_features
    for unit in _units(layers, modules):
        layer, reasons = modules[unit[0]], dict[str, str]()
        by_hand = isinstance(layer, Fp8Module) and "_plain_class" not in vars(layer)
        obstacles = (
            converters.obstacle(modules[name], in_attention=len(unit) > 1)
            for name in unit
            if not isinstance(modules[name], Fp8Module)
        )
        obstacle = next(filter(None, obstacles), "")
        # The reason where no pattern matches. A layer that an earlier call included stays so.
        default = "" if isinstance(layer, Fp8Module) else _default_skip(unit[0], modules, skips)
        narrowest = min(min(w.shape[-2:]) for name in unit for w in layers[name])
        if not (default or by_hand) and narrowest < least:
            default = f"narrower than min_features={least}"
        for key in (key for name in unit for key in keys[name]):
            reasons[key] = obstacle or _reason(key, included, excluded, default)
        reason = max(reasons.values(), key=bool)

        own = layer.recipe if by_hand and isinstance(layer, Fp8Module) else options.recipe
        matches = {key: overridden[key] for key in reasons if key in overridden}
        wanted = {key: options.overrides[pattern] for key, (_, pattern) in matches.items()}
        best = min(matches.values(), key=lambda match: (match[0], -order[match[1]]), default=None)
        recipe = own if best is None else options.overrides[best[1]]
        overruled = (
            key
            for key in reasons
            if not reasons[key] and (reason or wanted.get(key, own) != recipe)
        )
        chosen = None if reason else recipe
        for name in unit:
            first = next(overruled, "") if name == unit[0] else ""
            choices[name] = Choice(name, modules[name], chosen, reason, bool(matches), first)
    return [choices[name] for name in layers]


def _units(layers: Collection[str], modules: Mapping[str, nn.Module]) -> list[list[str]]:
    """What converts as one. Only converted attention calls its `out_proj`, so they go together."""
    lasts = {k: v for k, v in architectures.output_projections(modules).items() if v in layers}
    within = set(lasts.values())
    return [
        [name, lasts[name]] if name in lasts else [name] for name in layers if name not in within
    ]


def _reason(key: str, included: Matches, excluded: Matches, default: str) -> str:
    if key in excluded:
        return "" if key in included and included[key][0] <= excluded[key][0] else EXCLUDED
    return "" if key in included else default


def _default_skip(name: str, modules: Mapping[str, nn.Module], skips: Mapping[str, str]) -> str:
    if architectures.within_adapter(name, modules):
        return "adapter"
    if name in skips:
        return skips[name]
    return architectures.ROUTER if architectures.is_router(name, modules) else ""
