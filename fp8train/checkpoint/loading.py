"""Filling a model, or a state dict, from any source."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8train.checkpoint import capture, native
from fp8train.checkpoint.contents import (
    BATCH_SIZE,
    Contents,
    Entry,
    Layer,
    Record,
    batches,
    compact,
    layout_backend,
    moved,
)
from fp8train.checkpoint.files import PathLike
from fp8train.checkpoint.sources import open_source
from fp8train.kernels import layout
from fp8train.modules import revert
from fp8train.modules.classes import own_class
from fp8train.modules.frozen import FrozenLinear, freeze
from fp8train.modules.linear import Fp8Linear, plain_name
from fp8train.modules.selection import is_conv1d
from fp8train.recipes import Recipe


def load_dequantized(path: PathLike, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """A plain state dict: quantized weights in `dtype`, and other tensors as they were saved."""
    if dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be float64, float32, bfloat16 or float16, got {dtype!r}")
    contents = open_source(path)
    owners = {key: contents.owner(key) for key in contents.all_keys()}
    values = {key: _values(contents.entries[key], dtype) for key in dict.fromkeys(owners.values())}
    return {key: values[owner] for key, owner in owners.items()}


def _values(entry: Entry, dtype: torch.dtype) -> Tensor:
    return (entry.unquantized(dtype) if isinstance(entry, Layer) else entry).read()


@torch.no_grad()
def load(
    model: nn.Module, path: PathLike, *, frozen: bool = False, static_inputs: bool = False
) -> None:
    """Fill a plain or converted model with the file's rounded weights. This does not resume a run.

    With `frozen`, each quantized layer keeps only its data and scales, and computes what the saved
    one did in eval mode. `static_inputs` makes it use the file's input scale, as a server does.
    Tensors keep the model's dtypes and devices; those on the meta device land on the CPU. The
    whole file is checked first, so an error leaves the model as it was.
    """
    if static_inputs and not frozen:
        raise ValueError("static_inputs=True needs frozen=True")
    model = capture.unwrap(model)
    if any(getattr(hook, "offload", False) for hook in _accelerate_hooks(model)):
        raise ValueError("the model is offloaded by accelerate; load first, and offload after")
    state = {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}
    spelling, modules = {plain_name(key): key for key in state}, capture.modules_by_weight(model)
    contents = open_source(path)
    contents = contents.beneath(contents.prefix_for(list(spelling)))
    layers = _layers_to_freeze(contents, modules, static_inputs) if frozen else {}
    hidden = {name for key in layers for name in (key, *capture.stand_ins(key, modules[key]))}
    targets = {key: state[spelling[key]] for key in spelling if key not in hidden}
    owners = _match(contents, targets, layers, modules, capture.identities(model))
    unsaved = _unsaved_buffers(model, contents)
    contents.verify()

    if frozen:
        _freeze_layers(layers, modules, static_inputs)
    _leave_meta(model, unsaved)
    for batch in batches({key: contents.entries[owners[key]] for key in owners}, BATCH_SIZE // 4):
        values = {
            spelling[key]: _like(_values(entry, targets[key].dtype), targets[key])
            for key, entry in batch.items()
        }
        model.load_state_dict(values, strict=False)


def _accelerate_hooks(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        hook = getattr(module, "_hf_hook", None)
        yield from getattr(hook, "hooks", (hook,))


def _like(value: Tensor, target: Any) -> Tensor:
    """Every rank has read the whole tensor, so each takes its own part without a collective."""
    if not capture.is_dtensor(target):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)


def _match(
    contents: Contents,
    targets: Mapping[str, Tensor],
    layers: Mapping[str, Layer],
    modules: Mapping[str, nn.Module],
    identity: Mapping[str, int],
) -> dict[str, str]:
    """The entry that fills each of the model's tensors, once all are known to fit."""
    keys = dict.fromkeys(contents.all_keys())
    for key in keys:
        if key in modules and key not in layers and capture.stand_ins(key, modules[key]):
            kind = "frozen" if isinstance(modules[key], FrozenLinear) else "parametrized"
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
            raise _misfit(contents, name, shape, target.shape)
        if capture.is_dtensor(target) and target.is_meta:
            raise ValueError(f"the model's sharded {key!r} is on meta; call to_empty() first")
        if (first := filled.setdefault(identity.get(key, key), key)) == key:
            owners[key] = owner
        elif not _may_tie(contents, owners[first], owner):
            raise ValueError(
                f"{contents.origin}: tensors {owners[first]!r} and {name!r} differ, but the model "
                "ties them; load into a model that keeps them apart"
            )
    for key in keys:
        if key not in targets and key not in layers:
            raise ValueError(f"{contents.origin}: tensor {key!r} has no place in the model")
    return owners


