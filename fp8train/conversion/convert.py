"""Turning a model's linear layers into FP8 layers, in place, and back."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fp8train.conversion import converters, diffusion, fusion, shared_inputs
from fp8train.conversion.options import ConversionOptions, Patterns
from fp8train.conversion.report import ConversionReport, build_report
from fp8train.conversion.selection import Choice, choose
from fp8train.distributed import expert_parallel, fsdp
from fp8train.modules.base import Fp8Module, fp8_layers
from fp8train.pickling import pickled_as
from fp8train.recipes import RecipeLike
from fp8train.scaling import changed_defaults, registry, shared_casts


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
    """Make the model's linear layers run in FP8, in place.

    Parameters and state-dict keys do not change. Output heads, adapters, routers and a diffusion
    model's timestep, modulation and final layers are skipped by default. Patterns are globs on
    qualified module names; of two that match, the narrower wins. A layer that already has its
    recipe keeps its history.

    Args:
        model: On any device, `meta` included, and sharded or not.
        recipe: A name ("delayed", "current", "rowwise", "blockwise", "mxfp8" or "nvfp4"), a
            recipe from `fp8train.recipes`, or a mapping of `name` and fields.
        include: Patterns of layers to convert despite a default skip or `min_features`.
        exclude: Patterns of further layers to leave in high precision.
        overrides: Maps patterns to other recipes.
        min_features: Skip layers with fewer inputs or outputs.
        backend: "auto", "reference", "triton" or "cublas".
        fuse: Let recognised norms and gated activations emit FP8 directly.
        tokens: The rows of one batch. The report then estimates each layer's speed-up, and warns
            of a larger step than without FP8 only if that holds for so many.

    Returns:
        A printable report, with `converted`, `skipped`, `fp8_share` and `notes`.

    Raises:
        ValueError, TypeError: An option is wrong, a pattern matches no layer, or no layer would
            be converted. The model is left as it was.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
        >>> fp8train.convert(model, "rowwise", exclude="1").converted
        {'0': 'rowwise'}
    """
    options = recipe, include, exclude, overrides, min_features, backend, fuse, tokens
    return convert_with(model, ConversionOptions(*options))


def convert_with(model: nn.Module, options: ConversionOptions) -> ConversionReport:
    choices = choose(model, options)
    if not any(choice.recipe for choice in choices):
        reasons = sorted({choice.reason for choice in choices})
        why = f"all were skipped ({'; '.join(reasons)})" if choices else "the model has none"
        raise ValueError(f"no linear layer was converted: {why}")

    for choice in choices:
        _apply(choice, options.backend)
        changed_defaults.mark(choice.module, choice.reason in diffusion.REASONS)
    registry.mark_model(model)
    groups = shared_inputs.regroup(model)
    layers = list(fp8_layers(model).values())
    expert_parallel.place(model, layers)
    fsdp.enable(model, layers)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            _set_fast_path(module, allowed=not fp8_layers(module))
    fusions = fusion.fuse(model) if options.fuse else []
    return build_report(model, choices, groups, fusions, options.tokens)


def revert(model: nn.Module) -> None:
    """Undo `convert` on `model`, in place: restore each layer's class, and drop its scale state.

    The weights stay as they are. An `Fp8Linear` that was built by hand becomes an `nn.Linear`.

    Example:
        >>> layer = fp8train.Fp8Linear(16, 16)
        >>> fp8train.revert(layer)
        >>> layer
        Linear(in_features=16, out_features=16, bias=True)
    """
    for layer in fp8_layers(model).values():
        converters.to_plain_class(layer)
    fusion.unfuse(model)
    for module in model.modules():
        registry.unmark_model(module)
        changed_defaults.mark(module, False)
        shared_casts.stop_watching(module)
        if isinstance(module, nn.TransformerEncoderLayer):
            _set_fast_path(module, allowed=True)


def _apply(choice: Choice, backend: str) -> None:
    layer: Any = choice.module
    if choice.recipe is None:
        if isinstance(layer, Fp8Module):
            converters.to_plain_class(layer)
        return
    if isinstance(layer, Fp8Module):
        backend = layer.backend if backend == "auto" else backend
        if (layer.recipe, layer.backend) == (choice.recipe, backend):
            return
    else:
        converters.to_fp8_class(layer)
    layer._configure(choice.recipe, backend, choice.name)


@pickled_as("KeepCallingLinears")
class KeepCallingLinears:
    """Any hook within an encoder layer turns off the eval fast path, which would bypass FP8."""

    def __call__(self, *_: object) -> None:
        pass


def _set_fast_path(layer: nn.TransformerEncoderLayer, allowed: bool) -> None:
    hooks = layer.norm1._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if isinstance(hook, KeepCallingLinears)]:
        del hooks[key]
    if not allowed:
        layer.norm1.register_forward_pre_hook(KeepCallingLinears())
