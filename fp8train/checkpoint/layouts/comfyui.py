"""ComfyUI's scaled files: the current form, with a description per layer, and the legacy one."""

from collections.abc import Sequence
from typing import Any

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts.reader import Reader
from fp8train.checkpoint.storage.safetensors_io import Shard, parse_json, raw_bytes

NAME = "comfyui"

_HEADER_KEY = "_quantization_metadata"
_KINDS = {"float8_e4m3fn": "tensor", "float8_e5m2": "tensor", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}


def is_marked(reader: Reader, shards: Sequence[Shard]) -> bool:
    marked = any(_HEADER_KEY in shard.metadata for shard in shards)
    return marked or bool(reader.stems("comfy_quant", "scaled_fp8"))


def read(reader: Reader, shards: Sequence[Shard]) -> Contents:
    for stem, description in _descriptions(reader, shards).items():
        name = description.get("format") if isinstance(description, dict) else description
        if str(name) not in _KINDS:
            raise reader.unsupported(f"the format of tensor '{stem}weight'", name)
        reader.add(stem, [_KINDS[str(name)]], tiled=True)
    for marker in reader.stems("scaled_fp8"):
        del reader.rest[f"{marker}scaled_fp8"]
        for stem in reader.stems("scale_weight", "scale_input"):
            # An input scale of 1 is a placeholder.
            name = f"{stem}scale_input"
            if name in reader.rest and (reader.rest[name].read().float() == 1).all():
                del reader.rest[name]
            reader.add(stem, ["tensor"], scales="scale_weight", static_input="scale_input")
    # ComfyUI also stores convolutions, norms and biases in FP8, with no scale.
    return reader.finish(NAME, only_matrices_scaled=True)


def _descriptions(reader: Reader, shards: Sequence[Shard]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for shard in shards:
        if _HEADER_KEY in shard.metadata:
            header = parse_json(shard.metadata[_HEADER_KEY], f"{_HEADER_KEY} of {shard.file}")
            if not isinstance(layers := header.get("layers"), dict):
                raise ValueError(f"{shard.file} is damaged: its {_HEADER_KEY} lists no layers")
            found |= {f"{name}.": description for name, description in layers.items()}
    for stem in reader.stems("comfy_quant"):
        stored = reader.rest.pop(f"{stem}comfy_quant")
        text = bytes(raw_bytes(stored.read()))
        found[stem] = parse_json(text, f"{stored.file}: tensor {stored.name!r}")
    return found
