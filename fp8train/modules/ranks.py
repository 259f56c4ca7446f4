"""Scale updates that agree across ranks: one all-reduce per optimizer step."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from fp8train.modules import stepping
from fp8train.modules.linear import Fp8Linear, fp8_layers


def update_scales(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """End a step by hand, for loops with no `optimizer.step()`.

    In a distributed run every rank of `group` (by default, all ranks) must call it.
    """
    _update(_layers(model), group)


def attach(
    model: nn.Module, optimizer: Optimizer, group: "dist.ProcessGroup | None" = None
) -> RemovableHandle:
    """Update the scales after each step of `optimizer`, equally on all ranks of `group`.

    Call it once per optimizer, after `convert`. The result's `remove()` undoes it.
    """
    layers = stepping.stepped_by(optimizer, _layers(model))
    for layer in layers:
        stepping.untrack(layer)

    @torch._disable_dynamo
    def after_step(*_: Any) -> None:
        _update(layers, group)

    return optimizer.register_step_post_hook(after_step)


def _layers(model: nn.Module) -> list[Fp8Linear]:
    layers = list(fp8_layers(model).values())
    if not layers:
        raise ValueError("the model has no Fp8Linear; call convert(model) first")
    return layers


@torch.no_grad()
def _update(layers: Sequence[Fp8Linear], group: "dist.ProcessGroup | None") -> None:
    casters = stepping.casters_of(layers)
    pending = [caster.slot.pending for caster in casters if caster.slot is not None]
    if pending and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        # One tensor in a fixed order, so that a rank that skipped a layer cannot hang the rest.
        amaxes = torch.cat(pending)
        dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
        torch._foreach_copy_(pending, amaxes.split([len(tensor) for tensor in pending]))
    stepping.advance(casters)
