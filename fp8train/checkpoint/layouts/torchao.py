"""torchao's safetensors, whose header describes each tensor subclass that was flattened."""

from collections.abc import Sequence
from typing import Any

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts.fitting import Kind, block_of
from fp8train.checkpoint.layouts.reader import Reader
from fp8train.checkpoint.storage.safetensors_io import Shard, parse_json

NAME = "torchao"

# The tensors of a subclass, and what `Reader` calls them after the weight's key.
_PARTS = {
    "qdata": "",
    "scale": "_scale",
    "per_tensor_scale": "_scale_2",
    "act_per_tensor_scale": "_input_scale",
}


def is_marked(reader: Reader, shards: Sequence[Shard]) -> bool:
    described = any("tensor_names" in shard.metadata for shard in shards)
    return described and any(name.endswith("_qdata") for name in reader.rest)


def read(reader: Reader, shards: Sequence[Shard]) -> Contents:
    header = {key: text for shard in shards for key, text in shard.metadata.items()}
    for name in [name for name in reader.rest if name.endswith("_qdata")]:
        module, _, last = name.rpartition("._")
        key = f"{module}.{last.removesuffix('_qdata')}"
        if key not in header:
            raise reader.rest[name].fault("is quantized, but the file's header does not say how")
        description = parse_json(header[key], f"{reader.origin}: the description of {key!r}")
        for part, suffix in _PARTS.items():
            if (flattened := name.removesuffix("qdata") + part) in reader.rest:
                if key + suffix in reader.rest:
                    raise reader.rest[flattened].fault(f"is also there as {key + suffix!r}")
                reader.rest[key + suffix] = reader.rest.pop(flattened)
        _add(reader, key, description)
    for name, stored in reader.rest.items():
        module, _, last = name.rpartition("._")
        if module and name not in header and "tensor_names" in header:
            raise stored.fault("is part of a tensor that fp8train does not read, or lacks its data")
    return reader.finish(NAME)


def _add(reader: Reader, key: str, description: dict[str, Any]) -> None:
    subclass, fields = description.get("_type"), description.get("_data")
    fields = fields if isinstance(fields, dict) else {}
    block, shape = fields.get("block_size"), reader.rest[key].shape
    swizzled, transposed = bool(fields.get("is_swizzled_scales")), False
    element = fields.get("elem_dtype")
    element = element.get("_data") if isinstance(element, dict) else element
    kind: Kind | None = None
    if subclass == "NVFP4Tensor" and block == 16:
        kind = "nvfp4"
    elif subclass == "MXTensor" and block == 32 and element in ("float8_e4m3fn", "float8_e5m2"):
        kind = "mxfp8"
    elif subclass == "Float8Tensor" and isinstance(block, list):
        kind = block_of(block[-2:])
        if kind == shape[-2:]:
            kind = "tensor"
        elif kind == (1, *shape[-1:]):
            kind = "row"
        elif len(shape) == 3 and kind == (shape[1], 1):
            kind, transposed = "row", True
    if kind is None:
        found = f"{subclass} of {element}" if element else subclass
        raise reader.unsupported(f"the type of tensor {key!r}", f"{found}, in blocks of {block}")
    listed = "per_tensor_scale" in (description.get("_tensor_data_names") or ())
    global_scale = "weight_scale_2" if listed else None
    reader.add(key, [kind], global_scale=global_scale, transposed=transposed, swizzled=swizzled)
