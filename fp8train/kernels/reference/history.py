"""Advancing amax histories, with a few batched operations for all slots of one kind."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8train.kernels.interface import Slot
from fp8train.kernels.reference.rounding import gain_for


def update(slots: Sequence[Slot]) -> None:
    kinds = defaultdict(list)
    for slot in slots:
        rule = id(slot.rule) if callable(slot.rule) else slot.rule
        kinds[slot.history.shape[1], slot.target, rule].append(slot)
    for alike in kinds.values():
        _update_alike(alike)


def _update_alike(slots: list[Slot]) -> None:
    gains, pendings, histories = (
        [getattr(slot, name) for slot in slots] for name in ("gain", "pending", "history")
    )
    pending, history = torch.cat(pendings), torch.cat(histories)
    seen = pending > 0
    shifted = torch.cat([pending[:, None], history[:, :-1]], dim=1)
    history = torch.where(seen[:, None], shifted, history)
    amax = chosen_amax(history, slots[0])
    usable = seen & (amax > 0) & amax.isfinite()
    gain = torch.where(usable, gain_for(amax, slots[0].target), torch.cat(gains))
    lanes = [len(tensor) for tensor in gains]
    torch._foreach_copy_(gains, gain.split(lanes))
    torch._foreach_copy_(histories, history.split(lanes))
    torch._foreach_zero_(pendings)


def chosen_amax(history: Tensor, slot: Slot) -> Tensor:
    """Apply the slot's rule to each row of `history`."""
    if slot.rule == "max":
        return history.amax(dim=1)
    if not callable(slot.rule):
        return history[:, 0]
    chosen = [slot.rule(lane.clone()) for lane in history]
    for value in chosen:
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise TypeError(f"amax_rule must return a tensor with one element, got {value!r}")
    return torch.cat([value.reshape(1) for value in chosen]).float()
