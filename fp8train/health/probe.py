"""The observer that a monitor gives each caster, and its way through a compiled graph."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor
from fp8train.health.journal import Journal, Track
from fp8train.health.measure import measure
from fp8train.kernels import dispatch
from fp8train.kernels.interface import Cast, Delayed, Producer
from fp8train.kernels.reference.producers import produce
from fp8train.scaling.caster import Caster

probes: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_keys = itertools.count()

T = TypeVar("T", bound=Track)
Q = TypeVar("Q", bound=QuantizedTensor)


def new_token(value: int = 0) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([value], dtype=torch.int64, device="cpu")


class Probe(Generic[T]):
    """Watches one caster.

    A compiler sees one opaque operator, whose arguments are all tensors: `key` says which probe it
    is, so that layers share a graph, and whether the step is sampled is read as it runs. The
    operator claims to write `chain`, which keeps it in the graph, and in order with the other
    probes that have the same one.
    """

    def __init__(
        self, caster: Caster, tracks: tuple[T, T], journal: Journal, chain: Tensor
    ) -> None:
        """`tracks` are those of the rowwise and the columnwise copy, and may be one."""
        self.tracks, self.journal, self.chain = tracks, journal, chain
        self.schemes = (caster.rowwise, caster.columnwise)
        key = next(_keys)
        probes[key], self.key = self, new_token(key)

    def _fresh(self, copies: Sequence[Q | None]) -> list[tuple[T, Q, bool]]:
        """The copies that tell something new, and whether each is the transpose.

        A copy made during backward, of a kind that forward has made, is a checkpoint's
        recomputation. Reentrant checkpoints make the columnwise copy only then, so that one counts.
        """
        seen, in_backward = self.journal.seen_in_forward, torch._C._current_graph_task_id() != -1
        fresh: list[tuple[T, Q, bool]] = []
        for track, q, transposed in zip(self.tracks, copies, (False, True), strict=True):
            if q is None or (in_backward and track in seen) or (fresh and fresh[0][0] is track):
                continue
            if not in_backward:
                seen.add(track)
            fresh.append((track, q, transposed))
        return fresh


def flatten_copies(copies: Sequence[QuantizedTensor | None]) -> list[Tensor | None]:
    """Three tensors for each copy, as the operators take them."""
    parts: list[Tensor | None] = []
    for q in copies:
        parts += [None, None, None] if q is None else [q.data, q.scales, q.global_gain]
    return parts


class DenseProbe(Probe[Track]):
    def __init__(
        self, caster: Caster, layers: list[str], operand: str, journal: Journal, chain: Tensor
    ) -> None:
        rowwise = columnwise = Track(layers, operand, "rowwise", caster.rowwise)
        if not caster.copies_are_alike:
            columnwise = Track(layers, operand, "columnwise", caster.columnwise)
        super().__init__(caster, (rowwise, columnwise), journal, chain)

    def __call__(
        self, x: Tensor, producer: Producer | None, cast: Cast, delayed: Delayed | None
    ) -> None:
        copies = (cast.rowwise, cast.columnwise)
        frozen = delayed.gain if delayed is not None and delayed.window else None
        if not dispatch.is_traced(x):
            self.observe(x, producer, copies, frozen)
            return
        parts = flatten_copies(copies)
        kind, tensors = ("", ()) if producer is None else (producer.kind, producer.tensors)
        torch.ops.fp8train.observe(self.chain, self.key, x, parts, frozen, kind, list(tensors))

    def observe(
        self,
        x: Tensor,
        producer: Producer | None,
        copies: Sequence[QuantizedTensor | None],
        frozen: Tensor | None,
    ) -> None:
        """`frozen` is given if a guard may have overruled it."""
        journal = self.journal
        fresh = self._fresh(copies) if x.numel() else []
        if not fresh:
            return
        journal.note_peak(*fresh[0][:2])
        for track, q, _ in fresh:
            track.casts += 1
            if frozen is not None:
                lanes = len(frozen)
                lane = frozen if lanes == 1 else frozen[1:] if q.scheme.hadamard else frozen[:1]
                journal.note_gain(track, q, lane)
        if journal.sampling:
            source = x.detach() if producer is None else produce(x, producer)
            for track, q, transposed in fresh:
                for sums in measure(source, q, transposed):
                    journal.note_sums(track, sums)


# A CUDA graph would replay the launches without the Python around them.
@torch.library.custom_op(
    "fp8train::observe", mutates_args=("chain",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _observe(
    chain: Tensor,
    key: Tensor,
    x: Tensor,
    parts: Sequence[Tensor | None],
    frozen: Tensor | None,
    producer: str,
    producer_tensors: Sequence[Tensor | None],
) -> None:
    probe = probes.get(int(key))
    if probe is None:  # closed between forward and backward
        return
    rows, cols = x.shape
    copies: list[QuantizedTensor | None] = []
    for scheme, (down, across), (data, scales, gain) in zip(
        probe.schemes, ((rows, cols), (cols, rows)), (parts[:3], parts[3:]), strict=True
    ):
        if data is None or scales is None:
            copies.append(None)
        else:
            shape = (down, scheme.logical_cols(across))
            copies.append(QuantizedTensor(data, scales, scheme, shape, gain))
    probe.observe(
        x, Producer(producer, tuple(producer_tensors)) if producer else None, copies, frozen
    )
