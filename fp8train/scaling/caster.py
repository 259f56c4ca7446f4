"""Quantizing one operand of a layer, step after step."""

import functools
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fp8train.kernels import dispatch
from fp8train.kernels.interface import Cast, Delayed, Producer, as_matrix
from fp8train.pickling import pickled_as
from fp8train.recipes import Recipe
from fp8train.scaling import shared_casts
from fp8train.scaling.memos import Memo, is_recorded, sums_of
from fp8train.scaling.slots import first_count, new_counter, new_slot
from fp8train.scaling.weight_cache import WeightCache, is_inference_cast

# Sees each recorded training-mode cast: its input, any producer, its result and the frozen gains.
Observer = Callable[[Tensor, Producer | None, Any, Delayed | None], None]
Kind = TypeVar("Kind", bound="Caster")

# Backward passes without a step, after which we warn. The lower limit applies if as many optimizer
# steps have gone by, which gradient accumulation does not explain.
STALL_PASSES, STALL_PASSES_BESIDE_STEPS = 256, 32


@dataclass
class Clock:
    """Counts for the whole process."""

    calls: int = 0  # of FP8 modules, in eager mode
    steps: int = 0  # of any optimizer
    warned_in: int = -1  # the backward pass that last warned of a stall


clock = Clock()


def _moved(tensor: Tensor, device: torch.device, initial: int) -> Tensor:
    """A tensor on meta has no values to copy, so it starts again from `initial`."""
    return torch.full_like(tensor, initial, device=device) if tensor.is_meta else tensor.to(device)


@pickled_as("Caster")
class Caster:
    """The schemes and the scale state of one role: "input", "weight" or "grad".

    Layers that are fed the same tensor share one input caster. The state lives in plain
    attributes, because DDP, `.half()` and weight averaging would each corrupt a buffer.
    """

    # Of this process only: a copy starts again from these.
    observer: Observer | None = None
    cache: WeightCache | None = None  # within `cached_weights`
    backward_passes = 0  # since the last step
    _first_step = 0  # the clock's steps at the first of those passes
    _last_pass = -1
    _calls = 0  # of `cast_cached`, in this step
    _usual_calls = 0  # in the last step that had any
    _memo: Memo | None = None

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
        self.members = 1  # how many layers share this caster

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self).copy()  # another thread's step may add to it
        return {name: value for name, value in state.items() if not hasattr(type(self), name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # `torch.load(map_location=...)` puts the tensors elsewhere than they were saved from.
        devices = (tensor.device for tensor in self.state().values())
        self.device = next(devices, torch.device("cpu"))

    @property
    def copies_are_alike(self) -> bool:
        """Whether the columnwise copy is the rowwise one, transposed."""
        return self.rowwise.transposable and self.rowwise == self.columnwise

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
        fresh: bool = False,
    ) -> Cast:
        """Quantize the directions asked for. Outside training, `x` scales from itself.

        Within `cached_weights` a weight's earlier cast may serve, unless `fresh` is set.
        """
        if self.cache is not None and not fresh and is_inference_cast(record, after):
            request = rowwise, columnwise, training
            return self.cache.cast(
                x, request, functools.partial(self.cast, x, *request, fresh=True)
            )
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

    def cast_shared(
        self, source: Tensor, x: Tensor, rowwise: bool, columnwise: bool, training: bool
    ) -> Cast:
        """`cast`, once for all members within one call of their parent.

        `source` is the input before any reshaping, which members compare. A compiler needs none
        of this: it merges equal casts itself.
        """
        if dispatch.is_traced(x) or source.is_inference():
            return self.cast(x, rowwise, columnwise, training)
        casts, stamp = shared_casts.current(), (source._version, x.data_ptr(), training)
        memo = None if casts is None else casts.pop(self, None)
        if memo is None or not memo.serves(source, stamp, rowwise, columnwise):
            memo = Memo(weakref.ref(source), stamp, self.cast(x, rowwise, columnwise, training))
        memo.uses += 1
        if casts is not None and memo.uses < self.members:
            casts[self] = memo
        return memo.cast

    def cast_cached(
        self,
        source: Tensor,
        cast: Callable[..., Any],
        x: Tensor,
        rowwise: bool,
        columnwise: bool,
        training: bool,
    ) -> Any:
        """`cast`, once per step, of the parameter `source`, which `x` views.

        A write through `.data` leaves no mark, so the step of any optimizer ends the reuse. Once a
        step has more calls than the last, the weight may be changing with no optimizer, so its
        sums are compared too.
        """
        kept = self.cache is not None and not torch.is_grad_enabled()  # by `cast`
        if kept or is_recorded(x) or source.is_inference():
            return cast(x, rowwise, columnwise, training)
        memo, stamp = self._memo, (source._version, x.data_ptr(), training, clock.steps)
        self._calls += 1
        sums = sums_of(x) if self._calls > self._usual_calls else None
        if (
            memo is None
            or not memo.serves(source, stamp, rowwise, columnwise)
            or (sums is not None and (memo.sums is None or not torch.equal(sums, memo.sums)))
        ):
            made = cast(x, rowwise, columnwise, training)
            memo = self._memo = Memo(weakref.ref(source), stamp, made, sums=sums)
        return memo.cast

    def for_second_pass(self: Kind, casts_now: bool) -> Kind:
        """A stand-in for the later half of a split backward, which is not counted as a new pass.

        It records amaxes in the same slot. If the first half `casts_now`, the stand-in rounds with
        that cast's random bits, and shows the observer only a copy that has other values.
        """
        second = object.__new__(type(self))
        vars(second).update(vars(self), backward_passes=0)
        if casts_now:
            second.counter = None if self.counter is None else self.counter.clone()
            if self.copies_are_alike:
                second.observer = None
        return second

    def forget(self) -> None:
        self._memo = None
        if self.cache is not None:
            self.cache.drop()

    def end_step(self) -> None:
        if self.cache is not None:
            self.cache.discard()
        self._usual_calls = self._calls or self._usual_calls
        self._memo, self._calls, self.backward_passes = None, 0, 0

    def note_backward(self) -> None:
        """Count this backward pass, once, and warn if no step has come for many."""
        task = torch._C._current_graph_task_id()
        if task == self._last_pass:
            return
        if not self.backward_passes:
            self._first_step = clock.steps
        self._last_pass, self.backward_passes = task, self.backward_passes + 1
        passes, steps = self.backward_passes - 1, clock.steps - self._first_step
        stalled = passes == STALL_PASSES or passes == STALL_PASSES_BESIDE_STEPS <= steps
        if stalled and self.slot is not None and clock.warned_in != task:
            clock.warned_in = task
            warnings.warn(
                f"FP8 scales have stood still for {passes} backward passes, since no optimizer "
                "is known to train their layers. Unless you accumulate that many: freeze the "
                "layers that you do not train, call attach(model, optimizer) if it steps copies "
                "of them, or call update_scales(model) after each step.",
                stacklevel=2,
            )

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
