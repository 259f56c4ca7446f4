"""What a checkpoint holds, whatever its format. Nothing is read or quantized until asked for.

Every source, a live model included, becomes `Contents`, and every writer takes `Contents`.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8train.checkpoint.storage.paths import Location
from fp8train.formats import CompactTensor, QuantizedTensor
from fp8train.formats.record import Record
from fp8train.formats.tensor import block_scaled_values
from fp8train.kernels import layout

SHARD_SIZE = 2_000_000_000
# The most bytes that are moved to a device at once.
BATCH_SIZE = SHARD_SIZE // 8

Note = Callable[[str, str], None]  # reports what happened, and to which tensor


@dataclass(frozen=True)
class Plain:
    """A tensor that is kept as it is. If it has 3 dimensions, `part` reads one matrix alone."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    part: Callable[[int], Tensor] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def of_parts(
        dtype: torch.dtype, shape: tuple[int, ...], part: Callable[[int], Tensor]
    ) -> "Plain":
        def read() -> Tensor:
            first = part(0)
            whole = first.new_empty(shape)
            for index in range(len(whole)):
                whole[index] = part(index) if index else first
            return whole

        return Plain(dtype, shape, read, part)

    def to(self, dtype: torch.dtype) -> "Plain":
        own = self.part
        part = None if own is None else lambda index: own(index).to(dtype)
        return Plain(dtype, self.shape, lambda: self.read().to(dtype), part)


Kind = TypeVar("Kind", bound="Quantized")


@dataclass(frozen=True)
class Quantized:
    """A quantized weight: a `Layer` or a `Stack`."""

    record: Record

    @property
    def shape(self) -> tuple[int, ...]:
        return self.record.stored_shape

    @property
    def nbytes(self) -> int:
        scheme, (rows, cols) = self.record.scheme, self.record.shape
        scales = math.prod(scheme.scale_shape(rows, cols)) * scheme.scale_dtype.itemsize
        return (self.record.groups or 1) * (rows * scheme.row_bytes(cols) + scales)

    def unquantized(self, dtype: torch.dtype, *, master: bool = False) -> Plain:
        """The weight as a state dict holds it; with `master`, unrounded if the source allows."""
        raise NotImplementedError

    def noting(self: Kind, **changes: Any) -> Kind:
        return dataclasses.replace(self, record=dataclasses.replace(self.record, **changes))


@dataclass(frozen=True)
class Layer(Quantized):
    """One quantized matrix. `master`, where the source has it, reads the unquantized one."""

    read: Callable[[], CompactTensor | QuantizedTensor]
    master: Callable[[], Tensor] | None = None

    def dequantize(self) -> Tensor:
        """The matrix in fp32."""
        (matrix,) = compact([self.read()])
        if (factor := self.record.reciprocals.get("weight_global_scale")) is not None:
            return block_scaled_values(matrix, matrix.scales) * factor
        return matrix.dequantize()

    def unquantized(self, dtype: torch.dtype, *, master: bool = False) -> Plain:
        def read() -> Tensor:
            matrix = self.master() if master and self.master else self.dequantize()
            return (matrix.t() if self.record.transposed else matrix).to(dtype).contiguous()

        return Plain(dtype, self.shape, read)


@dataclass(frozen=True)
class Stack(Quantized):
    """Quantized matrices of one shape, such as experts. Each is read alone, by its index."""

    read: Callable[[int], CompactTensor | QuantizedTensor]
    master: Callable[[int], Tensor] | None = None

    def member(self, index: int) -> Layer:
        """One matrix, as the layer that it would be alone."""
        static = None if self.record.static_inputs is None else self.record.static_inputs[index]
        record = dataclasses.replace(
            self.record, groups=0, static_inputs=None, static_input=static, tied_to=None
        )
        master = None if self.master is None else functools.partial(self.master, index)
        return Layer(record, functools.partial(self.read, index), master)

    def unquantized(self, dtype: torch.dtype, *, master: bool = False) -> Plain:
        def part(index: int) -> Tensor:
            return self.member(index).unquantized(dtype, master=master).read()

        return Plain.of_parts(dtype, self.shape, part)


Entry = Plain | Quantized
Sized = TypeVar("Sized", bound=Entry)


