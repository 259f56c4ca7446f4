"""ComfyUI's scaled files: the current form, with a description per layer, and the legacy one."""

from collections.abc import Sequence
from typing import Any

from fp8train.checkpoint.contents import Contents, prefixes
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
        reader.add(f"{stem}weight", [_KINDS[str(name)]], swizzled=True, high_nibble_first=True)
    for marker in reader.stems("scaled_fp8"):
        del reader.rest[f"{marker}scaled_fp8"]
        for stem in reader.stems("scale_weight", "scale_input"):
            # An input scale of 1 is a placeholder.
            name = f"{stem}scale_input"
            if name in reader.rest and (reader.rest[name].read().float() == 1).all():
                del reader.rest[name]
            reader.add(
                f"{stem}weight", ["tensor"], scales=["scale_weight"], static_input=["scale_input"]
            )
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
    found = dict(zip(_stems_for(reader, list(found)), found.values(), strict=True))
    for stem in reader.stems("comfy_quant"):
        stored = reader.rest.pop(f"{stem}comfy_quant")
        text = bytes(raw_bytes(stored.read()))
        found[stem] = parse_json(text, f"{stored.file}: tensor {stored.name!r}")
    return found


def _stems_for(reader: Reader, listed: list[str]) -> list[str]:
    """The layers that the header lists, under the tensors' prefix in place of its own.

    Tools add or strip a prefix such as "model.diffusion_model." and leave the header as it was.
    """
    scaled = set(reader.stems("weight_scale"))
    if scaled.issuperset(listed):
        return listed
    for own in prefixes(listed[0])[:-1]:
        if not all(stem.startswith(own) for stem in listed):
            break
        short = [stem.removeprefix(own) for stem in listed]
        starts = {
            stem.removesuffix(short[0]) for stem in scaled if f".{stem}".endswith(f".{short[0]}")
        }
        fitting = sorted(start for start in starts if all(start + s in scaled for s in short))
        if len(fitting) > 1:
            raise ValueError(
                f"{reader.origin}: the layers in its {_HEADER_KEY} match the tensors under both "
                f"{fitting[0]!r} and {fitting[1]!r}; give the header the tensors' full names"
            )
        if fitting:
            return [fitting[0] + stem for stem in short]
    return listed
