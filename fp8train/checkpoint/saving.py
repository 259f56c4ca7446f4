"""A live model as `Contents`. A sharded one is gathered to rank 0, a tensor at a time."""

import dataclasses
import functools
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fp8train.checkpoint.contents import SHARD_SIZE, Contents, Layer, Plain, prefixes
from fp8train.checkpoint.layouts import native
from fp8train.checkpoint.storage.paths import Location, PathLike
from fp8train.checkpoint.storage.safetensors_io import why_unstorable
from fp8train.dtensors import compute_device, is_dtensor
from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.record import Record
from fp8train.kernels.reference.rounding import gain_for
from fp8train.modules.base import Fp8Module
from fp8train.modules.frozen import BUFFERS, FrozenLinear
from fp8train.recipes import Recipe
from fp8train.recipes.names import RECIPES
from fp8train.scaling.quantize import quantize
from fp8train.scaling.scaled_module import join, plain_name

Result = TypeVar("Result")


def save(model: nn.Module, path: PathLike, *, shard_size: int = SHARD_SIZE) -> None:
    """Write a model, with its FP8 layers' weights quantized as they are in eval mode.

    The file is replaced in one step, or not at all, and the model is not changed. If the model
    holds DTensors, every rank must call this.

    Args:
        model: A plain, converted, frozen or sharded model.
        path: A local path or an fsspec URL. If it is a symbolic link, its target is written.
        shard_size: Above this many bytes, the file becomes shards and `<path>.index.json`.

    Raises:
        ValueError: A tensor cannot be stored, or the ranks hold different tensors.
        OSError: The file cannot be written. The previous one is still whole.
        RuntimeError: On the other ranks, if rank 0 failed.

    Example:
        >>> fp8train.checkpoint.save(fp8train.Fp8Linear(64, 32), "model.fp8.safetensors")
    """
    file = Location.of(path)
    with_contents(model, lambda contents: native.write(contents, file, shard_size))


def unwrap(model: nn.Module) -> nn.Module:
    """The model beneath Fabric's and DDP's wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    model = model._modules.get("_original_module") or model
    model = model._modules.get("_orig_mod") or model
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def weight_key(name: str) -> str:
    return join(name, "weight")


def modules_by_weight(model: nn.Module) -> dict[str, nn.Module]:
    """Each module under every name that it has, by the key that its weight would have."""
    named = model.named_modules(remove_duplicate=False)
    return {weight_key(plain_name(name)): module for name, module in named}


def identities(model: nn.Module) -> dict[str, int]:
    """A number for each parameter and buffer, which is the same for keys that are tied."""
    parameters = model.named_parameters(remove_duplicate=False)
    buffers = model.named_buffers(remove_duplicate=False)
    return {plain_name(key): id(tensor) for key, tensor in (*parameters, *buffers)}


def metadata_in(state: Any) -> dict[str, Any]:
    """A state dict's metadata, by module. A hook may have put other things there too."""
    return {k: v for k, v in getattr(state, "_metadata", {}).items() if isinstance(v, dict)}


def versions_in(state: Any) -> dict[str, Any]:
    """Each `_version` that is an integer, as torch's are, and not the default."""
    found = {plain_name(name): own.get("version") for name, own in metadata_in(state).items()}
    return {name: value for name, value in found.items() if type(value) is int and value != 1}


def stand_ins(key: str, module: nn.Module) -> list[str]:
    """The state-dict keys that hold a frozen or parametrized module's weight in place of `key`."""
    stem = key.removesuffix("weight")
    if isinstance(module, FrozenLinear):
        return [stem + name for name in BUFFERS]
    if parametrize.is_parametrized(module, "weight"):
        inner = module.get_submodule("parametrizations.weight").state_dict()
        return [f"{stem}parametrizations.weight.{name}" for name in inner]
    return []


def static_input(recipe: Recipe, history: Tensor | None) -> float | None:
    """The static input scale, or NVFP4's gain, that covers the whole history with its margin."""
    delay, scheme = recipe.delay, recipe.scheme("input")
    if delay is None or history is None or not (amax := history[0].max().cpu().view(1)) > 0:
        return None
    gain = gain_for(amax, scheme.largest / 2**delay.margin)
    return float(gain if scheme.kind == "nvfp4" else gain.reciprocal())


def quantizing(
    weight: Plain, recipe: Recipe, backend: str = "auto", transposed: bool = False, **notes: Any
) -> Layer:
    """A layer that quantizes `weight` when it is read."""

    def master() -> Tensor:
        return weight.read().t() if transposed else weight.read()

    def read() -> QuantizedTensor:
        matrix = master()
        # All backends cast to the same bits, and only the reference runs on a CPU.
        return quantize(matrix, recipe, backend=backend if matrix.is_cuda else "reference")

    scheme, (rows, cols) = recipe.scheme("weight"), weight.shape[:: -1 if transposed else 1]
    stored = Scheme(scheme.kind, scheme.element, scheme.block_rows)
    return Layer(Record(stored, (rows, cols), recipe.to_dict(), transposed, **notes), read, master)


def saved_recipe(fields: Mapping[str, Any]) -> Recipe | None:
    """The recipe of `Recipe.to_dict`, less its amax rule, which a file holds by name only."""
    kind = RECIPES.get(str(fields.get("name")))
    if kind is None:
        return None
    known = {field.name for field in dataclasses.fields(kind)} - {"amax_rule"}
    return kind(**{name: value for name, value in fields.items() if name in known})


