"""Scale state from when `convert` took no attention, and all layers of a diffusion model."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping

from torch import nn

from fp8train.scaling.scaled_module import ScaledModule, named_modules
from fp8train.scaling.state_keys import match_keys

_MARK = "_fp8_once_converted"
_AFTER_LAYER = re.compile(r"(input|weight|grad)\.(counter|\w+\.(gain|pending|history))$")


def mark(layer: nn.Module, once_converted: bool) -> None:
    """Say whether the layer is skipped by a default that the first release did not have."""
    if once_converted:
        vars(layer)[_MARK] = True
    else:
        vars(layer).pop(_MARK, None)


def excused_keys(model: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """The name of a marked layer for each saved key of one. Even a strict load drops these."""
    layers = {key: _AFTER_LAYER.sub("", key) for key in keys}
    marked = (
        f"{name}." for name, one in named_modules(model, nn.Module).items() if _MARK in vars(one)
    )
    found = match_keys(dict.fromkeys(layers.values()), marked)
    return {key: found[layer][0][:-1] for key, layer in layers.items() if found.get(layer)}


def warn(model: nn.Module, excused: Mapping[str, str], restored: Collection[str]) -> None:
    """Say what runs otherwise than it did. `restored` has the model's keys that get saved state."""

    def is_saved(name: str) -> bool:
        return any(key.startswith(f"{name}.".lstrip(".")) for key in restored)

    if first := next(iter(excused.values()), None):
        warnings.warn(
            f"The saved run had timestep, modulation or final layers such as {first!r} in FP8. "
            "convert now leaves them in high precision, so their scale state is dropped; name "
            "them in include to go on as before.",
            stacklevel=4,
        )
    added = [
        name
        for name, module in named_modules(model, ScaledModule).items()
        if isinstance(module, nn.MultiheadAttention) and not is_saved(name)
        if any(caster.state() for caster in module._casters.values())
    ]
    if added and restored:
        warnings.warn(
            f"The saved run has no scale state for attention such as {added[0]!r}, which convert "
            "used to skip. It now runs in FP8, from no history; name it in exclude to go on as "
            "before.",
            stacklevel=4,
        )
