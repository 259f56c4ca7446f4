"""The state that a recipe keeps for one operand from step to step."""

import torch

from fp8train.kernels.interface import Slot
from fp8train.recipes.base import Recipe


def new_slot(
    recipe: Recipe, role: str, device: torch.device, groups: int = 1, two_lanes: bool = False
) -> Slot | None:
    """A slot with no history and the lanes of all `groups`, or None if the recipe keeps none."""
    delay = recipe.delay
    if delay is None:
        return None
    lanes = groups * (2 if two_lanes or recipe.columnwise_scheme(role).hadamard else 1)
    gain, pending, history = (
        torch.zeros(shape, dtype=torch.float32, device=device)
        for shape in ((lanes,), (lanes,), (lanes, delay.history_length))
    )
    target = recipe.scheme(role).largest / 2**delay.margin
    return Slot(gain, pending, history, target, delay.amax_rule)


def first_count(stream: int) -> int:
    """High 32 bits: the layer's random stream. Low 32 bits: the number of casts, so far none."""
    return (stream & 0x3FFFFFFF) << 32


def new_counter(
    recipe: Recipe, role: str, stream: int, device: torch.device
) -> torch.Tensor | None:
    """The key of stochastic rounding, or None if the recipe rounds to nearest."""
    if not recipe.scheme(role).stochastic:
        return None
    return torch.tensor([first_count(stream)], dtype=torch.int64, device=device)
