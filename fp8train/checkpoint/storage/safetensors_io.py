"""Safetensors files, single or sharded, read and written one tensor at a time.

The safetensors package reads them, and names their dtypes and shapes. This is done by hand:

- Writing. The package needs all tensors on the CPU at once, orders metadata at random, and streams
  only to a local file, with mode 0600. Ours must stream from a GPU to any file system, and come
  out the same every time.
- Reading one matrix of a stacked tensor; see `parts`.
- Naming the tensor at which a damaged file goes wrong, which the package's errors do not.
- Opening a version-1 file with a tensor name that is not Unicode, such as a path's stray bytes.
"""

import contextlib
import json
import math
import os
import posixpath
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, TensorSpec, safe_open
from torch import Tensor

from fp8train.checkpoint.storage.parts import PartReader, Streamed, raw_bytes
from fp8train.checkpoint.storage.paths import INDEX, Location, local_path

F4 = torch.float4_e2m1fn_x2  # two values in each element; torch casts it to and from nothing

_HEADER_LIMIT = 100_000_000  # that of the safetensors package
_SMALL = 1 << 20  # the bytes that are not worth reading in parts


def spelling(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[str, list[int]]:
    """A dtype and a shape as a header has them."""
    spec = TensorSpec(dtype=str(dtype).removeprefix("torch."), shape=shape, data_ptr=0, data_len=0)
    return spec.dtype, spec.shape


_DTYPES: dict[str, torch.dtype] = {}
for _dtype in [value for value in vars(torch).values() if isinstance(value, torch.dtype)]:
    with contextlib.suppress(SafetensorError):
        _DTYPES[spelling(_dtype, ())[0]] = _dtype


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def checksum(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"


def tensor_checksum(tensor: Tensor | Streamed) -> str:
    if isinstance(tensor, Streamed):
        return f"{tensor.checksum():08x}"
    return checksum(raw_bytes(tensor))


def why_unstorable(tensor: Tensor) -> str | None:
    if tensor.is_meta:
        return "is on the meta device, so it has no values"
    if tensor.dtype == F4 and tensor.dim() == 0:
        return f"is a scalar of {F4}, which safetensors cannot hold; give it a dimension"
    if tensor.dtype not in _DTYPES.values() or tensor.layout != torch.strided or tensor.is_nested:
        return f"is a {tensor.layout} tensor of {tensor.dtype}, which safetensors cannot hold"
    return None


def serialize(
    tensors: Mapping[str, Tensor | Streamed], metadata: Mapping[str, str]
) -> Iterator[Any]:
    """The pieces of a file. Wide types come first, which aligns every tensor."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    table: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        dtype, shape = spelling(tensor.dtype, tensor.shape)
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = canonical(table).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _HEADER_LIMIT:
        raise ValueError(
            f"names and metadata take {len(header)} bytes, but a safetensors header holds "
            f"{_HEADER_LIMIT}; keep large values in tensors"
        )
    yield len(header).to_bytes(8, "little") + header
    for name in names:
        tensor = tensors[name]
        yield from tensor.pieces() if isinstance(tensor, Streamed) else [raw_bytes(tensor)]


@dataclass
class Stored:
    """A tensor in an open file. Replacing or deleting the file does not change what it reads."""

    file: Location
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    fetch: Callable[[], Tensor]
    fetch_part: Callable[[int], Tensor] | None = None  # in a file that has stacked tensors
    checksum: str | None = None
    _running: list[int] | None = None  # the checksum up to each part, once the whole has passed

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def fault(self, problem: str) -> ValueError:
        return ValueError(f"{self.file}: tensor {self.name!r} {problem}")

    def read(self) -> Tensor:
        try:
            with torch.device("cpu"):
                tensor = self.fetch()
        except SafetensorError as error:
            raise self.fault(f"cannot be read ({error}); copy or save the file again") from None
        if self.dtype == F4:  # a view of the mapped file
            tensor = tensor.clone()
        if self.checksum is not None:
            self._compare(zlib.crc32(raw_bytes(tensor)))
        return tensor

    def read_part(self, index: int) -> Tensor:
        """`read()[index]`. The first call checks the whole tensor, and each call its own part."""
        if self.checksum is None:
            return self._part(index)
        running, part = self._running or self._check_parts(), self._part(index)
        if zlib.crc32(raw_bytes(part), running[index]) != running[index + 1]:
            raise self.fault("changed while it was being read; copy or save the file again")
        return part

    def verify(self) -> None:
        """Check the checksum, holding no more than one matrix of a large stack."""
        if len(self.shape) == 3 and self.nbytes > _SMALL:
            self._check_parts()
        else:
            self.read()

    def _part(self, index: int) -> Tensor:
        assert self.fetch_part is not None
        try:
            return self.fetch_part(index)
        except EOFError as error:
            raise self.fault(f"cannot be read ({error}); copy or save the file again") from None

    def _check_parts(self) -> list[int]:
        running = [0]
        for index in range(self.shape[0]):
            running.append(zlib.crc32(raw_bytes(self._part(index)), running[-1]))
        self._compare(running[-1])
        self._running = running
        return running

    def _compare(self, crc: int) -> None:
        if (found := f"{crc:08x}") != self.checksum:
            raise self.fault(
                f"is damaged: its checksum is {found}, expected {self.checksum}; "
                "copy or save the file again"
            )


@dataclass
class Shard:
    file: Location
    metadata: dict[str, str]
    tensors: dict[str, Stored]


def parse_json(text: str | bytes, what: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is damaged: it is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is damaged: expected a JSON object, got {type(value).__name__}")
    return value


def open_shard(file: Location) -> Shard:
    """Open a file. A remote one is copied to a temporary file first, as the package needs."""
    with local_path(file) as given, _with_unicode_names(given) as (path, names):
        try:
            # A mapped file would stay in resident memory, and crash the process if it is truncated.
            handle = mapped = safe_open(path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise ValueError(_damage(file, path) or f"{file} cannot be read: {error}") from None
        tensors, views = {}, {name: handle.get_slice(name) for name in handle.offset_keys()}
        parts = PartReader(path) if any(len(v.get_shape()) == 3 for v in views.values()) else None
        for name, view in views.items():
            dtype, shape, source = _DTYPES.get(code := view.get_dtype()), view.get_shape(), handle
            if dtype is None or (dtype == F4 and shape[-1] % 2):
                raise ValueError(f"{file}: tensor {name!r} is {code} {shape}, which torch lacks")
            if dtype == F4:  # safetensors 0.8 reads it only from a mapped file
                source = mapped = safe_open(path, "pt") if mapped is handle else mapped
                shape[-1] //= 2
            own = names.get(name, name)
            whole = partial(source.get_tensor, name)
            part = None if parts is None else partial(parts.read, name, dtype, tuple(shape))
            tensors[own] = Stored(file, own, dtype, tuple(shape), whole, part)
        return Shard(file, handle.metadata() or {}, tensors)


@contextlib.contextmanager
def _with_unicode_names(path: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The file, or a copy whose lone surrogates are escaped, with the true names of its tensors."""
    # The package would report any failure to open, such as a missing right, as "No such file".
    with open(path, "rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = stream.read(length if length <= _HEADER_LIMIT else 0)
        table: dict[str, Any] = {}
        with contextlib.suppress(ValueError, RecursionError):
            table = json.loads(header) if header.startswith(b"{") and b"\\udc" in header else {}
        names = {name.encode(errors="backslashreplace").decode(): name for name in table}
        if list(names) == list(table):
            yield path, {}
            return
        with tempfile.TemporaryDirectory(prefix="fp8train-", ignore_cleanup_errors=True) as folder:
            header = json.dumps({new: table[old] for new, old in names.items()}).encode()
            with open(mended := os.path.join(folder, "copy"), "wb") as copy:
                copy.write(len(header).to_bytes(8, "little") + header)
                shutil.copyfileobj(stream, copy)
            yield mended, names


def _damage(file: Location, path: str) -> str | None:
    """What is wrong with a file that the package refused, where we can say more than it does."""
    with open(path, "rb") as stream:
        start, size = stream.read(9), os.path.getsize(path)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or length > _HEADER_LIMIT:
            return f"{file} is not a safetensors file: its first bytes are {start!r}"
        if 8 + length > size:
            return f"{file} is truncated within its header; copy or save it again"
        table = parse_json(b"{" + stream.read(max(length - 1, 0)), f"the header of {file}")
    table.pop("__metadata__", None)
    with contextlib.suppress(LookupError, TypeError, ValueError):
        ends = sorted((8 + length + entry["data_offsets"][1], n) for n, entry in table.items())
        for end, name in ends:
            if end > size:
                return (
                    f"{file}: tensor {name!r} ends at byte {end}, but the file has {size}: it is "
                    "truncated; copy or save it again"
                )
        if (extra := size - max(ends)[0]) > 0:
            return f"{file} is damaged: it has {extra} bytes after its last tensor"
    return None


def open_shards(file: Location) -> list[Shard]:
    """Open a file, or else the shards that its index lists. The index's own path works too."""
    if not file.name.endswith(INDEX) and file.is_file():
        return [open_shard(file)]
    # After a sharded save through a link, the index lies beside the link's target.
    index = file if file.name.endswith(INDEX) else file.target.index
    if not index.is_file():
        raise FileNotFoundError(f"{file} does not exist")
    weight_map = parse_json(index.read(), index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} is damaged: it has no weight_map of tensors to files")
    shards: dict[str, Shard] = {}
    for tensor, name in weight_map.items():
        if not _is_inside(name):
            raise ValueError(f"{index}: tensor {tensor!r} points outside the folder, to {name!r}")
        if name not in shards:
            if not (index.parent / name).is_file():
                raise ValueError(f"{index}: the shard {name!r} with tensor {tensor!r} is missing")
            shards[name] = open_shard(index.parent / name)
        if tensor not in shards[name].tensors:
            raise ValueError(f"{shards[name].file}: tensor {tensor!r} of the index is missing")
    for name, shard in shards.items():
        for stored in shard.tensors.values():
            if weight_map.get(stored.name) != name:
                raise stored.fault(f"is not listed for this shard in {index.name}")
    return list(shards.values())


def _is_inside(name: Any) -> bool:
    """Links are not followed, since those in the Hugging Face cache lead out of the folder."""
    if not isinstance(name, str) or "\\" in name or "://" in name or name[1:3] == ":/":
        return False
    return not posixpath.isabs(name) and ".." not in name.split("/")
