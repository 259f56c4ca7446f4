"""The scale update of a whole model in one launch: one program per lane of each slot."""

import struct
import weakref
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fp8train.kernels import reference
from fp8train.kernels.interface import Slot
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.numerics import gain_for
from fp8train.kernels.triton.runtime import address_table, reaching

CHUNK = tl.constexpr(256)

# Address tables, kept as long as their first slot: a captured CUDA graph may still read one.
_tables: "weakref.WeakKeyDictionary[Slot, dict[tuple[object, ...], Tensor]]"
_tables = weakref.WeakKeyDictionary()


@triton.jit
def update_gains(table: tl.tensor) -> None:
    """A row holds the addresses of gain, pending and history, the length, the target, the rule."""
    row = table + tl.program_id(0) * 6
    gain = tl.load(row).to(tl.pointer_type(tl.float32))
    pending = tl.load(row + 1).to(tl.pointer_type(tl.float32))
    history = tl.load(row + 2).to(tl.pointer_type(tl.float32))
    length = tl.load(row + 3).to(tl.int32)
    target = tl.load(row + 4).to(tl.int32).to(tl.float32, bitcast=True)
    newest = tl.load(pending)
    if newest > 0.0:
        largest = newest
        chunks = tl.cdiv(length, CHUNK)
        # Shift in place, oldest chunk first; the barrier parts each chunk's reads from its writes.
        for done in range(chunks):
            index = (chunks - 1 - done) * CHUNK + tl.arange(0, CHUNK)
            values = tl.load(history + index - 1, (index > 0) & (index < length), other=0.0)
            values = tl.where(index == 0, newest, values)
            largest = tl.maximum(largest, tl.max(values))
            tl.debug_barrier()
            tl.store(history + index, values, index < length)
        tl.store(gain, gain_for(tl.where(tl.load(row + 5) == 1, largest, newest), target, False))
        tl.store(pending, 0.0)


def update(slots: Sequence[Slot]) -> None:
    # A user's rule is Python, so only torch can apply it.
    reference.update([slot for slot in slots if callable(slot.rule)])
    slots = [slot for slot in slots if not callable(slot.rule)]
    if not slots:
        return
    tensors = [tensor for slot in slots for tensor in (slot.gain, slot.pending, slot.history)]
    # The weak references keep a new slot at a dead one's addresses from matching.
    key = (*map(weakref.ref, slots), *(tensor.data_ptr() for tensor in tensors))
    known = _tables.setdefault(slots[0], {})
    if key not in known:
        known[key] = address_table([row for slot in slots for row in _rows(slot)], tensors[0])
    table = known[key]
    with reaching(tensors):
        launch(update_gains, (len(table),), table, (table,), warps=2)


def _rows(slot: Slot) -> list[list[int]]:
    (target,) = struct.unpack("<i", struct.pack("<f", slot.target))
    fields = [slot.history.shape[1], target, int(slot.rule == "max")]
    lanes = [
        (t.data_ptr(), t.stride(0) * t.itemsize) for t in (slot.gain, slot.pending, slot.history)
    ]
    return [[*(at + lane * step for at, step in lanes), *fields] for lane in range(len(slot.gain))]
