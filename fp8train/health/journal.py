"""What the casts since the last sample left on the device, and its one trip to the host."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.health.measure import Sums, as_marks, gain_ratio, is_mark, is_recast, statistics


@dataclass(eq=False)
class Track:
    """One quantized copy of one operand, with its counts since the last sample."""

    layers: list[str]  # more than one if they share their input
    operand: str
    copy: str  # "rowwise" or "columnwise"
    scheme: Scheme
    casts: int = 0
    recasts: int = 0
    nonfinite: int = 0
    sums: list[Sums] = field(default_factory=list)

    def figures(self) -> list[dict[str, Any]]:
        """Its row of the sample, and then any others that the summary must take in."""
        return [self._row(self.sums)]

    def _row(self, sums: Sequence[Sums]) -> dict[str, Any]:
        element = self.scheme.element
        return {
            "operand": self.operand,
            "copy": self.copy,
            "element": element,
            **statistics(sums, element),
            "casts": self.casts,
            "recasts": self.recasts,
            "nonfinite": self.nonfinite,
        }

    def clear(self) -> None:
        self.casts = self.recasts = self.nonfinite = 0
        self.sums = []


class Sighting(NamedTuple):
    """A cast that held a non-finite value. `order` is its place among the casts of its step."""

    step: int
    order: int
    track: Track
    expert: int | None = None


class _Flags(NamedTuple):
    """One boolean per cast, for casts of one step."""

    kind: str  # "peak": it held a non-finite value; "ratio": the guard recast it
    step: int
    orders: Sequence[int]
    tracks: Sequence[Track]
    values: Tensor


class Journal:
    """A cast costs one or two launches here, and a step a few more. Only `read` syncs."""

    def __init__(self) -> None:
        self.sampling = False
        self.seen_in_forward: set[Track] = set()
        self._order = 0
        self._open: dict[tuple[str, torch.device, torch.dtype], list[tuple[int, Track, Tensor]]]
        self._open = defaultdict(list)
        self._flags: list[_Flags] = []
        self._sums: list[tuple[Track, Tensor]] = []

    def note_peak(self, track: Track, q: QuantizedTensor) -> None:
        """One maximum finds a non-finite value. Blocks mark it in their scales."""
        marked = q.data if q.scheme.kind == "tensor" else q.scales
        self._note("peak", track, as_marks(marked).amax())

    def note_gain(self, track: Track, q: QuantizedTensor, frozen: Tensor) -> None:
        self._note("ratio", track, gain_ratio(q, frozen))

    def note_sums(self, track: Track, sums: Tensor) -> None:
        self._sums.append((track, sums))

    def _note(self, kind: str, track: Track, value: Tensor) -> None:
        self._order += 1
        self._open[kind, value.device, value.dtype].append((self._order, track, value))

    def end_step(self, step: int) -> None:
        """Reduce this step's notes to a byte each."""
        for (kind, _, _), notes in self._open.items():
            orders, tracks, tensors = zip(*notes, strict=True)
            values = torch.stack(tensors).view(-1)
            flags = is_recast(values) if kind == "ratio" else is_mark(values)
            self._flags.append(_Flags(kind, step, orders, tracks, flags))
        self._open.clear()
        self.seen_in_forward.clear()
        self._order = 0

    def read(self) -> Sighting | None:
        """Add all ended steps to their tracks, and return the first non-finite cast among them."""
        # A weight does not change within a step, so it was non-finite before anything else.
        return min(
            self._fetch(),
            key=lambda s: (s.step, s.track.operand != "weight", s.order),
            default=None,
        )

    def _fetch(self) -> list[Sighting]:
        batches, sums, self._flags, self._sums = self._flags, self._sums, [], []
        for (track, _), values in zip(sums, to_host([part for _, part in sums]), strict=True):
            track.sums.append(Sums(*values.tolist()))
        sightings = []
        for batch, flags in zip(batches, to_host([b.values for b in batches]), strict=True):
            for index in flags.nonzero().view(-1).tolist():
                track = batch.tracks[index]
                if batch.kind == "ratio":
                    track.recasts += 1
                else:
                    track.nonfinite += 1
                    sightings.append(Sighting(batch.step, batch.orders[index], track))
        return sightings


def to_host(vectors: Sequence[Tensor]) -> list[Tensor]:
    """Copy vectors of one dtype to the CPU, with one transfer per device."""
    indices = defaultdict(list)
    for index, vector in enumerate(vectors):
        indices[vector.device].append(index)
    copies: dict[int, Tensor] = {}
    for chosen in indices.values():
        joined = torch.cat([vectors[index] for index in chosen]).cpu()
        parts = joined.split([len(vectors[index]) for index in chosen])
        copies.update(zip(chosen, parts, strict=True))
    return [copies[index] for index in range(len(vectors))]
