"""Quantizing one operand of a grouped layer, with scale state for each group."""

import functools

import torch
from torch import Tensor

from fp8train.formats.grouped import Groups, even_groups
from fp8train.kernels import grouped_dispatch
from fp8train.kernels.interface import Delayed, GroupedCast, Producer
from fp8train.pickling import pickled_as
from fp8train.recipes import Recipe
from fp8train.scaling.caster import Caster
from fp8train.scaling.memos import is_recorded
from fp8train.scaling.slots import new_slot
from fp8train.scaling.weight_cache import is_inference_cast


@pickled_as("GroupedCaster")
class GroupedCaster(Caster):
    """Its slot has lane 0 of every group, and then any lane 1 of every group.

    Under expert parallelism each rank has the state of all groups, and casts a run of them.
    """

    # Of this process only: the group that this rank's run starts with, and its length once known.
    first = held = 0

    def __init__(
        self,
        recipe: Recipe,
        role: str,
        backend: str,
        device: torch.device,
        stream: int,
        number: int,
        weighted: bool = False,
    ) -> None:
        """The transpose of a `weighted` operand has other values, and so a lane of its own."""
        super().__init__(recipe, role, backend, device, stream)
        self.number = number
        with torch.inference_mode(False):
            self.slot = new_slot(recipe, role, self.device, number, weighted)

    def cast_rows(
        self,
        x: Tensor,
        groups: Groups,
        rowwise: bool,
        columnwise: bool,
        training: bool,
        *,
        record: bool = True,
        producer: Producer | None = None,
        after: Tensor | None = None,
        routed: Groups | None = None,
    ) -> GroupedCast:
        """`cast`, of the padded matrix. A group with no rows in `routed` records no amax."""
        slot, delayed = self.slot, None
        if training and slot is not None:
            gain = self._lanes(slot.gain, groups.number, rowwise, columnwise)
            delayed = Delayed(gain, None, self.window)
        cast = grouped_dispatch.cast(
            x,
            groups,
            self.rowwise if rowwise else None,
            self.columnwise if columnwise else None,
            self.backend,
            delayed=delayed,
            counter=self.counter,
            producer=producer,
            after=after,
        )
        if training and record:
            self.record(cast, routed)
            if self.counter is not None and x.numel():
                self.counter.add_(1)
            if self.observer is not None:
                self.observer(x, producer, cast, delayed)
        return cast

    def cast_weights(
        self,
        weights: Tensor,
        rowwise: bool,
        columnwise: bool,
        training: bool,
        *,
        record: bool = True,
        after: Tensor | None = None,
        routed: Groups | None = None,
        fresh: bool = False,
    ) -> GroupedCast:
        """`cast_rows` of `[groups, out, in]`. If each is stored transposed, the copies swap."""
        if self.cache is not None and not fresh and is_inference_cast(record, after):
            request = rowwise, columnwise, training
            make = functools.partial(
                self.cast_weights, weights, *request, routed=routed, fresh=True
            )
            cast = self.cache.cast(weights, request, make)
            self.record(cast, routed)  # other experts may be idle than when it was made
            return cast
        flipped = is_flipped(weights)
        if flipped:
            weights, rowwise, columnwise = weights.mT, columnwise, rowwise
        x, groups = weights.detach().flatten(0, 1), groups_of(weights)
        cast = self.cast_rows(
            x, groups, rowwise, columnwise, training, record=record, after=after, routed=routed
        )
        return GroupedCast(cast.columnwise, cast.rowwise, cast.amax) if flipped else cast

    def record(self, cast: GroupedCast, routed: Groups | None) -> None:
        """Raise the pending amaxes to those of `cast`."""
        amax = cast.amax
        if amax is None or self.slot is None or amax.is_meta:
            return
        if routed is not None:
            amax = amax * (routed.starts[1:] > routed.starts[:-1])
        copies = cast.rowwise is not None, cast.columnwise is not None
        self._lanes(self.slot.pending, amax.shape[1], *copies).clamp_(min=amax)

    def _lanes(self, state: Tensor, held: int, rowwise: bool, columnwise: bool) -> Tensor:
        """The `[lanes, groups]` of a slot's tensor that such a cast uses."""
        lanes = state.view(-1, self.number)
        if held != self.number:
            lanes = lanes[:, self.first : self.first + held]
        if columnwise and self.columnwise.hadamard:
            return lanes
        return lanes[:1] if rowwise else lanes[-1:]


def is_flipped(weights: Tensor) -> bool:
    """Whether each matrix of `[groups, out, in]` lies in memory as `[in, out]`."""
    return weights.stride(1) == 1 and weights.stride(2) != 1


def groups_of(weights: Tensor) -> Groups:
    """The groups of stacked matrices. They are made once, unless a graph must hold their making."""
    number, height = weights.shape[:2]
    if is_recorded(weights):
        return even_groups(number, height, weights.device)
    return _remembered_groups(number, height, weights.device)


@functools.cache
def _remembered_groups(number: int, height: int, device: torch.device) -> Groups:
    with torch.inference_mode(False):
        return even_groups(number, height, device)
