"""Advancing scale state after an optimizer step, within one process."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from fp8train.kernels import backends
from fp8train.kernels.interface import Slot
from fp8train.modules.caster import Caster

if TYPE_CHECKING:
    from fp8train.modules.linear import Fp8Linear

# Layers that nobody has taken charge of. A dict keeps their order from step to step.
_bare: "weakref.WeakKeyDictionary[Fp8Linear, None]" = weakref.WeakKeyDictionary()


def track(layer: "Fp8Linear") -> None:
    """Advance `layer` after each step of its optimizer, with no collective."""
    _install_hook()
    _bare[layer] = None


def untrack(layer: "Fp8Linear") -> None:
    _bare.pop(layer, None)


def stepped_by(optimizer: Optimizer, layers: Iterable["Fp8Linear"]) -> list["Fp8Linear"]:
    """The layers that `optimizer` trains, and the frozen ones, which follow any optimizer."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}

    def follows(layer: "Fp8Linear") -> bool:
        trained = [id(parameter) for parameter in layer.parameters() if parameter.requires_grad]
        return not trained or not held.isdisjoint(trained)

    return [layer for layer in layers if follows(layer)]


def casters_of(layers: Iterable["Fp8Linear"]) -> list[Caster]:
    """Each caster once, in the layers' order."""
    return list(dict.fromkeys(caster for layer in layers for caster in layer._casters.values()))


@torch.no_grad()
def advance(casters: Iterable[Caster]) -> None:
    """End the step: drop cached casts and update all slots, in one launch per device."""
    batches: dict[tuple[str, torch.device], list[Slot]] = defaultdict(list)
    for caster in casters:
        caster.forget()
        if caster.slot is not None:
            batches[caster.backend, caster.device].append(caster.slot)
    for (backend, device), slots in batches.items():
        # State rests on the CPU until a layer first runs on its GPU, whatever its backend.
        backends.resolve(backend if device.type == "cuda" else "reference", device).update(slots)


@torch._disable_dynamo
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if _bare:
        advance(casters_of(stepped_by(optimizer, list(_bare))))


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_after_step)
