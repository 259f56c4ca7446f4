"""The native file. Its tensors have compressed-tensors' names, so exports share the writer."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fp8train.checkpoint.contents import Contents, Entry, Layer, Plain, Stack, batches
from fp8train.checkpoint.layouts.tensors import Names, shard_tensors, stack_names, tensor_names
from fp8train.checkpoint.storage import checksums, paths
from fp8train.checkpoint.storage.paths import Location, Put
from fp8train.checkpoint.storage.safetensors_io import Shard, Stored, serialize
from fp8train.formats import CompactTensor, Scheme
from fp8train.formats.record import Record

KIND = "model"
_STACKS_VERSION = 2

# Each scheme's elements and block heights.
SCHEMES = {
    "tensor": (("e4m3", "e5m2"), (1,)),
    "row": (("e4m3",), (1,)),
    "block": (("e4m3",), (128,)),
    "mxfp8": (("e4m3",), (1,)),
    "nvfp4": (("e2m1",), (1, 16)),
}


def write(contents: Contents, file: Location, shard_size: int) -> None:
    """Replace `file` in one step. Shards are named by a digest, so none changes its content."""
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder; name a file, such as model.fp8.safetensors")
    file = file.target
    with paths.staged(file.parent, [file.name]) as put:
        write_shards(contents, file, shard_size, put, sealed=True)


def write_shards(
    contents: Contents,
    file: Location,
    shard_size: int,
    put: Put,
    *,
    sealed: bool = False,
    naming: Callable[[str, str], Names] = tensor_names,
) -> None:
    """Write one file, or shards and then their index."""
    if type(shard_size) is not int or shard_size < 1:
        raise ValueError(f"shard_size must be a number of bytes above 0, got {shard_size!r}")
    plan = list(batches(dict(sorted(contents.entries.items())), shard_size))
    weight_map: dict[str, str] = {}
    total = 0
    # Every shard has the file's version, so that an older reader refuses whichever it opens.
    stacked = any(isinstance(entry, Stack) for entry in contents.entries.values())
    version = _STACKS_VERSION if stacked else 1
    for number, entries in enumerate(plan, start=1):
        tensors = shard_tensors(entries, shard_size, naming, weight_map)
        metadata, tag = {}, ""
        if sealed:
            fields = _describe(contents, entries, number, len(plan))
            metadata = checksums.seal(KIND, fields, tensors, version)
            tag = hashlib.sha256(metadata[checksums.KEY].encode()).hexdigest()[:16]
        name = file.name if len(plan) == 1 else paths.shard_name(file, number, len(plan), tag)
        put(name, serialize(tensors, metadata))
        weight_map |= dict.fromkeys(tensors, name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(plan) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        put(file.index.name, [json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"])


def _describe(
    contents: Contents, entries: Mapping[str, Entry], number: int, count: int
) -> dict[str, Any]:
    layers, stacks = {}, {}
    for key, entry in entries.items():
        if isinstance(entry, Layer):
            layers[key.removesuffix("weight").removesuffix(".")] = _fields(entry.record)
        elif isinstance(entry, Stack):
            stacks[key] = _fields(entry.record)
    tied = {alias: key for alias, key in contents.tied.items() if key in entries}
    optional = {"stacks": stacks, "versions": contents.versions if number == 1 else {}}
    present = {name: value for name, value in optional.items() if value}
    return {"layers": layers, "tied": tied, "shard": [number, count], **present}


def _fields(record: Record) -> dict[str, Any]:
    scheme = record.scheme
    optional = {
        "transposed": record.transposed,
        "reciprocals": dict(record.reciprocals),
        "tied_to": record.tied_to,
    }
    return {
        "scheme": scheme.kind,
        "element": scheme.element,
        "block_rows": scheme.block_rows,
        "shape": [record.groups, *record.shape] if record.groups else list(record.shape),
        "recipe": dict(record.recipe),
        **{name: value for name, value in optional.items() if value},
    }


def read(file: Location, shards: list[Shard]) -> Contents:
    contents = Contents(str(file), "native", {}, files=[shard.file for shard in shards])
    places = []
    for shard in shards:
        if checksums.KEY not in shard.metadata:
            raise ValueError(f"{shard.file} is not a shard of {file}: it has no fp8train metadata")
        header = checksums.unseal(shard)
        layers: Any = header.get("layers")
        rest = dict(shard.tensors)
        stacks = header.get("stacks", {}) if header["version"] >= _STACKS_VERSION else {}
        described = isinstance(layers, dict) and isinstance(stacks, dict)
        if header.get("kind") != KIND or not described:
            raise ValueError(f"{shard.file} is damaged: its metadata describes no model")
        for name, fields in layers.items():
            key = f"{name}.weight" if name else "weight"
            contents.entries[key] = _layer(shard.file, key, fields, rest)
        for key, fields in stacks.items():
            contents.entries[key] = _stack(shard.file, key, fields, rest)
        checksums.check_header(shard, header)
        contents.entries |= {name: plain(stored) for name, stored in rest.items()}
        contents.tied |= header["tied"]
        contents.versions |= header.get("versions", {})
        places.append(header["shard"])
    if sorted(places) != [[number + 1, len(shards)] for number in range(len(shards))]:
        raise ValueError(
            f"{file} is incomplete: it has {len(shards)} of {places[0][1]} shards; "
            "open the index, with all shards beside it"
        )
    contents.verify = lambda: verify(shards)
    return contents


def plain(stored: Stored) -> Plain:
    part = stored.read_part if len(stored.shape) == 3 else None
    return Plain(stored.dtype, stored.shape, stored.read, part)


def verify(shards: list[Shard]) -> int:
    checked = [stored for shard in shards for stored in shard.tensors.values() if stored.checksum]
    for stored in checked:
        stored.verify()
    return len(checked)


def _record(file: Location, key: str, fields: Any, dims: int) -> Record:
    """All but the static input scales, which are tensors."""
    known = fields if isinstance(fields, dict) else {}
    kind, element, block_rows, shape, recipe = (
        known.get(name, "") for name in ("scheme", "element", "block_rows", "shape", "recipe")
    )
    elements, heights = SCHEMES.get(str(kind), ((), ()))
    if element not in elements or block_rows not in heights:
        raise ValueError(
            f"{file}: tensor {key!r} has the unknown scheme {kind!r} ({element}, blocks of "
            f"{block_rows} rows); this fp8train reads {', '.join(SCHEMES)}"
        )
    sizes = list(map(type, shape)) if isinstance(shape, list) else None
    if sizes != [int] * dims or not isinstance(recipe, dict) or (dims == 3 and shape[0] < 1):
        raise ValueError(f"{file}: tensor {key!r} has damaged metadata: {fields}")
    return Record(
        Scheme(kind, element, block_rows),
        (shape[-2], shape[-1]),
        recipe,
        transposed=known.get("transposed", False),
        reciprocals=known.get("reciprocals", {}),
        tied_to=known.get("tied_to"),
        groups=shape[0] if dims == 3 else 0,
    )


def _take_weight(
    file: Location, record: Record, names: Names, rest: dict[str, Stored]
) -> tuple[Stored, Stored, Stored | None, Stored | None]:
    """Take a weight's tensors out of `rest`, in the order of `Names`."""
    scheme, (rows, cols) = record.scheme, record.shape

    def one(name: str, dtype: torch.dtype, *shape: int) -> Stored:
        leading = (record.groups,) if record.groups else ()
        return take(file, rest, name, (dtype,), [(*leading, *shape)])

    data = one(names.data, scheme.dtype, rows, scheme.row_bytes(cols))
    scales = one(names.scales, scheme.scale_dtype, *scheme.scale_shape(rows, cols))
    gain = one(names.global_gain, torch.float32, 1) if scheme.kind == "nvfp4" else None
    has_static = names.static_input in rest and scheme.kind in ("tensor", "row", "nvfp4")
    return data, scales, gain, one(names.static_input, torch.float32, 1) if has_static else None


