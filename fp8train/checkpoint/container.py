"""Safetensors files, single or sharded, read and written one tensor at a time.

The safetensors package wants all tensors at once, maps local files only, and orders its metadata
at random. These files must stream, live on any file system and come out the same every time.
"""

import json
import math
import posixpath
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8train.checkpoint.files import INDEX, Location

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_HEADER_LIMIT = 100_000_000  # that of the safetensors package


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order; not a copy if they already lie so on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def checksum(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"


def why_unstorable(tensor: Tensor) -> str | None:
    if tensor.is_meta:
        return "is on the meta device, so it has no values"
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided or tensor.is_nested:
        return f"is a {tensor.layout} tensor of {tensor.dtype}, which safetensors cannot hold"
    return None


def serialize(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Iterator[Any]:
    """The pieces of a file. Wide types come first, which aligns every tensor."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    table: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.numel() * tensor.element_size()
        dtype, shape = DTYPE_NAMES[tensor.dtype], list(tensor.shape)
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
        yield raw_bytes(tensors[name])


@dataclass
class Stored:
    """A tensor in a file."""

    file: Location
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    checksum: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def fault(self, problem: str) -> ValueError:
        return ValueError(f"{self.file}: tensor {self.name!r} {problem}")

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        view = raw_bytes(tensor)
        if _read_into(self.file, self.offset, view) != self.nbytes:
            raise self.fault("is cut short: the file is truncated; copy or save it again")
        if self.checksum is not None and (found := checksum(view)) != self.checksum:
            raise self.fault(
                f"is damaged: its checksum is {found}, expected {self.checksum}; "
                "copy or save the file again"
            )
        return tensor


def _read_into(file: Location, offset: int, view: memoryview) -> int:
    if file.is_local:
        with open(file.path, "rb") as handle:
            handle.seek(offset)
            return handle.readinto(view)
    data = file.fs.cat_file(file.path, start=offset, end=offset + len(view)) if view else b""
    view[: len(data)] = data
    return len(data)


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


def is_shape(value: Any) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**62 for n in value)


def open_shard(file: Location) -> Shard:
    """Read a file's header, and check that its tensors fill the rest exactly."""
    size, start = file.fs.size(file.path), memoryview(bytearray(9))
    _read_into(file, 0, start)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or length > _HEADER_LIMIT:
        raise ValueError(f"{file} is not a safetensors file: its first bytes are {bytes(start)!r}")
    header = bytearray(length)
    if _read_into(file, 8, memoryview(header)) != length:
        raise ValueError(f"{file} is truncated within its header; copy or save it again")
    table = parse_json(bytes(header), f"the header of {file}")
    metadata = table.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError(f"the header of {file} is damaged: its metadata must map to strings")
    end = 8 + length
    tensors = {name: _stored(file, name, fields, end) for name, fields in table.items()}
    for stored in sorted(tensors.values(), key=lambda stored: (stored.offset, stored.nbytes)):
        if stored.offset != end:
            raise stored.fault(f"starts at byte {stored.offset}, expected {end}: a damaged header")
        end += stored.nbytes
        if end > size:
            raise stored.fault(
                f"ends at byte {end}, but the file has {size}: it is truncated; "
                "copy or save it again"
            )
    if end != size:
        raise ValueError(f"{file} is damaged: it has {size - end} bytes after its last tensor")
    return Shard(file, metadata, tensors)


def _stored(file: Location, name: str, fields: Any, base: int) -> Stored:
    known = fields if isinstance(fields, dict) else {}
    dtype, shape, span = (known.get(key, "") for key in ("dtype", "shape", "data_offsets"))
    if isinstance(dtype, str) and dtype in DTYPES and is_shape(shape) and is_shape(span) and span:
        stored = Stored(file, name, DTYPES[dtype], tuple(shape), base + span[0])
        if span == [span[0], span[0] + stored.nbytes]:
            return stored
    raise ValueError(f"{file}: tensor {name!r} has a damaged or unsupported entry: {fields}")


def open_shards(file: Location) -> list[Shard]:
    """Open a file, or else the shards that its index lists. The index's own path works too."""
    if not file.name.endswith(INDEX) and file.is_file():
        return [open_shard(file)]
    index = file if file.name.endswith(INDEX) else file.index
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
    """Judged by the name alone: a model hub's cache is made of links that lead elsewhere."""
    if not isinstance(name, str) or "\\" in name or "://" in name or name[1:3] == ":/":
        return False
    return not posixpath.isabs(name) and ".." not in name.split("/")
