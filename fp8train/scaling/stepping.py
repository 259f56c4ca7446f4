"""The end of a step: the hooks on all optimizers, and advancing scale state within one process."""

import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fp8train.dtensors import world_size
from fp8train.kernels import backends
from fp8train.kernels.interface import Slot
from fp8train.scaling import ownership, registry, tracing, weight_cache
from fp8train.scaling.caster import Caster, clock
from fp8train.scaling.scaled_module import ScaledModule, casters_of

# The attachments that advance a module themselves. The hooks here skip it while one `is_live()`.
owners: "weakref.WeakKeyDictionary[ScaledModule, weakref.WeakSet[Any]]"
owners = weakref.WeakKeyDictionary()


def owners_of(layer: ScaledModule) -> Iterator[Any]:
    return (owner for owner in owners.get(layer, ()) if owner.is_live())


@torch.no_grad()
def advance(casters: Iterable[Caster]) -> None:
    """End the step: drop cached casts and update all slots, in one launch per device."""
    batches: dict[tuple[str, torch.device], list[Slot]] = defaultdict(list)
    for caster in casters:
        caster.end_step()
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


def warn_of_bypassed(layers: Iterable[ScaledModule]) -> None:
    """A weight with a gradient, in a layer that never ran, was multiplied by other code."""
    # With several ranks, the gradient may be another's.
    if tracing.has_compiled or world_size() > 1:
        return
    bypassed = [layer for layer in layers if not layer._has_run and _has_gradient(layer)]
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


def _has_gradient(layer: ScaledModule) -> bool:
    """Zeros do not count: DeepSpeed takes a step on them to set its optimizer up."""
    return any(p.requires_grad and p.grad is not None and p.grad.any() for p in layer.parameters())


class _Batch(list):
    """A list that takes weak references."""


_batches: "weakref.WeakValueDictionary[object, _Batch]" = weakref.WeakValueDictionary()


def after_backward(action: Callable[[list[Any]], None], item: object) -> None:
    """Call `action([item])` now or, within a backward pass, once at its end with all its items.

    The rest of that pass needs the old scales.
    """
    key = action, torch._C._current_graph_task_id()
    if key[1] == -1:
        return action([item])
    if (batch := _batches.get(key)) is None:
        batch = _batches[key] = _Batch()  # the callback keeps it alive
        torch.autograd.Variable._execution_engine.queue_callback(lambda: action(batch))
    batch.append(item)


def _end_steps(optimizers: list[Optimizer]) -> None:
    with registry.lock:
        layers = [layer for layer in ownership.followers(optimizers) if not any(owners_of(layer))]
        advance(casters_of(layers))
        if not any(map(ownership.copied_by, optimizers)):  # a master model gets gradients too
            warn_of_bypassed(layers)
        ScaledModule._sharding.after_local_step(layers)


@torch._disable_dynamo
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    with registry.lock:
        weight_cache.before_step()
        ownership.examine(optimizer)


@torch._disable_dynamo
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    clock.steps += 1
    weight_cache.after_step()
    after_backward(_end_steps, optimizer)


@functools.cache
def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