@dataclass
class Contents:
    origin: str  # what errors call the source
    format: str
    entries: dict[str, Entry]  # by state-dict key
    tied: dict[str, str] = field(default_factory=dict)  # further keys of those entries
    files: list[Location] = field(default_factory=list)
    folder: Location | None = None  # where its config.json lies, if it has one
    verify: Callable[[], int] = lambda: 0  # checks all checksums, and counts them
    versions: dict[str, Any] = field(default_factory=dict)  # modules' `_version`, where not 1

    @property
    def layers(self) -> dict[str, Layer]:
        return {key: entry for key, entry in self.entries.items() if isinstance(entry, Layer)}

    @property
    def quantized(self) -> dict[str, Quantized]:
        """The layers and the stacks."""
        return {key: entry for key, entry in self.entries.items() if isinstance(entry, Quantized)}

    def owner(self, key: str) -> str:
        """The key of the entry with the most exact values for `key`."""
        key = self.tied.get(key, key)
        entry = self.entries[key]
        master = entry.record.tied_to if isinstance(entry, Quantized) else None
        return master if master is not None and master in self.entries else key

    def agree(self, first: str, second: str) -> bool:
        """Whether two keys hold the same values. They are read unless the source ties them."""
        if self.owner(first) == self.owner(second):
            return True
        entries = (self.entries[self.owner(key)] for key in (first, second))
        one, other = (
            (e.unquantized(torch.float32, master=True) if isinstance(e, Quantized) else e).read()
            for e in entries
        )
        return one.shape == other.shape and bool((one == other).all())

    def misfit(self, key: str, shape: Sequence[int], expected: Sequence[int]) -> ValueError:
        return ValueError(
            f"{self.origin}: tensor {key!r} has shape {list(shape)}, "
            f"but the model's has {list(expected)}"
        )

    def all_keys(self) -> list[str]:
        return [*self.entries, *self.tied]

    def beneath(self, prefix: str) -> "Contents":
        """The part whose keys start with `prefix`, without the prefix."""
        entries: dict[str, Entry] = {}
        tied: dict[str, str] = {}
        first: dict[str, str] = {}
        for key in self.all_keys():
            if key.startswith(prefix):
                source, short = self.tied.get(key, key), key.removeprefix(prefix)
                if first.setdefault(source, short) == short:
                    entries[short] = self.entries[source]
                else:
                    tied[short] = first[source]
        for key, entry in entries.items():
            if isinstance(entry, Quantized) and entry.record.tied_to is not None:
                entries[key] = entry.noting(tied_to=first.get(entry.record.tied_to))
        versions = {
            name[len(prefix) :]: version
            for name, version in self.versions.items()
            if f"{name}.".startswith(prefix)
        }
        return dataclasses.replace(self, entries=entries, tied=tied, versions=versions)

    def without(self, keys: Container[str]) -> "Contents":
        """Less these keys, except for an entry that another key is tied to."""
        tied = {alias: key for alias, key in self.tied.items() if alias not in keys}
        needed = set(tied.values())
        entries = {k: v for k, v in self.entries.items() if k not in keys or k in needed}
        return dataclasses.replace(self, entries=entries, tied=tied)

    def prefix_for(self, wanted: Sequence[str]) -> str:
        """The prefix, such as a LightningModule's "model.", under which most of `wanted` lie."""
        keys, counts = set(wanted), defaultdict[str, int](int)
        for key in self.all_keys():
            for prefix in prefixes(key):
                counts[prefix] += key.removeprefix(prefix) in keys
        most = max(counts.values(), default=0)
        best = [prefix for prefix, count in counts.items() if count == most]
        if most == 0 or "" in best:
            return ""
        if len(best) > 1:
            raise ValueError(
                f"{self.origin} holds more than one model that fits, under {best[0]!r} and "
                f"{best[1]!r}; load it into the module that saved it"
            )
        return best[0]


def prefixes(key: str) -> list[str]:
    """Those of the modules above a key: "", "a." and "a.b." for "a.b.weight"."""
    return ["", *(key[: end + 1] for end, char in enumerate(key) if char == ".")]


def batches(entries: Mapping[str, Sized], limit: int) -> Iterator[dict[str, Sized]]:
    """Runs of entries, in order, of at most `limit` bytes. A larger entry stands alone."""
    batch: dict[str, Sized] = {}
    size = 0
    for key, entry in entries.items():
        if batch and size + entry.nbytes > limit:
            yield batch
            batch, size = {}, 0
        batch[key] = entry
        size += entry.nbytes
    yield batch


def layout_backend(device: torch.device) -> str:
    """On a CPU `auto` would warn that FP8 is emulated, though only bytes are rearranged."""
    return "auto" if device.type == "cuda" else "reference"


def compact(matrices: Sequence[CompactTensor | QuantizedTensor]) -> list[CompactTensor]:
    """The matrices as files hold them, with one launch per device."""
    out: list[Any] = list(matrices)
    pending = defaultdict(list)
    for index, matrix in enumerate(matrices):
        if isinstance(matrix, QuantizedTensor):
            pending[matrix.data.device].append(index)
    for device, indices in pending.items():
        converted = layout.to_compact([out[index] for index in indices], layout_backend(device))
        for index, matrix in zip(indices, converted, strict=True):
            out[index] = matrix
    return out


def moved(matrix: CompactTensor, device: torch.device | str) -> CompactTensor:
    gain = None if matrix.global_gain is None else matrix.global_gain.to(device)
    data, scales = matrix.data.to(device), matrix.scales.to(device)
    return CompactTensor(data, scales, matrix.scheme, matrix.shape, gain)
