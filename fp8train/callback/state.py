"""The callback's part of a trainer's checkpoint: plain containers and CPU tensors only."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from fp8train.modules.base import fp8_weights
from fp8train.scaling.state_dict import fp8_state_dict, load_fp8_state_dict
from fp8train.scaling.state_keys import match_keys


def capture(module: nn.Module) -> dict[str, Any]:
    """The scale state, which carries its own version, and what an export needs of each layer."""
    weights = fp8_weights(module)
    return {
        "scales": {key: tensor.cpu() for key, tensor in fp8_state_dict(module).items()},
        "recipes": _recipes(module),
        "fields": {name: weight.module.recipe.to_dict() for name, weight in weights.items()},
        "transposed": [name for name, weight in weights.items() if weight.transposed],
    }


def restore(module: nn.Module, saved: Mapping[str, Any]) -> str | None:
    """Restore what fits the module's recipes. Returns a warning if they are not the saved ones."""
    dropped = load_fp8_state_dict(module, saved.get("scales", {}), strict=False)
    if not saved:
        return None
    now = _recipes(module)
    before = _renamed(saved.get("recipes", {}), now)
    changes = {
        f"{before.get(name, 'high precision')} to {now.get(name, 'high precision')}"
        for name in {*before, *now}
        # PEFT keeps an `original_module`, unused, beside the copy that it trains.
        if before.get(name) != now.get(name) and "original_module" not in name.split(".")
    }
    if not (changes or dropped):
        return None
    what = f"Layers go from {', '.join(sorted(changes))}" if changes else "Recipe fields differ"
    added = [name for name, w in fp8_weights(module).items() if name not in before and w.shape[2:]]
    if added:
        what += f", among them experts such as {added[0]!r}, which exclude can leave as they were"
    attention = [name for name in now if name not in before and name.endswith("_proj_weight")]
    if attention:
        owner = attention[0].rpartition(".")[0]
        what += f", among them attention such as {owner!r}, which exclude can leave as it was"
    return (
        f"The FP8 recipe is not the checkpoint's. {what}. {_describe(dropped)} "
        "Weights and optimizer state are not affected."
    )


def _recipes(module: nn.Module) -> dict[str, str]:
    return {name: weight.module.recipe.name for name, weight in fp8_weights(module).items()}


def _renamed(saved: Mapping[str, str], live: Iterable[str]) -> dict[str, str]:
    """`saved` under the layers' live names, which a wrapper may have changed."""
    found = match_keys((f"{name}." for name in saved), (f"{name}." for name in live))
    return {
        key.removesuffix("."): recipe
        for name, recipe in saved.items()
        for key in found.get(f"{name}.", [name])
    }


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
