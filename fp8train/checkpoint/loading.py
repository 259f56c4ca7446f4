"""Filling a model, or a state dict, from any source."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import (
    BATCH_SIZE,
    Contents,
    Entry,
    Quantized,
    Stack,
    batches,
    prefixes,
)
from fp8train.checkpoint.frozen_loading import freeze_modules, weights_to_freeze
from fp8train.checkpoint.huggingface.fitting import for_model
from fp8train.checkpoint.sharded_stacks import own_shard
from fp8train.checkpoint.sources import open_source
from fp8train.checkpoint.storage.paths import PathLike
from fp8train.checkpoint.storage.safetensors_io import F4
from fp8train.dtensors import is_dtensor
from fp8train.modules.frozen_base import FrozenModule
from fp8train.scaling.scaled_module import plain_name


def load_dequantized(path: PathLike, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Read a file as a plain state dict on the CPU.

    Args:
        path: Any file or folder that `load` reads.
        dtype: The dtype of the weights that were quantized. Other tensors keep their own.

    Returns:
        A state dict under the file's own keys. Tied keys share one tensor. For a Hugging Face
        folder these are the names on disk, which only `load` and transformers convert.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: The file is damaged, or holds a scheme that fp8train does not read.
        TypeError: `dtype` is not float64, float32, bfloat16 or float16.

    Example:
        >>> fp8train.checkpoint.save(fp8train.Fp8Linear(64, 32), "model.fp8.safetensors")
        >>> fp8train.checkpoint.load_dequantized("model.fp8.safetensors")["weight"].dtype
        torch.float32
    """
    if dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be float64, float32, bfloat16 or float16, got {dtype!r}")
    contents = open_source(path)
    owners = {key: contents.owner(key) for key in contents.all_keys()}
    values = {key: _values(contents.entries[key], dtype) for key in dict.fromkeys(owners.values())}
    state: Any = OrderedDict((key, values[owner]) for key, owner in owners.items())
    names = {prefix[:-1] for key in state for prefix in prefixes(key)} | contents.versions.keys()
    state._metadata = {name: {"version": contents.versions.get(name, 1)} for name in names}
    return state


def _values(entry: Entry, dtype: torch.dtype) -> Tensor:
    return (entry.unquantized(dtype) if isinstance(entry, Quantized) else entry).read()


