"""Turning a model's linear layers into FP8 layers, in place, and back."""

import copy
from collections.abc import Mapping
from typing import cast

import torch
from torch import nn

from fp8train.kernels import backends
from fp8train.modules import all_gather, fusion, ownership, stepping
from fp8train.modules.classes import derive, own_class, set_own_class
from fp8train.modules.conv1d import TransposedFp8Linear
from fp8train.modules.groups import find_groups, share_input
from fp8train.modules.linear import Fp8Linear, fp8_layers
from fp8train.modules.report import ConversionReport, build_report
from fp8train.modules.selection import Choice, Patterns, choose, is_conv1d
from fp8train.recipes import RecipeLike, resolve

_ATTRIBUTES = ("_recipe", "_backend", "_name", "_casters", "_gemms", "_plain_class", "_has_run")


def convert(
    model: nn.Module,
    recipe: RecipeLike = "delayed",
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    overrides: Mapping[str, RecipeLike] | None = None,
    min_features: int = 0,
    backend: str = "auto",
    fuse: bool = False,
    tokens: int | None = None,
) -> ConversionReport:
    """Make the model's linear layers run in FP8, in place, and return a printable report.

    Output heads, adapters, routers and layers narrower than `min_features` are skipped. `exclude`
    adds to those skips, `include` overrides them, and `overrides` maps patterns to other recipes.
    Patterns are globs on qualified module names; of two that match, the narrower wins. `fuse`
    lets norms and gated activations emit FP8 directly. With `tokens`, the rows of one batch, the
    report estimates each layer's gain.

    Parameters and state-dict keys do not change. A layer that already has its recipe keeps its
    history. On an error the model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides must map patterns to recipes, got {overrides!r}")
    if type(min_features) is not int or min_features < 0:
        raise ValueError(f"min_features must be an integer of 0 or more, got {min_features!r}")
    if tokens is not None and (type(tokens) is not int or tokens < 1):
        raise ValueError(f"tokens must be an integer of 1 or more, got {tokens!r}")
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse must be true or false, got {fuse!r}")
    backend = backends.check_name(backend)
    recipes = {pattern: resolve(value) for pattern, value in (overrides or {}).items()}
    choices = choose(model, resolve(recipe), include, exclude, recipes, min_features)
    if not any(choice.recipe for choice in choices):
        reasons = sorted({choice.reason for choice in choices})
        why = f"all were skipped ({'; '.join(reasons)})" if choices else "the model has none"
        raise ValueError(f"no linear layer was converted: {why}")

    for choice in choices:
        _apply(choice, backend)
    ownership.mark_model(model)
    groups = _regroup(model)
    all_gather.enable(model, list(fp8_layers(model).values()))
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            _set_fast_path(module, allowed=not fp8_layers(module))
    fusions = fusion.fuse(model) if fuse else []
    return build_report(model, choices, groups, fusions, tokens)


def revert(model: nn.Module) -> None:
    """Undo `convert`, in place. An `Fp8Linear` that was built by hand becomes an `nn.Linear`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    fusion.unfuse(model)
    for module in model.modules():
        ownership.unmark_model(module)
        if isinstance(module, Fp8Linear):
            _revert_layer(module)
        elif isinstance(module, nn.TransformerEncoderLayer):
            _set_fast_path(module, allowed=True)


def _apply(choice: Choice, backend: str) -> None:
    layer, recipe = cast(Fp8Linear, choice.module), choice.recipe
    if recipe is None:
        if isinstance(layer, Fp8Linear):
            _revert_layer(layer)
        return
    if isinstance(layer, Fp8Linear):
        backend = layer.backend if backend == "auto" else backend
        if (layer.recipe, layer.backend) == (recipe, backend):
            return
    else:
        plain = own_class(layer)
        set_own_class(layer, derive(TransposedFp8Linear, plain) if is_conv1d(plain) else Fp8Linear)
        layer._plain_class = plain
    layer._configure(recipe, backend, choice.name)


def _revert_layer(layer: Fp8Linear) -> None:
    stepping.untrack(layer)
    all_gather.disable(layer)
    set_own_class(layer, layer.__dict__.get("_plain_class", nn.Linear))
    for name in _ATTRIBUTES:
        layer.__dict__.pop(name, None)


def _regroup(model: nn.Module) -> list[list[str]]:
    """Declare the groups afresh, since members may have come, gone or changed recipe."""
    layers = fp8_layers(model)
    groups = list(find_groups(layers))
    intact = set()
    for names in groups:
        first, *others = (layers[name]._casters["input"] for name in names)
        if first.members == len(names) and all(other is first for other in others):
            intact.update(names)
    for name, layer in layers.items():
        if name not in intact and (shared := layer._casters["input"]).members > 1:
            with torch.inference_mode(False):
                own = layer._casters["input"] = copy.deepcopy(shared)
            own.members, own.observer = 1, shared.observer
    for names in groups:
        share_input([layers[name] for name in names])
    return groups


def _keep_calling_linears(*_: object) -> None:
    """Any hook within an encoder layer turns off the eval fast path, which would bypass FP8."""


def _set_fast_path(layer: nn.TransformerEncoderLayer, allowed: bool) -> None:
    hooks = layer.norm1._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is _keep_calling_linears]:
        del hooks[key]
    if not allowed:
        layer.norm1.register_forward_pre_hook(_keep_calling_linears)
