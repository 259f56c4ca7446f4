"""The native file. Its tensors have compressed-tensors' names, so exports share the writer."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8train.checkpoint.contents import (
    Contents,
    Entry,
    Layer,
    Plain,
    batches,
    compact,
)
from fp8train.checkpoint.storage import checksums, paths
from fp8train.checkpoint.storage.paths import Location, Put
from fp8train.checkpoint.storage.safetensors_io import Shard, Stored, serialize
from fp8train.formats import CompactTensor, Scheme
from fp8train.formats.record import Record
from fp8train.formats.scheme import round_up

KIND = "model"

_ALIGNMENT = 8

# Each scheme's elements and block heights.
SCHEMES = {
    "tensor": (("e4m3", "e5m2"), (1,)),
    "row": (("e4m3",), (1,)),
    "block": (("e4m3",), (128,)),
    "mxfp8": (("e4m3",), (1,)),
    "nvfp4": (("e2m1",), (1, 16)),
}


class Names(NamedTuple):
    """What a file calls the tensors of one layer."""

    data: str
    scales: str
    global_gain: str
    static_input: str


def tensor_names(key: str, kind: str) -> Names:
    stem = key.removesuffix("weight")
    if kind == "nvfp4":
        suffixes = ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")
    else:
        suffixes = ("weight", "weight_scale", "weight_global_scale", "input_scale")
    return Names(*(stem + suffix for suffix in suffixes))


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
    for number, entries in enumerate(plan, start=1):
        tensors = _read_tensors(entries, shard_size // 8, naming, weight_map)
        metadata, tag = {}, ""
        if sealed:
            metadata = checksums.seal(
                KIND, _describe(contents, entries, number, len(plan)), tensors
            )
            tag = hashlib.sha256(metadata[checksums.KEY].encode()).hexdigest()[:16]
        name = file.name if len(plan) == 1 else paths.shard_name(file, number, len(plan), tag)
        put(name, serialize(tensors, metadata))
        weight_map |= dict.fromkeys(tensors, name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(plan) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        put(file.index.name, [json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"])


def _read_tensors(
    entries: Mapping[str, Entry],
    batch_size: int,
    naming: Callable[[str, str], Names],
    taken: Mapping[str, str],
) -> dict[str, Tensor]:
    """One shard's tensors on the CPU. A device holds only one batch of them at a time."""
    # Allocate once: small allocations among the temporaries of quantizing fragment the heap.
    size = sum(entry.nbytes + 2 * _ALIGNMENT for entry in entries.values())
    free = torch.empty(size, dtype=torch.uint8, device="cpu")

    def keep(tensor: Tensor) -> Tensor:
        nonlocal free
        if tensor.nbytes > batch_size:  # copying a large tensor would double its memory
            return tensor.cpu()
        place, free = free[: tensor.nbytes], free[round_up(tensor.nbytes, _ALIGNMENT) :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def quantized(layers: Mapping[str, Layer]) -> Iterator[tuple[str, Tensor]]:
        matrices = compact([layer.read() for layer in layers.values()])
        for (key, layer), matrix in zip(layers.items(), matrices, strict=True):
            names = naming(key, matrix.scheme.kind)
            yield from ((names.data, keep(matrix.data)), (names.scales, keep(matrix.scales)))
            if matrix.global_gain is not None:
                yield names.global_gain, matrix.global_gain.cpu()
            if layer.record.static_input is not None:
                yield names.static_input, scalar(layer.record.static_input)

    found = [(key, keep(e.read())) for key, e in entries.items() if isinstance(e, Plain)]
    for batch in batches({k: e for k, e in entries.items() if isinstance(e, Layer)}, batch_size):
        found += quantized(batch)
    tensors: dict[str, Tensor] = {}
    for name, tensor in found:
        if name in tensors or name in taken:
            raise ValueError(f"tensor {name!r} has the name of an FP8 layer's scale; rename it")
        tensors[name] = tensor
    return tensors


def scalar(value: float) -> Tensor:
    return torch.tensor([value], dtype=torch.float32, device="cpu")


def _describe(
    contents: Contents, entries: Mapping[str, Entry], number: int, count: int
) -> dict[str, Any]:
    layers = {}
    for key, entry in entries.items():
        if isinstance(entry, Layer):
            record, scheme = entry.record, entry.record.scheme
            optional = {
                "transposed": record.transposed,
                "reciprocals": dict(record.reciprocals),
                "tied_to": record.tied_to,
            }
            layers[key.removesuffix("weight").removesuffix(".")] = {
                "scheme": scheme.kind,
                "element": scheme.element,
                "block_rows": scheme.block_rows,
                "shape": list(record.shape),
                "recipe": dict(record.recipe),
                **{name: value for name, value in optional.items() if value},
            }
    tied = {alias: key for alias, key in contents.tied.items() if key in entries}
    versions = {"versions": contents.versions} if number == 1 and contents.versions else {}
    return {"layers": layers, "tied": tied, "shard": [number, count], **versions}


def read(file: Location, shards: list[Shard]) -> Contents:
    contents = Contents(str(file), "native", {}, files=[shard.file for shard in shards])
    places = []
    for shard in shards:
        if checksums.KEY not in shard.metadata:
            raise ValueError(f"{shard.file} is not a shard of {file}: it has no fp8train metadata")
        header = checksums.unseal(shard)
        layers, rest = header.get("layers"), dict(shard.tensors)
        if header.get("kind") != KIND or not isinstance(layers, dict):
            raise ValueError(f"{shard.file} is damaged: its metadata describes no model")
        for name, fields in layers.items():
            key = f"{name}.weight" if name else "weight"
            contents.entries[key] = _layer(shard.file, key, fields, rest)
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
    return Plain(stored.dtype, stored.shape, stored.read)


def verify(shards: list[Shard]) -> int:
    checked = [stored for shard in shards for stored in shard.tensors.values() if stored.checksum]
    for stored in checked:
        stored.read()
    return len(checked)


def _layer(file: Location, key: str, fields: Any, rest: dict[str, Stored]) -> Layer:
    """Take the layer's tensors out of `rest`."""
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
    if sizes != [int, int] or not isinstance(recipe, dict):
        raise ValueError(f"{file}: tensor {key!r} has damaged metadata: {fields}")
    scheme, (rows, cols) = Scheme(kind, element, block_rows), shape
    names = tensor_names(key, kind)
    data = take(file, rest, names.data, (scheme.dtype,), [(rows, scheme.row_bytes(cols))])
    scales = take(file, rest, names.scales, (scheme.scale_dtype,), [scheme.scale_shape(rows, cols)])
    gain = static = None
    if kind == "nvfp4":
        gain = take(file, rest, names.global_gain, (torch.float32,), [(1,)])
    if names.static_input in rest and kind in ("tensor", "row", "nvfp4"):
        static = positive(take(file, rest, names.static_input, (torch.float32,), [(1,)]))

    def read() -> CompactTensor:
        global_gain = None if gain is None else gain.read()
        return CompactTensor(data.read(), scales.read(), scheme, (rows, cols), global_gain)

    transposed, reciprocals = known.get("transposed", False), known.get("reciprocals", {})
    tied_to = known.get("tied_to")
    return Layer(
        Record(scheme, (rows, cols), recipe, transposed, static, reciprocals, tied_to), read
    )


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
    value = float(stored.read())
    if not 0 < value < math.inf:
        raise stored.fault(f"must be a finite number above 0, got {value}")
    return value
