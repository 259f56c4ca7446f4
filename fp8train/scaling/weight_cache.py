"""The cast of one weight, kept while a `cached_weights` block is open.

Eager code sees before each use whether the parameter was edited or replaced. Compiled code cannot,
and a write through `.data` leaves no mark at all. Reading the weight on every call would cost what
casting it does, so its sums are compared only when the cast is dropped, and the block then raises.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fp8train.dtensors import is_dtensor, local_part
from fp8train.scaling.memos import is_recorded, sums_of

Made = TypeVar("Made")

open_caches: set["WeightCache"] = set()  # those of all open blocks


class WeightCache:
    """One parameter's cast. A request says which copies it has, and for which mode."""

    def __init__(self, module: nn.Module, name: str, shard: Any) -> None:
        """`shard` is FSDP2's record of the parameter, or None."""
        self.module, self.name, self.shard = module, name, shard
        # An edit marks only the DTensor, and transformers shows a running module the local tensor.
        self._dtensor = source if is_dtensor(source := self._source()) else None
        self.blocks = 0  # the open ones that hold it
        self.missed_a_write = False
        self.discard()

    def discard(self) -> None:
        self._made: Any = None
        self._parameter: Tensor | None = None  # that it was made from
        self._request: tuple[int, ...] = ()
        self._sums: list[Tensor] = []
        self._mark: tuple[Any, ...] | None = None  # compiled code cannot take one
        self._compiled = False  # whether compiled code has used the cast

    def drop(self) -> None:
        """Discard the cast, and note if it may have served after the weight had changed."""
        if self._made is not None and self._source() is not None:
            unnoticed = self._compiled or self._mark == self._current_mark()
            self.missed_a_write |= unnoticed and not self._sums_agree()
        self.discard()

    def cast(self, x: Tensor, request: tuple[int, ...], make: Callable[[], Made]) -> Made:
        """`make()`, which casts `x`: only once, if `x` is the module's parameter or views it."""
        shown = self.module._parameters.get(self.name)
        if shown is None or _is_exporting():
            return make()
        if torch.compiler.is_compiling():
            from torch._dynamo.utils import (
                _disable_side_effect_safety_checks_for_current_subtracer as unchecked,
            )

            # Checkpointing refuses side effects, for the sake of a backward. This call has none.
            return unchecked(self._in_graph, request, make)
        if is_recorded(x) or x.data_ptr() != local_part(shown).data_ptr():
            return make()
        return self.once(request, make)

    def once(self, request: tuple[int, ...], make: Callable[[], Made]) -> Made:
        """What `make()` gave for this `request`, unless the parameter has changed since."""
        mark = self._current_mark()
        if self._mark is None and self._made is not None and self._sums_agree():
            self._mark = mark
        if self._mark != mark or self._request != request:
            self.drop()
            self._made, self._sums = make(), [sums_of(one) for one in self._watched()]
            self._parameter, self._mark, self._request = self._source(), mark, request
        return self._made

    def _in_graph(self, request: tuple[int, ...], make: Callable[[], Made]) -> Made:
        """One graph makes the cast and returns it. A second one takes it as an input."""
        if self._made is None:
            self._made, self._parameter, self._request = make(), self._source(), request
            self._sums = [torch.ops.fp8train.sums(one) for one in self._watched()]
        elif self._request != request:
            return make()
        elif self._dtensor is None and self._parameter is not self._source():
            return make()  # `functional_call` has put another in its place
        self._compiled = True
        return self._made

    def _source(self) -> Any:
        """The parameter that an optimizer steps."""
        if self.shard is None:
            return self.module._parameters.get(self.name)
        return self.shard.parameter

    def _watched(self) -> list[Tensor]:
        """This rank's part of the parameter, and then the copy that FSDP2 has gathered, if any."""
        source, shown = self._source(), self.module._parameters[self.name]
        gathered = self.shard is not None and shown is not source
        return [local_part(one) for one in ((source, shown) if gathered else (source,))]

    def _sums_agree(self) -> bool:
        pairs = zip(self._watched(), self._sums, strict=False)
        return all(torch.equal(sums_of(one).to(sums.device), sums) for one, sums in pairs)

    def _current_mark(self) -> tuple[Any, ...]:
        """A reference to the storage tells it from a later one at the same address.

        A DTensor's version is the same on all ranks, so they agree on when to reduce an amax.
        """
        local = local_part(self._source())
        edited = local if self._dtensor is None else self._dtensor
        version = 0 if edited.is_inference() else edited._version
        return weakref.ref(local.untyped_storage()), local.data_ptr(), local.stride(), version


def _is_exporting() -> bool:
    """Such a graph outlives the block. Runs as Python, since torch 2.11 traces it to True."""
    return torch.compiler.is_exporting()


# What `torch.compiler.assume_constant_result` sets, without importing the compiler.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_inference_cast(record: bool, after: Tensor | None) -> bool:
    """Whether a forward pass without gradients asks. Only a backward pass gives `after`."""
    return record and after is None and not torch.is_grad_enabled()


def before_step() -> None:
    for cache in open_caches.copy():
        cache.drop()


def after_step() -> None:
    """The step's closure may have made casts. A fused optimizer leaves no mark on their weights."""
    for cache in open_caches.copy():
        cache.discard()