@torch.no_grad()
def load(
    model: nn.Module, path: PathLike, *, frozen: bool = False, static_inputs: bool = False
) -> None:
    """Fill a model with a file's rounded weights. This does not resume a run.

    Tensors keep the model's dtypes and devices; those on the meta device land on the CPU. The whole
    file is checked first, so a file that is damaged or does not fit leaves the model as it was.

    Args:
        model: A plain, converted, sharded or meta model.
        path: A file from `save`, a Lightning checkpoint, or another library's file or folder, as a
            local path, an fsspec URL or a name on the Hugging Face Hub.
        frozen: Whether quantized layers and experts keep only their data and scales. They then
            compute what the saved ones did in eval mode.
        static_inputs: Whether frozen layers use the file's input scales, as a server does.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: The file is damaged or does not fit the model. The message names the tensor.

    Example:
        >>> fp8train.checkpoint.save(fp8train.Fp8Linear(64, 32), "model.fp8.safetensors")
        >>> model = torch.nn.Linear(64, 32)
        >>> fp8train.checkpoint.load(model, "model.fp8.safetensors", frozen=True)
        >>> model
        FrozenLinear(in_features=64, out_features=32, bias=True, scheme=tensor)
    """
    if static_inputs and not frozen:
        raise ValueError("static_inputs=True needs frozen=True")
    model = saving.unwrap(model)
    if any(getattr(hook, "offload", False) for hook in _accelerate_hooks(model)):
        raise ValueError("the model is offloaded by accelerate; load first, and offload after")
    whole = model.state_dict()
    state = {key: value for key, value in whole.items() if isinstance(value, Tensor)}
    spelling, modules = {plain_name(key): key for key in state}, saving.modules_by_weight(model)
    identity, own = saving.identities(model), {key: state[spelling[key]] for key in spelling}
    contents, rules, unfilled = for_model(open_source(path), model, own, frozen)
    layers = weights_to_freeze(contents, modules, static_inputs) if frozen else {}
    hidden = {name for key in layers for name in (key, *saving.stand_ins(modules, key))} | unfilled
    targets = {key: value for key, value in own.items() if key not in hidden}
    owners = _match(contents, targets, layers, modules, identity)
    migrating = _other_versions(contents, whole, modules)
    unsaved = _unsaved_buffers(model, contents)
    contents.verify()

    if frozen:
        freeze_modules(layers, modules, static_inputs)
    _leave_meta(model, unsaved)

    def fill(batch: Mapping[str, Entry], versions: Mapping[str, Any]) -> None:
        values: Any = OrderedDict(
            (spelling[key], _like(entry, targets[key])) for key, entry in batch.items()
        )
        values._metadata = {
            name: {**own, "version": versions.get(plain_name(name), own.get("version"))}
            for name, own in saving.metadata_in(whole).items()
        }
        model.load_state_dict(values, strict=False)

    # A module that migrates from another version must see all its tensors, and only once.
    entries = {key: contents.entries[owner] for key, owner in owners.items()}
    old = {k: v for k, v in entries.items() if any(p[:-1] in migrating for p in prefixes(k))}
    if migrating:
        fill(old, migrating)
    # Every other tensor is filled once, through the first of its keys.
    first = {identity.get(key, key): key for key in (*reversed(entries), *old)}
    rest = {k: v for k, v in entries.items() if k not in old and first[identity.get(k, k)] == k}
    for batch in batches(rest, BATCH_SIZE // 4):
        fill(batch, {})
    if rules is not None:
        # As after `from_pretrained`, the model is saved and exported under the folder's names.
        model._weight_conversions = rules  # type: ignore[assignment]


def _other_versions(contents: Contents, state: Any, modules: Mapping[str, Any]) -> dict[str, Any]:
    """The saved `_version` of each module whose own differs."""
    own, saved = saving.versions_in(state), contents.versions
    other = {n: saved.get(n, 1) for n in (*own, *saved) if saved.get(n, 1) != own.get(n, 1)}
    for name in () if saved else other:
        # The layers of torch.nn, such as BatchNorm, migrate only names, which are known to match.
        migrate = getattr(modules.get(saving.weight_key(name)), "_load_from_state_dict", None)
        if migrate is not None and not migrate.__module__.startswith("torch.nn."):
            warnings.warn(
                f"{contents.origin} records no module's _version, so {name or 'the model'!r} "
                f"migrates its tensors from version 1 to {own[name]}",
                stacklevel=4,
            )
            break
    return other


def _accelerate_hooks(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        hook = getattr(module, "_hf_hook", None)
        yield from getattr(hook, "hooks", (hook,))


def _like(entry: Entry, target: Any) -> Tensor:
    """Every rank reads the file, so each takes its own part without a collective."""
    if is_dtensor(target) and isinstance(entry, Stack):
        return own_shard(entry.unquantized(target.dtype), target)
    value = _values(entry, target.dtype)
    if not is_dtensor(target):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)


def _match(
    contents: Contents,
    targets: Mapping[str, Tensor],
    layers: Mapping[str, Quantized],
    modules: Mapping[str, nn.Module],
    identity: Mapping[str, int],
) -> dict[str, str]:
    """The entry that fills each of the model's tensors, once all are known to fit."""
    keys = dict.fromkeys(contents.all_keys())
    for key in keys:
        if key not in layers and saving.stand_ins(modules, key):
            module, _ = saving.holder(modules, key)
            kind = "frozen" if isinstance(module, FrozenModule) else "parametrized"
            raise ValueError(
                f"{contents.origin}: tensor {key!r} cannot be written into a {kind} layer; "
                "load into a plain model, or pass frozen=True if the tensor is quantized"
            )
    # Hugging Face folders hold a tied tensor under one of its names only.
    present = {identity[key]: key for key in targets if key in keys and key in identity}
    owners: dict[str, str] = {}
    filled: dict[int | str, str] = {}
    for key, target in targets.items():
        name = key if key in keys else present.get(identity.get(key, 0))
        if name is None:
            raise ValueError(f"{contents.origin}: the model's tensor {key!r} is not in the file")
        owner = contents.owner(name)
        if (shape := contents.entries[owner].shape) != target.shape:
            raise contents.misfit(name, shape, target.shape)
        if (getattr(contents.entries[owner], "dtype", None) == F4) != (target.dtype == F4):
            raise ValueError(f"{contents.origin}: tensor {name!r} cannot be cast to {target.dtype}")
        if is_dtensor(target) and target.is_meta:
            raise ValueError(f"the model's sharded {key!r} is on meta; call to_empty() first")
        owners[key] = filled.setdefault(identity.get(key, key), owner)
        if not _may_tie(contents, owners[key], owner):
            raise ValueError(
                f"{contents.origin}: tensors {owners[key]!r} and {name!r} differ, but the model "
                "ties them; load into a model that keeps them apart"
            )
    for key in keys:
        if key not in targets and key not in layers:
            raise ValueError(f"{contents.origin}: tensor {key!r} has no place in the model")
    return owners


def _may_tie(contents: Contents, first: str, second: str) -> bool:
    """Whether two entries can fill one tensor. Different recipes round one weight differently."""
    one, other = contents.entries[first], contents.entries[second]
    if isinstance(one, Quantized) and isinstance(other, Quantized):
        return one.record.recipe != other.record.recipe or contents.agree(first, second)
    return contents.agree(first, second)


def _unsaved_buffers(model: nn.Module, contents: Contents) -> dict[int, Tensor]:
    """Values for the meta buffers that no state dict holds, such as rotary frequencies.

    Only a Hugging Face model can say what they are.
    """
    modules, values = dict(model.named_modules()), {}
    for name, module in modules.items():
        unsaved = {key: module._buffers.get(key) for key in module._non_persistent_buffers_set}
        unsaved = {key: old for key, old in unsaved.items() if old is not None and old.is_meta}
        if not unsaved or isinstance(module, FrozenModule):
            continue
        parts = name.split(".")
        above = (modules[".".join(parts[:end])] for end in range(len(parts), -1, -1))
        owner: Any = next((m for m in above if hasattr(m, "_init_weights")), None)
        twins = [copy.deepcopy(module) for _ in range(2)]
        for fill, twin in enumerate(twins):
            for key, old in unsaved.items():
                assert old is not None
                twin._buffers[key] = torch.full_like(old, fill, device="cpu")
            if owner is not None:
                owner._init_weights(twin)
        for key, old in unsaved.items():
            first, second = (twin.get_buffer(key) for twin in twins)
            if not torch.equal(first, second):
                raise ValueError(
                    f"{contents.origin}: the model's buffer {f'{name}.{key}'.lstrip('.')!r} is on "
                    "the meta device and in no state dict; build that buffer on a real device"
                )
            values[id(old)] = first
    return values


def _leave_meta(model: nn.Module, values: dict[int, Tensor]) -> None:
    """Give every meta tensor memory on the CPU, keeping ties."""
    tables: list[dict[str, Any]] = [t for m in model.modules() for t in (m._parameters, m._buffers)]
    slots = [(table, name, old) for table in tables for name, old in table.items()]
    for table, name, old in slots:
        if old is not None and old.is_meta:
            if id(old) not in values:
                new = torch.empty_like(old, device="cpu")
                is_parameter = isinstance(old, nn.Parameter)
                values[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
            table[name] = values[id(old)]
