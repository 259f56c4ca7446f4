"""Which experts are judged, and which of them stands for its layer."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fp8train.health.diagnosis import worst_figure
from fp8train.health.grouped_measure import pool
from fp8train.health.journal import Track
from fp8train.health.measure import Sums

# With fewer rows, a single odd token would take a share past its limit.
LEAST_ROWS = 16


def has_enough(rows: Tensor) -> Tensor:
    """Which experts, along the last dimension, have `LEAST_ROWS` or half of the busiest's."""
    return rows >= ((rows.amax(-1, keepdim=True) + 1) // 2).clamp(1, LEAST_ROWS)


@dataclass(eq=False)
class Load:
    """The rows that one weight's experts took in a step. The casts of its operands tell."""

    first: int = 0  # the number of the first expert on this rank
    rows: Tensor | None = None  # on the host, of the sampled step; None if it had no rows at all


@dataclass(eq=False, kw_only=True)
class GroupedTrack(Track):
    """`casts` and `nonfinite` count casts of the whole stack, and `recasts` those of one expert."""

    load: Load
    number: int  # of experts, on all ranks together
    sums_by_expert: list[Tensor] = field(default_factory=list)  # one for each cast
    _recasts: Tensor = field(init=False)  # of each expert: since the last sample, and ever

    def __post_init__(self) -> None:
        with torch.inference_mode(False):
            self._recasts = torch.zeros(2, self.number, dtype=torch.int64, device="cpu")

    def add_recasts(self, flags: Tensor) -> None:
        self._recasts.narrow(1, self.load.first, len(flags)).add_(flags)

    def figures(self) -> list[dict[str, Any]]:
        """The worst expert's row, and then the rows of those that lead in another figure."""
        recent, ever = self._recasts
        self.recasts = int(recent.max())
        # A tie goes to the expert that is recast most often, so that its recasts add up.
        leader = int(ever.where(recent == self.recasts, -1).argmax()) if self.recasts else None
        rows = [
            {**self._row([sums]), "expert": self.load.first + index, "recast_expert": leader}
            for index, sums in self._extremes().items()
        ]
        rows.sort(key=lambda row: -worst_figure(row).severity)
        return rows or [{**self._row([]), "expert": None, "recast_expert": leader}]

    def _extremes(self) -> dict[int, Sums]:
        """The judged experts with the most noise, clipping and flushing, and the largest amax."""
        rows, casts = self.load.rows, self.sums_by_expert
        if rows is None or not casts or not rows.any():
            return {}
        owners = torch.arange(len(rows), device="cpu").repeat(len(casts))
        pooled = pool(torch.cat(casts).double(), owners, len(rows))
        amax, signal, noise, finite, nonzero, clipped, flushed, _, _ = pooled.t()
        scores = torch.stack([noise / signal, clipped / finite, flushed / nonzero, amax])
        judged = rows > 0 if self.operand == "weight" else has_enough(rows)
        leaders = scores.nan_to_num(0.0).where(judged, -1.0).argmax(1).tolist()
        return {index: Sums(*pooled[index].tolist()) for index in leaders}

    def clear(self) -> None:
        super().clear()
        self.sums_by_expert, self.load.rows = [], None
        self._recasts[0] = 0
