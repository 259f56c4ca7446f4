"""Lightning checkpoints, pickled or as safetensors plus JSON. Nothing here imports Lightning."""

import functools
import json
import pickle
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8train.checkpoint.contents import Contents, Plain
from fp8train.checkpoint.layouts import native
from fp8train.checkpoint.quantizing import as_trained, saved_recipe
from fp8train.checkpoint.saving import versions_in, weight_key
from fp8train.checkpoint.storage import checksums, paths
from fp8train.checkpoint.storage.paths import Location
from fp8train.checkpoint.storage.safetensors_io import Shard, open_shard, serialize
from fp8train.checkpoint.training import json_tree
from fp8train.scaling.scaled_module import plain_name

KIND = "training"

# What hyperparameters are commonly made of. A weights-only load gets inert stand-ins for them.
_HARMLESS: tuple[str, ...] = ("pathlib.", "omegaconf.", "numpy.", "typing.Any")
_HARMLESS += tuple(f"builtins.{name}" for name in ("dict", "list", "int", "str", "object"))
_HARMLESS += ("argparse.Namespace", "collections.defaultdict", "datetime.timedelta")


def write(checkpoint: Mapping[str, Any], file: Location) -> None:
    state, tensors = json_tree.encode(dict(checkpoint))
    # The state is nested as a string: the metadata's keys get sorted, and dicts must keep order.
    metadata = checksums.seal(KIND, {"state": json.dumps(state, separators=(",", ":"))}, tensors)
    file = file.target
    with paths.staged(file.parent, [file.name]) as put:
        put(file.name, serialize(tensors, metadata))


def read(file: Location) -> dict[str, Any]:
    """The whole checkpoint, on the CPU."""
    shard = paths.between_saves(file, lambda: _open(file))
    if not isinstance(shard, Shard):
        return shard
    state = _state(shard)
    checkpoint = _decode(shard, state, functools.cache(lambda name: shard.tensors[name].read()))
    for key, value in checkpoint.items():
        # Lightning calls this class with the hyperparameters, so it must be a container.
        if key.endswith("hparams_type") and not value.__module__.startswith("omegaconf."):
            raise ValueError(f"{file} is damaged: its {key!r} is {value!r}")
    return checkpoint


def _open(file: Location) -> Shard | dict[str, Any]:
    if not file.is_file():
        raise FileNotFoundError(f"{file} does not exist")
    return _unpickle(file, stand_ins=False)[0] if is_pickle(file) else open_shard(file)


def _state(shard: Shard) -> dict[str, Any]:
    header = checksums.unseal(shard) if checksums.KEY in shard.metadata else {}
    if header.get("kind") != KIND:
        raise ValueError(
            f"{shard.file} holds weights but no training state; resume from the file that "
            "SafetensorsCheckpoint wrote, or read this one with checkpoint.load"
        )
    checksums.check_header(shard, header)
    return json.loads(header["state"])


def _decode(shard: Shard, value: Any, tensor: Callable[[str], Any]) -> Any:
    try:
        return json_tree.decode(value, tensor)
    except (ValueError, KeyError, TypeError) as error:
        named = str(shard.file) in str(error)
        raise ValueError(error if named else f"{shard.file}: {error}") from None


def stored_model(shard: Shard) -> Contents:
    """The model within a safetensors checkpoint. The optimizer's state is not decoded."""
    state = _state(shard)
    lazy = functools.cache(lambda name: native.plain(shard.tensors[name]))
    weights = _decode(shard, state.get("state_dict", {}), lazy)
    callback = state.get("callbacks", {}).get("FP8Callback", {})
    callback = _decode(shard, callback, lambda name: shard.tensors[name].read())
    contents = as_converted(shard.file, weights, callback)
    contents.verify, contents.versions = lambda: native.verify([shard]), versions_in(weights)
    return contents


def is_pickle(file: Location) -> bool:
    """Whether `torch.save` wrote it. A safetensors file has a brace as its ninth byte."""
    start = file.fs.cat_file(file.path, start=0, end=9)
    return start[:2] in (b"PK", b"\x80\x02") and start[8:] != b"{"


