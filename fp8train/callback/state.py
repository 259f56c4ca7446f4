"""The callback's part of a Lightning checkpoint: plain containers and CPU tensors only."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import nn

from fp8train.modules import fp8_state_dict, load_fp8_state_dict
from fp8train.modules.linear import fp8_layers


def capture(module: nn.Module) -> dict[str, Any]:
    """The scale state, which carries its own version, and what an export needs of each layer."""
    layers = fp8_layers(module)
    return {
        "scales": {key: tensor.cpu() for key, tensor in fp8_state_dict(module).items()},
        "recipes": _recipes(module),
        "fields": {name: layer.recipe.to_dict() for name, layer in layers.items()},
        "transposed": [name for name, layer in layers.items() if hasattr(layer, "nf")],
    }


def restore(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """Restore what fits the module's recipes, and say what does not."""
    dropped = load_fp8_state_dict(module, saved.get("scales", {}), strict=False)
    if not saved:
        rank_zero_info("fp8train: the checkpoint has no FP8 state, so scales start afresh.")
        return
    before, now = saved.get("recipes", {}), _recipes(module)
    changes = {
        f"{before.get(name, 'high precision')} to {now.get(name, 'high precision')}"
        for name in {*before, *now}
        if before.get(name) != now.get(name)
    }
    if changes or dropped:
        what = f"Layers go from {', '.join(sorted(changes))}" if changes else "Recipe fields differ"
        rank_zero_warn(
            f"The FP8 recipe is not the checkpoint's. {what}. {_describe(dropped)} "
            "Weights and optimizer state are not affected."
        )


def _recipes(module: nn.Module) -> dict[str, str]:
    return {name: layer.recipe.name for name, layer in fp8_layers(module).items()}


def _describe(dropped: Iterable[str]) -> str:
    """Keys end in `<role>.<element>.history` or `<role>.counter`."""
    keys = list(dropped)
    owners = {
        "amax histories": [key.rsplit(".", 2)[0] for key in keys if key.endswith(".history")],
        "rounding counters": [key.rsplit(".", 1)[0] for key in keys if key.endswith(".counter")],
    }
    parts = [
        f"{len(names)} {kind} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
        for kind, names in owners.items()
        if names
    ]
    return f"Dropped: {' and '.join(parts)}." if parts else "No saved state is dropped."