def _layer(file: Location, key: str, fields: Any, rest: dict[str, Stored]) -> Layer:
    record = _record(file, key, fields, dims=2)
    names = tensor_names(key, record.scheme.kind)
    data, scales, gain, static = _take_weight(file, record, names, rest)

    def read() -> CompactTensor:
        global_gain = None if gain is None else gain.read()
        return CompactTensor(data.read(), scales.read(), record.scheme, record.shape, global_gain)

    return Layer(record, read).noting(static_input=None if static is None else positive(static))


def _stack(file: Location, key: str, fields: Any, rest: dict[str, Stored]) -> Stack:
    record = _record(file, key, fields, dims=3)
    names = stack_names(key, record.scheme.kind)
    data, scales, gain, static = _take_weight(file, record, names, rest)

    def read(index: int) -> CompactTensor:
        codes, factors = data.read_part(index), scales.read_part(index)
        global_gain = None if gain is None else gain.read_part(index)
        return CompactTensor(codes, factors, record.scheme, record.shape, global_gain)

    return Stack(record, read).noting(static_inputs=None if static is None else positives(static))


def take(
    origin: object,
    rest: dict[str, Stored],
    name: str,
    dtypes: tuple[torch.dtype, ...],
    shapes: list[tuple[int, ...]],
) -> Stored:
    """Take one tensor out of `rest`, once it is known to have one of these dtypes and shapes."""
    stored = rest.pop(name, None)
    if stored is None:
        raise ValueError(f"{origin}: tensor {name!r} is missing")
    if stored.dtype not in dtypes or stored.shape not in shapes:
        raise stored.fault(
            f"must be {' or '.join(map(str, dtypes))} {list(shapes[0])}, "
            f"got {stored.dtype} {list(stored.shape)}"
        )
    return stored


def positive(stored: Stored) -> float:
    return positives(stored)[0]


def positives(stored: Stored) -> tuple[float, ...]:
    values = tuple(stored.read().flatten().tolist())
    for value in values:
        if not 0 < value < math.inf:
            raise stored.fault(f"must be a finite number above 0, got {value}")
    return values
