"""What the casts since the last sample left on the device, and its one trip to the host."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.health.measure import Sums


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

    def clear(self) -> None:
        self.casts = self.recasts = self.nonfinite = 0
        self.sums = []


class Sighting(NamedTuple):
    """A cast that held a non-finite value. `order` is its place among the casts of its step."""

    step: int
    order: int
    track: Track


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
        """Casts mark a non-finite value with the greatest byte or a NaN, so one maximum finds it.

        With blocks the mark is in the scales, and the data need not be read.
        """
        marked = q.data if q.scheme.kind == "tensor" else q.scales
        if marked.dtype not in (torch.float32, torch.uint8):
            marked = marked.view(torch.int8)
        self._note("peak", track, marked.amax())

    def note_gain(self, track: Track, q: QuantizedTensor, frozen: Tensor) -> None:
        """The frozen gain over the one used is 1 unless the guard stepped in."""
        ratio = frozen * q.scales if q.global_gain is None else frozen / q.global_gain
        self._note("ratio", track, ratio)

    def note_sums(self, track: Track, sums: Tensor) -> None:
        self._sums.append((track, sums))

    def _note(self, kind: str, track: Track, value: Tensor) -> None:
        self._order += 1
        self._open[kind, value.device, value.dtype].append((self._order, track, value))

    def end_step(self, step: int) -> None:
        """Reduce this step's notes to a byte each."""
        for (kind, _, dtype), notes in self._open.items():
            orders, tracks, tensors = zip(*notes, strict=True)
            values = torch.stack(tensors).view(-1)
            if kind == "ratio":
                flags = (values - 1).abs() > 1e-6  # a scale is a rounded reciprocal
            elif dtype.is_floating_point:
                flags = ~values.isfinite()
            else:
                flags = values == torch.iinfo(dtype).max
            self._flags.append(_Flags(kind, step, orders, tracks, flags))
        self._open.clear()
        self.seen_in_forward.clear()
        self._order = 0

    def read(self) -> Sighting | None:
        """Add all ended steps to their tracks, and return the first non-finite cast among them."""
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
        # A weight does not change within a step, so it was non-finite before anything else.
        return min(
            sightings, key=lambda s: (s.step, s.track.operand != "weight", s.order), default=None
        )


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
