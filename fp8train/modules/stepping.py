"""Advancing scale state after an optimizer step, within one process."""

import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.distributed as dist
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from fp8train.kernels import backends
from fp8train.kernels.interface import Slot
from fp8train.modules import ownership
from fp8train.modules.caster import Caster

if TYPE_CHECKING:
    from fp8train.modules.linear import Fp8Linear


class Owner(Protocol):
    """Updates some layers itself, so that the hook here must leave them alone."""

    def layers(self) -> list["Fp8Linear"]: ...


# Every live FP8 layer. A dict keeps their order from step to step.
_tracked: "weakref.WeakKeyDictionary[Fp8Linear, None]" = weakref.WeakKeyDictionary()
owners: "weakref.WeakSet[Owner]" = weakref.WeakSet()
# Counts the layers that have come, gone or changed recipe, for those who keep lists of them.
changes = 0
_compiled = False  # compiled layers run without leaving a trace in Python


class _Ticket:
    """Tracks the deep copies of a parametrized layer, which are made without `__setstate__`."""

    def __init__(self, layer: object) -> None:
        self.layer_id = id(layer)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Ticket":
        if (layer := memo.get(self.layer_id)) is not None:
            track(layer)
        return _Ticket(layer)


def track(layer: "Fp8Linear") -> None:
    """Advance `layer` after each step of its optimizer, with no collective, unless it is owned."""
    global changes
    _install_hook()
    changes += 1
    _tracked[layer] = None
    layer.__dict__["_ticket"] = _Ticket(layer)


def untrack(layer: "Fp8Linear") -> None:
    global changes
    changes += 1
    _tracked.pop(layer, None)
    layer.__dict__.pop("_ticket", None)


def tracked() -> list["Fp8Linear"]:
    return list(_tracked)


def stepped_by(
    optimizer: Optimizer,
    layers: Iterable["Fp8Linear"],
    model: torch.nn.Module,
    not_frozen: Container["Fp8Linear"] = (),
) -> list["Fp8Linear"]:
    """Of the layers of `model`, those that its `optimizer` trains, and the frozen ones."""
    held = ownership.held_parameters(optimizer, model)

    def follows(layer: "Fp8Linear") -> bool:
        parameters = list(layer.parameters())
        if not held.isdisjoint(map(id, parameters)):
            return True
        return layer not in not_frozen and not any(p.requires_grad for p in parameters)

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
        try:
            resting = backend == "auto" and device.type == "cpu"
            chosen = backends.resolve("reference" if resting else backend, device)
        except RuntimeError:
            # State rests on the CPU until its layer first runs, on a device that suits its backend.
            chosen = backends.resolve("reference", device)
        chosen.update(slots)


def note_compilation() -> None:
    global _compiled
    _compiled = True


# What `torch.compiler.assume_constant_result` sets, without importing the compiler.
note_compilation._dynamo_marked_constant = True  # type: ignore[attr-defined]


def warn_of_bypassed(layers: Iterable["Fp8Linear"]) -> None:
    """A weight with a gradient, in a layer that never ran, was multiplied by other code."""
    # With several ranks, the gradient may be another's.
    if _compiled or (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return
    bypassed = [
        layer
        for layer in layers
        if not layer._has_run
        and any(p.requires_grad and p.grad is not None for p in layer.parameters())
    ]
    for layer in bypassed:
        layer._has_run = True
    if bypassed:
        warnings.warn(
            f"{', '.join(layer._label() for layer in bypassed[:3])}"
            f"{f' and {len(bypassed) - 3} more' if len(bypassed) > 3 else ''} got gradients but "
            "never ran: the model reads the weight directly, in high precision. Call the layer, "
            "or exclude it from conversion.",
            stacklevel=4,
        )


@torch._disable_dynamo
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    owned = {layer for owner in owners for layer in owner.layers()}
    bare = [layer for layer in _tracked if layer not in owned]
    if not bare:
        return
    layers = ownership.followers(optimizer, bare, changes)
    advance(casters_of(layers))
    warn_of_bypassed(layers)
    for layer in layers:
        if layer._gather is not None:
            layer._gather.set_amax(None)
    sharded = (layer for layer in layers if "_is_fsdp_managed_module" in layer.__dict__)
    if any(layer.recipe.fp8_all_gather and not layer._gather_obstacle for layer in sharded):
        warnings.warn(
            "fp8_all_gather needs attach(model, optimizer), after sharding. Without it FSDP "
            "gathers in high precision, or pays for an all-reduce in each forward pass.",
            stacklevel=3,
        )


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_after_step)