def pickled_model(file: Location) -> Contents:
    checkpoint, verified = _unpickle(file, stand_ins=True)
    contents = model_in(file, checkpoint)
    contents.verify = lambda: verified
    return contents


def model_in(file: Location, checkpoint: Mapping[str, Any]) -> Contents:
    """The model within a checkpoint that has been read from `file`."""
    weights = checkpoint.get("state_dict", checkpoint)
    lazy: dict[Any, Plain] = {}
    entries = {}
    for key, value in weights.items() if isinstance(weights, Mapping) else ():
        if isinstance(value, Tensor):
            part = functools.partial(_matrix, value) if value.dim() == 3 else None
            entry = Plain(value.dtype, tuple(value.shape), value.detach().clone, part)
            entries[key] = lazy.setdefault(json_tree.same_memory(value), entry)
    contents = as_converted(file, entries, checkpoint.get("callbacks", {}).get("FP8Callback", {}))
    contents.versions = versions_in(weights)
    return contents


def _matrix(stack: Tensor, index: int) -> Tensor:
    return stack.detach()[index].clone()


class _Inert:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _verify_archive(path: str) -> int:
    """Check and count the CRCs, which `torch.load` may skip. A CRC of 0 was never computed."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.CRC]
        for member in members:
            with archive.open(member) as stream:
                while stream.read(1 << 24):
                    pass
    return len(members)


def _unpickle(file: Location, stand_ins: bool) -> tuple[dict[str, Any], int]:
    """The checkpoint, memory-mapped and with no code run, and how many checksums it passed."""
    others: list[str] = []
    with paths.local_path(file) as path:
        try:
            zipped = zipfile.is_zipfile(path)
            verified = _verify_archive(path) if zipped else 0
            if zipped:
                others = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            harmless = [name for name in others if stand_ins and name.startswith(_HARMLESS)]
            others = sorted(set(others) - set(harmless))
            with torch.serialization.safe_globals([(_Inert, name) for name in harmless]):
                checkpoint = torch.load(path, "cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError:
            held = f" ({', '.join(others[:3])})" if others else ""
            raise ValueError(
                f"{file} holds more than tensors and plain values{held}, and fp8train runs no "
                "pickled code; use the .fp8.safetensors file beside it"
            ) from None
        except (RuntimeError, EOFError, OSError, zipfile.BadZipFile) as error:
            raise ValueError(f"{file} is truncated or damaged: {error}") from None
    if not isinstance(checkpoint, dict):
        raise ValueError(f"{file} must hold a checkpoint, got a {type(checkpoint).__name__}")
    return checkpoint, verified


def as_converted(
    file: Location, weights: Mapping[str, Any], callback: Mapping[str, Any]
) -> Contents:
    """The layers that the callback converted are quantized, as in the FP8 file beside `file`."""
    tensors = {plain_name(key): value for key, value in weights.items() if type(value) is Plain}
    if not tensors:
        raise ValueError(f"{file} holds no state dict")
    contents, layers = Contents(str(file), "lightning", {}, files=[file]), {}
    for name, recipe_name in callback.get("recipes", {}).items():
        # The callback names a weight by its module, unless the parameter has another name.
        key = name if name in tensors else weight_key(name)
        fields = callback.get("fields", {}).get(name, {"name": recipe_name})
        if (recipe := saved_recipe(fields)) is None or key not in tensors:
            raise ValueError(
                f"{file}: tensor {key!r} is parametrized or has the unknown recipe "
                f"{recipe_name!r}; use the .fp8.safetensors file beside it"
            )
        storable = key != name or len(tensors[key].shape) == 3
        if storable and "forward" not in recipe.high_precision:
            layers[key] = name, recipe, tensors.pop(key)
    first: dict[int, str] = {}
    for key, entry in tensors.items():
        if first.setdefault(id(entry), key) == key:
            contents.entries[key] = entry
        else:
            contents.tied[key] = first[id(entry)]
    for key, (name, recipe, weight) in layers.items():
        field = f"{name}.input.{recipe.scheme('input').element}.history".lstrip(".")
        history = callback.get("scales", {}).get(field)
        trained = as_trained(
            weight, recipe, history, transposed=name in callback.get("transposed", ())
        )
        contents.entries[key] = trained.noting(tied_to=first.get(id(weight)))
    return contents