def _may_tie(contents: Contents, first: str, second: str) -> bool:
    """Layers that share a weight but not a recipe have each rounded it their own way."""
    one, other = contents.entries[first], contents.entries[second]
    if isinstance(one, Layer) and isinstance(other, Layer):
        return one.record.recipe != other.record.recipe or contents.agree(first, second)
    return contents.agree(first, second)


def _misfit(contents: Contents, key: str, shape: Any, expected: Any) -> ValueError:
    return ValueError(
        f"{contents.origin}: tensor {key!r} has shape {list(shape)}, "
        f"but the model's has {list(expected)}"
    )


def _layers_to_freeze(
    contents: Contents, modules: Mapping[str, Any], static_inputs: bool
) -> dict[str, Layer]:
    entries = {key: contents.entries[contents.tied.get(key, key)] for key in contents.all_keys()}
    layers = {key: entry for key, entry in entries.items() if isinstance(entry, Layer)}
    if not layers:
        raise ValueError(f"{contents.origin} has no quantized layer to freeze")
    for key, layer in layers.items():
        module, where = modules.get(key), f"{contents.origin}: tensor {key!r}"
        if module is None:
            raise ValueError(f"{where} has no place in the model")
        plain = own_class(module) in (nn.Linear, Fp8Linear) or is_conv1d(own_class(module))
        converted = isinstance(module, FrozenLinear) or hasattr(module, "_plain_class")
        if not (plain or converted) or "forward" in module.__dict__:
            raise ValueError(
                f"{where} belongs to a {type(module).__name__} with a forward of its own, which "
                "cannot be frozen; load without frozen=True"
            )
        if any(map(capture.is_dtensor, module.parameters())):
            raise ValueError(f"{where} belongs to a sharded layer; load without frozen=True")
        shape = (module.nx, module.nf) if hasattr(module, "nf") else None
        shape = shape or (module.out_features, module.in_features)
        if shape != layer.shape or hasattr(module, "nf") != layer.record.transposed:
            raise _misfit(contents, key, layer.shape, shape)
        _recipe(layer.record, module, where)
    if static_inputs and all(layer.record.static_input is None for layer in layers.values()):
        raise ValueError(
            f"{contents.origin} has no static input scales; they come from training with delayed "
            "scaling"
        )
    return layers


def _recipe(record: Record, module: nn.Module, where: str = "") -> Recipe:
    name, own = record.recipe.get("name"), getattr(module, "recipe", None)
    if (recipe := capture.saved_recipe(record.recipe)) is not None:
        return recipe
    if isinstance(own, Recipe) and own.name == name:
        return own
    raise ValueError(f"{where} has the unknown recipe {name!r}; convert the model with it first")


def _freeze_layers(
    layers: Mapping[str, Layer], modules: Mapping[str, Any], static_inputs: bool
) -> None:
    by_device: dict[torch.device, dict[str, Entry]] = defaultdict(dict)
    for key in {id(modules[key]): key for key in layers}.values():
        device = next(_own_tensors(modules[key], recurse=True)).device
        by_device[torch.device("cpu") if device.type == "meta" else device][key] = layers[key]
    for device, entries in by_device.items():
        for batch in batches(entries, BATCH_SIZE // 4):
            matrices = [moved(m, device) for m in compact([layers[key].read() for key in batch])]
            weights = layout.from_compact(matrices, layout_backend(device))
            for key, weight in zip(batch, weights, strict=True):
                module, record, gain = modules[key], layers[key].record, None
                recipe, backend = _recipe(record, module), getattr(module, "backend", "auto")
                if static_inputs and record.static_input is not None:
                    gain = native.scalar(record.static_input).to(device)
                    gain = gain if record.scheme.kind == "nvfp4" else gain.reciprocal()
                if isinstance(module, Fp8Linear):
                    revert(module)
                freeze(module, weight, record, recipe, backend, gain)
    for module in modules.values():
        # The saved model ran these in high precision.
        if isinstance(module, Fp8Linear) and "forward" not in module.recipe.high_precision:
            revert(module)


def _own_tensors(module: nn.Module, recurse: bool) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(recurse), module.buffers(recurse))


def _unsaved_buffers(model: nn.Module, contents: Contents) -> dict[int, Tensor]:
    """Values for the meta buffers that no state dict holds, such as rotary frequencies.

    Only a Hugging Face model can say what they are.
    """
    modules, values = dict(model.named_modules()), {}
    for name, module in modules.items():
        unsaved = {key: module._buffers.get(key) for key in module._non_persistent_buffers_set}
        unsaved = {key: old for key, old in unsaved.items() if old is not None and old.is_meta}
        if not unsaved or isinstance(module, FrozenLinear):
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
