"""Opening any source, by what its metadata says that it is."""

import re
from typing import Any

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts import (
    comfyui,
    compressed_tensors,
    deepseek,
    fbgemm,
    modelopt,
    native,
    quark,
    torchao,
)
from fp8train.checkpoint.layouts.reader import Reader
from fp8train.checkpoint.storage import checksums, hub, paths
from fp8train.checkpoint.storage.paths import INDEX, SUFFIX, Location, PathLike
from fp8train.checkpoint.storage.safetensors_io import Shard, open_shards, parse_json
from fp8train.checkpoint.training import training_state

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"

_SHARD = re.compile(r"-\d{5}-of-(\d{5,})\.safetensors$")


def open_source(path: PathLike) -> Contents:
    """A native file, a Lightning checkpoint, another library's file or folder, or a Hub name.

    Its files are held open, so a later save to the same path does not change what it reads.
    """
    if hub.is_name(path):
        path = hub.download(str(path), weights=True)
    given, file = Location.of(path), weights_file(path)
    return paths.between_saves(file, lambda: _open(given, file))


def weights_file(path: PathLike) -> Location:
    """`path`, or the weights in that folder."""
    given = Location.of(path)
    if not given.is_dir():
        return given
    return paths.between_saves(given / WEIGHTS, lambda: _weights_in(given))


def _open(given: Location, file: Location) -> Contents:
    if file.is_file() and training_state.is_pickle(file):
        return training_state.pickled_model(file)
    shards = open_shards(file)
    if any(checksums.KEY in shard.metadata for shard in shards):
        if len(shards) == 1 and checksums.unseal(shards[0]).get("kind") == training_state.KIND:
            return training_state.stored_model(shards[0])
        contents = native.read(file, shards)
        if file != given and (given / CONFIG).is_file():
            contents.folder = given
        return contents
    if (shard := _SHARD.search(file.name)) and int(shard[1]) > 1:
        raise ValueError(f"{file} is one of {int(shard[1])} shards; name its folder or its index")
    config = _json(file.parent / CONFIG)
    contents = _foreign(Reader(str(given), shards), shards, config or {}, file.parent)
    contents.files = [shard.file for shard in shards]
    contents.folder = file.parent if config else None
    return contents


def _weights_in(folder: Location) -> Location:
    names = [name for name in folder.names() if not name.startswith(".")]
    indexed = [name.removesuffix(INDEX) for name in names if name.endswith(SUFFIX + INDEX)]
    found = indexed or [name for name in names if name.endswith(SUFFIX)]
    if WEIGHTS in names or WEIGHTS in found:
        return folder / WEIGHTS
    if any(name.endswith(".distcp") for name in names):
        raise ValueError(f"{folder} is a sharded checkpoint; name the .fp8.safetensors beside it")
    if len(found) != 1 or "-of-0" in found[0]:
        listed = ", ".join(found[:4]) or "no safetensors file"
        raise ValueError(
            f"{folder} has neither {WEIGHTS} nor its index; name one file (it holds {listed})"
        )
    return folder / found[0]


def _json(file: Location) -> dict[str, Any] | None:
    return parse_json(file.read(), file) if file.is_file() else None


def _foreign(
    reader: Reader, shards: list[Shard], config: dict[str, Any], folder: Location
) -> Contents:
    if comfyui.is_marked(reader, shards):
        return comfyui.read(reader, shards)
    text = config.get("text_config")
    found = config.get("quantization_config") or config.get("compression_config")
    found = found or (text.get("quantization_config") if isinstance(text, dict) else None)
    method = str(found.get("quant_method", "") if isinstance(found, dict) else found).lower()
    if isinstance(found, dict) and method.replace("_", "-") == compressed_tensors.NAME:
        return compressed_tensors.read(reader, found)
    if isinstance(found, dict) and method in ("fp8", "mxfp8"):
        return deepseek.read(reader, found)
    if isinstance(found, dict) and method == quark.NAME:
        return quark.read(reader, found)
    if method == fbgemm.NAME:
        return fbgemm.read(reader)
    if method == torchao.NAME or torchao.is_marked(reader, shards):
        return torchao.read(reader, shards)
    if (own := _json(folder / MODELOPT_CONFIG)) is not None:
        return modelopt.read(reader, own)
    if isinstance(found, dict) and method.startswith(modelopt.NAME):
        return modelopt.read(reader, found)
    if found:
        raise reader.unsupported("quant_method", method)
    return reader.finish("unquantized")
