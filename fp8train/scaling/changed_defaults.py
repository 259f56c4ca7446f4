"""Scale state from when `convert` took no attention, and all layers of a diffusion model."""

import warnings
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from fp8train.scaling.scaled_module import ScaledModule, named_modules

_MARK = "_fp8_once_converted"


def mark(layer: nn.Module, once_converted: bool) -> None:
    """Say whether the layer is skipped by a default that the first release did not have."""
    if once_converted:
        vars(layer)[_MARK] = True
    else:
        vars(layer).pop(_MARK, None)


def excused_keys(model: nn.Module, keys: Iterable[str]) -> set[str]:
    """The keys of the marked layers, which even a strict load drops."""
    marked = tuple(f"{name}." for name in _marked(model))
    return {key for key in keys if key.startswith(marked)}


def warn(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Say what runs otherwise than it did when `state` was saved."""

    def is_saved(name: str) -> bool:
        return any(key.startswith(f"{name}.".lstrip(".")) for key in state)

    if first := next(filter(is_saved, _marked(model)), None):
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
    if added and state:
        warnings.warn(
            f"The saved run has no scale state for attention such as {added[0]!r}, which convert "
            "used to skip. It now runs in FP8, from no history; name it in exclude to go on as "
            "before.",
            stacklevel=4,
        )


def _marked(model: nn.Module) -> list[str]:
    return [name for name, one in named_modules(model, nn.Module).items() if _MARK in vars(one)]
