"""The probe of a grouped caster, and its way through a compiled graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8train.formats.grouped import GroupedTensor, Groups
from fp8train.health.grouped_journal import GroupedJournal
from fp8train.health.grouped_measure import measure_groups, nonfinite_by_group, rows_by_group
from fp8train.health.measure import gain_ratio
from fp8train.health.probe import Probe, flatten_copies, probes
from fp8train.health.worst_expert import GroupedTrack, Load
from fp8train.kernels import dispatch
from fp8train.kernels.grouped_ops import from_tensors
from fp8train.kernels.interface import Delayed, GroupedCast, Producer
from fp8train.modules.base import Weight
from fp8train.scaling.grouped_caster import GroupedCaster


class GroupedProbe(Probe[GroupedTrack]):
    journal: GroupedJournal

    def __init__(
        self,
        caster: GroupedCaster,
        name: str,
        weight: Weight,
        operand: str,
        load: Load,
        journal: GroupedJournal,
        chains: tuple[Tensor, Tensor],
    ) -> None:
        """`chains` are the operand's own, and that of backward."""
        # The transpose of such an input is cast in backward, times the routing weights.
        weighted = operand == "input" and weight.parameter in weight.module._weighted
        # Weights are cast as they are stored, so forward may be the one that reads the transpose.
        flipped = operand == "weight" and weight.transposed
        alike = caster.copies_are_alike and not weighted
        copies = ("columnwise", "rowwise") if flipped and not alike else ("rowwise", "columnwise")
        first, second = (
            GroupedTrack([name], operand, copy, scheme, load=load, number=caster.number)
            for copy, scheme in zip(copies, (caster.rowwise, caster.columnwise), strict=True)
        )
        super().__init__(caster, (first, first if alike else second), journal, chains[0])
        self.caster, self.backward_chain = caster, chains[1] if weighted else None

    def __call__(
        self, x: Tensor, producer: Producer | None, cast: GroupedCast, delayed: Delayed | None
    ) -> None:
        copies = (cast.rowwise, cast.columnwise)
        frozen = delayed.gain if delayed is not None and delayed.window else None
        if not dispatch.is_traced(x):
            self.observe(x, producer, copies, frozen)
            return
        q = cast.columnwise if cast.rowwise is None else cast.rowwise
        assert q is not None
        late = self.backward_chain if cast.rowwise is None else None
        torch.ops.fp8train.observe_groups(
            self.chain if late is None else late,
            self.key,
            x,
            list(q.groups),
            flatten_copies(copies),
            frozen,
            [] if producer is None else list(producer.tensors),
        )

    def observe(
        self,
        x: Tensor,
        producer: Producer | None,
        copies: Sequence[GroupedTensor | None],
        frozen: Tensor | None,
    ) -> None:
        """`frozen`, `[lanes, groups]`, is given if a guard may have overruled it."""
        journal = self.journal
        fresh = self._fresh(copies) if x.numel() else []
        if not fresh:
            return
        track, q, _ = fresh[0]
        track.load.first, rows = self.caster.first, None
        if track.operand != "weight":
            rows = rows_by_group(q.groups)
            journal.note_rows(track, rows)
        journal.note_groups("peak", track, nonfinite_by_group(q), rows)
        for track, q, _ in fresh:
            track.casts += 1
            if frozen is not None:
                ratios = gain_ratio(q, frozen[int(q.scheme.hadamard)])
                journal.note_groups("ratio", track, ratios, rows)
            if journal.sampling:
                journal.note_group_sums(track, measure_groups(x, producer, q))


# A CUDA graph would replay the launches without the Python around them.
@torch.library.custom_op(
    "fp8train::observe_groups", mutates_args=("chain",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _observe_groups(
    chain: Tensor,
    key: Tensor,
    x: Tensor,
    tables: Sequence[Tensor],
    parts: Sequence[Tensor | None],
    frozen: Tensor | None,
    producer: Sequence[Tensor | None],
) -> None:
    probe = probes.get(int(key))
    if probe is None:  # closed between forward and backward
        return
    widths = (x.shape[1], Groups(*tables).rows)
    copies = [
        None if own[0] is None else from_tensors([*own, *tables], scheme, cols, across)
        for own, scheme, cols, across in zip(
            (parts[:3], parts[3:]), probe.schemes, widths, (False, True), strict=True
        )
    ]
    probe.observe(x, Producer("expert", tuple(producer)) if producer else None, copies, frozen)
