"""Quantizing one operand of a layer, step after step."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fp8train.kernels import dispatch
from fp8train.kernels.interface import Cast, Delayed, Producer, as_matrix
from fp8train.recipes import Recipe
from fp8train.recipes.state import first_count, new_counter, new_slot

# Sees each recorded training-mode cast: its input, any producer, its result and the frozen gains.
Observer = Callable[[Tensor, Producer | None, Cast, Delayed | None], None]


@dataclass
class _Memo:
    """A cast that may serve again while its source is the same, unedited tensor."""

    source: "weakref.ref[Tensor]"
    stamp: tuple[int, int, bool]
    cast: Cast
    served: set[int]


def _capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _moved(tensor: Tensor, device: torch.device, initial: int) -> Tensor:
    """A tensor on meta has no values to copy, so it starts again from `initial`."""
    return torch.full_like(tensor, initial, device=device) if tensor.is_meta else tensor.to(device)


class Caster:
    """The schemes and the scale state of one role: "input", "weight" or "grad".

    Layers that are fed the same tensor share one input caster. The state lives in plain
    attributes, because DDP, `.half()` and weight averaging would each corrupt a buffer.
    """

    def __init__(
        self, recipe: Recipe, role: str, backend: str, device: torch.device, stream: int = 0
    ) -> None:
        self.rowwise = recipe.scheme(role)
        self.columnwise = recipe.columnwise_scheme(role)
        self.backend = backend
        self.stream = stream  # keys stochastic rounding
        delay = recipe.delay
        self.window = delay.guard_window if delay is not None and delay.guard else 0.0
        self.device = torch.device("cpu") if device.type == "meta" else device
        with torch.inference_mode(False):
            self.slot = new_slot(recipe, role, self.device)
            self.counter = new_counter(recipe, role, stream, self.device)
        self.observer: Observer | None = None
        self.members = 1  # how many layers share this caster
        self._memo: _Memo | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "observer": None, "_memo": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # `torch.load(map_location=...)` puts the tensors elsewhere than they were saved from.
        devices = (tensor.device for tensor in self.state().values())
        self.device = next(devices, torch.device("cpu"))

    def cast(
        self,
        x: Tensor,
        rowwise: bool,
        columnwise: bool,
        training: bool,
        *,
        record: bool = True,
        column_sum: torch.dtype | None = None,
        producer: Producer | None = None,
        after: Tensor | None = None,
    ) -> Cast:
        """Quantize the directions asked for. Outside training, `x` scales from itself."""
        slot, delayed = self.slot, None
        if training and slot is not None:
            delayed = Delayed(slot.gain, slot.pending if record else None, self.window)
        cast = dispatch.cast(
            x,
            self.rowwise if rowwise else None,
            self.columnwise if columnwise else None,
            self.backend,
            delayed=delayed,
            counter=self.counter,
            column_sum=column_sum,
            producer=producer,
            after=after,
        )
        if training and record:
            if self.counter is not None and x.numel():
                self.counter.add_(1)
            if self.observer is not None:
                self.observer(as_matrix(x), producer, cast, delayed)
        return cast

    def cast_once(
        self,
        source: Tensor,
        x: Tensor,
        rowwise: bool,
        columnwise: bool,
        training: bool,
        member: object | None = None,
    ) -> Cast:
        """`cast`, reusing the last result if it came from the same `source`, which `x` views.

        Each `member` of a group is served once from one cast, so the result lives no longer than
        the module that calls them all. Without `member` it lives until `forget`. A compiler needs
        none of this: it merges equal casts itself.
        """
        # A CUDA graph must hold the weight's cast, or its replays would read an old one.
        if dispatch.is_traced(x) or source.is_inference() or (member is None and _capturing(x)):
            return self.cast(x, rowwise, columnwise, training)
        memo, stamp = self._memo, (source._version, x.data_ptr(), training)
        if (
            memo is None
            or memo.source() is not source
            or memo.stamp != stamp
            or id(member) in memo.served
            or (rowwise and memo.cast.rowwise is None)
            or (columnwise and memo.cast.columnwise is None)
        ):
            cast = self.cast(x, rowwise, columnwise, training)
            memo = self._memo = _Memo(weakref.ref(source), stamp, cast, set())
        if member is not None:
            memo.served.add(id(member))
            if len(memo.served) == self.members:
                self.forget()
        return memo.cast

    def forget(self) -> None:
        self._memo = None

    def state(self) -> dict[str, Tensor]:
        """The live state tensors. The element type in a name keeps unlike histories apart."""
        tensors = {} if self.counter is None else {"counter": self.counter}
        if self.slot is not None:
            for name in ("gain", "pending", "history"):
                tensors[f"{self.rowwise.element}.{name}"] = getattr(self.slot, name)
        return tensors

    def reset(self) -> None:
        self.forget()
        for tensor in self.state().values():
            if tensor is self.counter:
                tensor.bitwise_and_(-1 << 32)
            else:
                tensor.zero_()

    def move(self, device: torch.device) -> None:
        """Not for traced code. State never goes to meta, and restarts if it is found there."""
        self.forget()
        if device == self.device or device.type == "meta":
            return
        # The state outlives the call, so no tracer or checkpointing mode may see it being copied.
        with torch.inference_mode(False), _disable_current_modes():
            if self.counter is not None:
                self.counter = _moved(self.counter, device, first_count(self.stream))
            if (slot := self.slot) is not None:
                slot.gain, slot.pending, slot.history = (
                    _moved(tensor, device, 0) for tensor in (slot.gain, slot.pending, slot.history)
                )
        self.device = device