@torch.no_grad()
def with_contents(model: nn.Module, job: Callable[[Contents], Result]) -> Result:
    """Run `job`. For a sharded model rank 0 runs it, and all ranks share its result or failure.

    The other ranks gather what rank 0 calls for, so an error there cannot leave them waiting.
    """
    model = unwrap(model)
    spelled, modules = model.state_dict(), modules_by_weight(model)
    state = {plain_name(key): value for key, value in spelled.items()}
    describe = functools.partial(_describe, state, versions_in(spelled), modules, identities(model))

    def fetch(key: str) -> Tensor:
        value: Any = state[key] if key in state else _parametrized_weight(modules[key])
        return _on_mesh_device(value).full_tensor() if is_dtensor(value) else value

    if not any(map(is_dtensor, state.values())):
        return job(describe(fetch))
    _check_same_tensors(state)
    if dist.get_rank() != 0:
        while (message := _broadcast(None))[0] == "gather":
            fetch(message[1])
        if message[0] == "failed":
            raise RuntimeError(f"rank 0 could not write the checkpoint: {message[1]}")
        return message[1]

    def gather(key: str) -> Tensor:
        if key not in state or is_dtensor(state[key]):
            _broadcast(("gather", key))
        return fetch(key)

    try:
        result = job(describe(gather))
    except Exception as error:
        _broadcast(("failed", str(error)))
        raise
    _broadcast(("done", result))
    return result


def _check_same_tensors(state: Mapping[str, Any]) -> None:
    """Refuse pipeline stages: rank 0 would write only its own, or hang in a gather."""
    digests = [0] * dist.get_world_size()
    dist.all_gather_object(digests, zlib.crc32(repr(sorted(state)).encode()))
    if len(set(digests)) > 1:
        raise ValueError(
            "the ranks hold different tensors, as pipeline stages do, so they cannot write one "
            "file; save with torch.distributed.checkpoint, and load that into the whole model"
        )


def _broadcast(message: Any) -> Any:
    box = [message]
    dist.broadcast_object_list(box, src=0)
    return box[0]


def _on_mesh_device(tensor: Any) -> Any:
    """NCCL refuses the CPU tensors that an offloaded shard would hand it."""
    return tensor.to(compute_device(tensor))


def _parametrized_weight(module: Any) -> Tensor:
    """In training mode, reading a spectral norm's weight would advance its power iteration."""
    function = module.parametrizations.weight
    modes = {part: part.training for part in function.modules()}
    # A parametrization of DTensors may run collectives, so they must be on the mesh's device.
    shards = {
        name: _on_mesh_device(parameter)
        for name, parameter in function.named_parameters()
        if is_dtensor(parameter)
    }
    try:
        for part in modes:
            part.training = False
        return torch.func.functional_call(function, shards, ()) if shards else module.weight
    finally:
        for part, mode in modes.items():
            part.training = mode


def _describe(
    state: Mapping[str, Any],
    versions: dict[str, Any],
    modules: Mapping[str, nn.Module],
    identity: Mapping[str, int],
    fetch: Callable[[str], Tensor],
) -> Contents:
    contents, rest = Contents("the model", "model", {}, versions=versions), {}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            warnings.warn(f"{key!r} is not a tensor, so the file leaves it out", stacklevel=2)
        elif reason := why_unstorable(value):
            raise ValueError(f"the model's {key!r} {reason}")
        else:
            rest[key] = value
    first: dict[int, str] = {}
    for key, module in modules.items():
        if (layer := _layer(key, module, state, fetch)) is not None:
            for name in (key, *stand_ins(key, module)):
                rest.pop(name, None)
            if first.setdefault(id(module), key) == key:
                contents.entries[key] = layer
            else:
                contents.tied[key] = first[id(module)]
    for key, value in rest.items():
        if key in identity and first.setdefault(identity[key], key) != key:
            contents.tied[key] = first[identity[key]]
        else:
            read = functools.partial(fetch, key)
            contents.entries[key] = Plain(value.dtype, tuple(value.shape), read)
    for key, layer in contents.layers.items():
        if key in identity and identity[key] in first:
            contents.entries[key] = layer.noting(tied_to=first[identity[key]])
        elif (master := layer.record.tied_to) is not None:
            # A frozen layer's `tied_to` is relative to the loaded model, which may be a submodule.
            found = (prefix + master for prefix in prefixes(key) if prefix + master in rest)
            contents.entries[key] = layer.noting(tied_to=next(found, None))
    return contents


def _layer(
    key: str, module: nn.Module, state: Mapping[str, Any], fetch: Callable[[str], Tensor]
) -> Layer | None:
    if isinstance(module, FrozenLinear):
        return Layer(module._record, module.quantized_weight)
    if not isinstance(module, Fp8Module) or "forward" in module.recipe.high_precision:
        return None
    weight, *others = module._weights()
    if others or weight.parameter != "weight" or len(weight.shape) > 2:
        warnings.warn(
            f"{module._label()} is not one matrix named weight, so the file holds it unquantized",
            stacklevel=2,
        )
        return None
    if key not in state and not parametrize.is_parametrized(module, "weight"):
        warnings.warn(
            f"{key!r} is not in the state dict, so the file holds that layer unquantized",
            stacklevel=2,
        )
        return None
    shape = state[key].shape if key in state else weight.stored_shape
    master = Plain(next(module.parameters()).dtype, tuple(shape), functools.partial(fetch, key))
    slot = weight.caster("input").slot
    static = static_input(module.recipe, None if slot is None else slot.history)
    return quantizing(master, module.recipe, module.backend, weight.transposed, static_input=static)
