"""The journal's notes on grouped casts, which have a value for each expert."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8train.health.journal import Journal, Sighting, to_host
from fp8train.health.measure import is_recast
from fp8train.health.worst_expert import GroupedTrack, Load, has_enough


class _Note(NamedTuple):
    order: int
    track: GroupedTrack
    values: Tensor
    rows: Tensor | None  # of each expert in this cast; None for weights


class _Flags(NamedTuple):
    """One boolean per cast and expert, for casts of one step."""

    kind: str  # as in `Journal`
    step: int
    orders: Sequence[int]
    tracks: Sequence[GroupedTrack]
    values: Tensor


class GroupedJournal(Journal):
    """A `Journal` that takes grouped casts too, in one order with the others.

    A weight's cast cannot tell which experts are idle, and may serve several calls. So its notes
    wait for the end of the step, when the casts of the input and the gradient have told.
    """

    def __init__(self) -> None:
        super().__init__()
        self._notes: dict[tuple[str, bool, torch.device, int], list[_Note]] = defaultdict(list)
        self._rows: dict[Load, dict[GroupedTrack, Tensor]] = defaultdict(dict)
        self._sampled_rows: dict[Load, Tensor] = {}
        self._grouped_flags: list[_Flags] = []
        self._grouped_sums: list[tuple[GroupedTrack, Tensor]] = []

    def note_rows(self, track: GroupedTrack, rows: Tensor) -> None:
        seen = self._rows[track.load]
        seen[track] = seen[track] + rows if track in seen else rows

    def note_groups(
        self, kind: str, track: GroupedTrack, values: Tensor, rows: Tensor | None
    ) -> None:
        """`values` flag non-finite values for a "peak", and are gain ratios for a "ratio"."""
        self._order += 1
        key = (kind, rows is None, values.device, len(values))
        self._notes[key].append(_Note(self._order, track, values, rows))

    def note_group_sums(self, track: GroupedTrack, sums: Tensor) -> None:
        self._grouped_sums.append((track, sums))

    def end_step(self, step: int) -> None:
        # The input and the gradient have the same rows, unless one of them was not cast.
        routed = {
            load: functools.reduce(torch.maximum, seen.values())
            for load, seen in self._rows.items()
        }
        for (kind, of_weights, device, held), notes in self._notes.items():
            orders, tracks, tensors, rows = zip(*notes, strict=True)
            if of_weights:
                idle = torch.zeros(held, dtype=torch.int64, device=device)
                rows = tuple(routed.get(track.load, idle) for track in tracks)
            values, counts = torch.stack(tensors), torch.stack(rows)
            if kind == "peak":
                flags = values & (counts > 0)
            else:
                flags = is_recast(values) & (counts > 0 if of_weights else has_enough(counts))
            self._grouped_flags.append(_Flags(kind, step, orders, tracks, flags))
        self._sampled_rows = routed if self.sampling else {}
        self._notes.clear()
        self._rows.clear()
        super().end_step(step)

    def _fetch(self) -> list[Sighting]:
        sightings = super()._fetch()
        batches, sums, routed = self._grouped_flags, self._grouped_sums, self._sampled_rows
        self._grouped_flags, self._grouped_sums, self._sampled_rows = [], [], {}
        for load, rows in zip(routed, to_host(list(routed.values())), strict=True):
            load.rows = rows
        for (track, _), values in zip(sums, to_host([part for _, part in sums]), strict=True):
            track.sums_by_expert.append(values)
        for batch, flat in zip(batches, to_host([b.values.view(-1) for b in batches]), strict=True):
            flags = flat.view(batch.values.shape)
            for index in flags.any(1).nonzero().view(-1).tolist():
                track = batch.tracks[index]
                if batch.kind == "peak":
                    track.nonfinite += 1
                    expert = track.load.first + int(flags[index].nonzero()[0])
                    sightings.append(Sighting(batch.step, batch.orders[index], track, expert))
                else:
                    track.add_recasts(flags[index])
        return sightings
