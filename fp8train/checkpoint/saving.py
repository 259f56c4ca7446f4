"""A live model as `Contents`. A sharded one is gathered to rank 0, a matrix at a time."""

import functools
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fp8train.checkpoint.contents import (
    SHARD_SIZE,
    Contents,
    Layer,
    Plain,
    Quantized,
    Stack,
    prefixes,
)
from fp8train.checkpoint.flat_shards import FlatShards
from fp8train.checkpoint.layouts import native
from fp8train.checkpoint.quantizing import as_trained
from fp8train.checkpoint.sharded_stacks import gather_matrix
from fp8train.checkpoint.storage.paths import Location, PathLike
from fp8train.checkpoint.storage.safetensors_io import why_unstorable
from fp8train.distributed import fsdp_internals
from fp8train.dtensors import gathered, is_dtensor, on_mesh_device
from fp8train.modules.base import Fp8Module, Weight
from fp8train.modules.frozen import FrozenLinear
from fp8train.modules.frozen_base import FrozenModule, buffer_names
from fp8train.modules.frozen_grouped import FrozenGrouped
from fp8train.modules.frozen_merging import is_rounded_from
from fp8train.modules.grouped_base import GroupedModule
from fp8train.scaling.scaled_module import join, plain_name

# Reads the tensor of a key or, given an index, one matrix of it.
Fetch = Callable[[str, int | None], Tensor]
Result = TypeVar("Result")


def save(model: nn.Module, path: PathLike, *, shard_size: int = SHARD_SIZE) -> None:
    """Write a model, with its FP8 layers' weights quantized as they are in eval mode.

    The file is replaced in one step, or not at all, and the model is not changed. If the model
    is sharded, as DTensors or by FSDP1 or ZeRO-3, every rank must call this.

    Args:
        model: A plain, converted, frozen or sharded model.
        path: A local path or an fsspec URL. If it is a symbolic link, its target is written.
        shard_size: Above this many bytes, the file becomes shards and `<path>.index.json`.

    Raises:
        ValueError: A tensor cannot be stored, the ranks hold different tensors, or FSDP1's
            wrapper lies outside `model`.
        OSError: The file cannot be written. The previous one is still whole.
        RuntimeError: On the other ranks, if rank 0 failed.

    Example:
        >>> fp8train.checkpoint.save(fp8train.Fp8Linear(64, 32), "model.fp8.safetensors")
    """
    file = Location.of(path)
    with_contents(model, lambda contents: native.write(contents, file, shard_size))


def needs_every_rank(model: nn.Module) -> bool:
    """Whether all ranks must call `save`, since the model is sharded. If not, one is enough."""
    # After a forward pass alone, FSDP2 may still show a unit's gathered parameters.
    return (
        any(fsdp_internals.sharded_parameters(model))
        or any(map(is_dtensor, (*model.parameters(), *model.buffers())))
        or FlatShards(model).are_split
    )


def unwrap(model: nn.Module) -> nn.Module:
    """The model beneath Fabric's, DDP's and DeepSpeed's wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    model = model._modules.get("_original_module") or model
    model = model._modules.get("_orig_mod") or model
    is_engine = any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)
    if is_engine or isinstance(model, nn.parallel.DistributedDataParallel):
        return model.get_submodule("module")
    return model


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


def holder(modules: Mapping[str, Any], key: str) -> tuple[Any, str]:
    """The module of `modules_by_weight` that a key belongs to, or None, and the name within it."""
    name, _, parameter = key.rpartition(".")
    return modules.get(weight_key(name)), parameter


def stand_ins(modules: Mapping[str, nn.Module], key: str) -> list[str]:
    """The state-dict keys that hold a frozen or parametrized weight in place of `key`."""
    module, parameter = holder(modules, key)
    stem = key.removesuffix(parameter)
    if isinstance(module, FrozenModule) and parameter in module._records:
        return [stem + name for name in buffer_names(parameter)]
    if module is not None and parametrize.is_parametrized(module, parameter):
        inner = module.get_submodule(f"parametrizations.{parameter}").state_dict()
        return [f"{stem}parametrizations.{parameter}.{name}" for name in inner]
    return []


class _Capture:
    """A model's state, with the means to describe it and to read or gather from it."""

    def __init__(self, model: nn.Module) -> None:
        model = unwrap(model)
        self._flat, self._modules = FlatShards(model), modules_by_weight(model)
        with self._flat.standing_in():
            spelled, self._identity = self._flat.state_dict(), identities(model)
        self.state = {plain_name(key): value for key, value in spelled.items()}
        self._versions = versions_in(spelled)
        self.is_sharded = self._flat.are_split or any(map(is_dtensor, self.state.values()))
        # A stack is asked for once per matrix, but its parametrization can only compute them all.
        self._parametrized: tuple[str, Tensor] | None = None

    def describe(self, fetch: Fetch) -> Contents:
        with self._flat.standing_in():
            return _describe(
                self.state, self._versions, self._modules, self._identity, self._flat, fetch
            )

    def is_local(self, key: str) -> bool:
        """Whether one rank can fetch it alone."""
        value = self.state.get(key)
        return not (value is None or is_dtensor(value) or value in self._flat)

    def fetch(self, key: str, index: int | None) -> Tensor:
        value: Any = self.state[key] if key in self.state else self._computed(key)
        if value in self._flat:
            return self._flat.read(value, index)
        if index is not None:
            return gather_matrix(value, index) if is_dtensor(value) else value[index]
        return gathered(value)

    def _computed(self, key: str) -> Tensor:
        if self._parametrized is None or self._parametrized[0] != key:
            with self._flat.standing_in():
                weight = _parametrized_weight(*holder(self._modules, key), self._flat)
            self._parametrized = key, weight
        return self._parametrized[1]


def contents_on_every_rank(model: nn.Module) -> Contents:
    """For a sharded model, all ranks must read the same entries in the same order."""
    capture = _Capture(model)
    if capture.is_sharded:
        _check_same_tensors(capture.state)
    return capture.describe(capture.fetch)


@torch.no_grad()
def with_contents(model: nn.Module, job: Callable[[Contents], Result]) -> Result:
    """Run `job`. For a sharded model rank 0 runs it, and all ranks share its result or failure.

    The other ranks gather what rank 0 calls for, so an error there cannot leave them waiting.
    """
    capture = _Capture(model)
    if not capture.is_sharded:
        return job(capture.describe(capture.fetch))
    _check_same_tensors(capture.state)
    if dist.get_rank() != 0:
        while (message := _broadcast(None))[0] == "gather":
            capture.fetch(*message[1:])
        if message[0] == "failed":
            raise RuntimeError(f"rank 0 could not write the checkpoint: {message[1]}")
        return message[1]

    def gather(key: str, index: int | None) -> Tensor:
        if not capture.is_local(key):
            _broadcast(("gather", key, index))
        return capture.fetch(key, index)

    try:
        result = job(capture.describe(gather))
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


def _parametrized_weight(module: Any, weight: str, flat: FlatShards) -> Tensor:
    """In training mode, reading a spectral norm's weight would advance its power iteration."""
    function = module.parametrizations[weight]
    modes = {part: part.training for part in function.modules()}
    # A parametrization of DTensors may run collectives, so they must be on the mesh's device.
    shards = {
        name: flat.read(parameter) if parameter in flat else on_mesh_device(parameter)
        for name, parameter in function.named_parameters()
        if is_dtensor(parameter) or parameter in flat
    }
    try:
        for part in modes:
            part.training = False
        if shards:
            return torch.func.functional_call(function, shards, ())
        return getattr(module, weight)
    finally:
        for part, mode in modes.items():
            part.training = mode


def _describe(
    state: Mapping[str, Any],
    versions: dict[str, Any],
    modules: Mapping[str, nn.Module],
    identity: Mapping[str, int],
    flat: FlatShards,
    fetch: Fetch,
) -> Contents:
    contents, rest = Contents("the model", "model", {}, versions=versions), {}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            warnings.warn(f"{key!r} is not a tensor, so the file leaves it out", stacklevel=2)
        elif reason := why_unstorable(value.new_empty(0, device="cpu") if value in flat else value):
            raise ValueError(f"the model's {key!r} {reason}")
        else:
            rest[key] = value
    first: dict[int | tuple[int, str], str] = {}
    for own, module in modules.items():
        stem = own.removesuffix("weight")
        for parameter, entry in _quantized(stem, module, state, fetch):
            key, place = stem + parameter, (id(module), parameter)
            for name in (key, *stand_ins(modules, key)):
                rest.pop(name, None)
            if first.setdefault(place, key) == key:
                contents.entries[key] = entry
            else:
                contents.tied[key] = first[place]
    for key, value in rest.items():
        if key in identity and first.setdefault(identity[key], key) != key:
            contents.tied[key] = first[identity[key]]
        else:
            contents.entries[key] = _plain(key, value.dtype, tuple(value.shape), fetch)
    for key, layer in contents.quantized.items():
        if key in identity and identity[key] in first:
            contents.entries[key] = layer.noting(tied_to=first[identity[key]])
        elif (master := layer.record.tied_to) is not None:
            # A frozen layer's `tied_to` is relative to the loaded model, which may be a submodule.
            found = (prefix + master for prefix in prefixes(key) if prefix + master in rest)
            owner = next(found, None)
            # It keeps its values when the tensor that it was tied to is trained or merged into.
            if owner is not None and isinstance(frozen := modules.get(key), FrozenLinear):
                owner = owner if is_rounded_from(frozen, fetch(owner, None)) else None
            contents.entries[key] = layer.noting(tied_to=owner)
    return contents


def _plain(key: str, dtype: torch.dtype, shape: tuple[int, ...], fetch: Fetch) -> Plain:
    part = functools.partial(fetch, key) if len(shape) == 3 else None
    return Plain(dtype, shape, functools.partial(fetch, key, None), part)


def _quantized(
    stem: str, module: nn.Module, state: Mapping[str, Any], fetch: Fetch
) -> Iterator[tuple[str, Quantized]]:
    """Each of the module's weights that a file holds quantized, with its parameter's name."""
    if isinstance(module, FrozenLinear):
        yield "weight", Layer(module._record, module.quantized_weight, module._master_reader())
    elif isinstance(module, FrozenGrouped):
        for parameter, record in module._records.items():
            yield parameter, Stack(record, functools.partial(module._matrix, parameter))
    elif isinstance(module, Fp8Module) and "forward" not in module.recipe.high_precision:
        for weight in _storable(stem, module, state):
            yield weight.parameter, _trained(stem + weight.parameter, weight, state, fetch)


def _storable(stem: str, module: Fp8Module, state: Mapping[str, Any]) -> list[Weight]:
    """All of the module's weights or, with a warning, none."""
    if isinstance(module, nn.MultiheadAttention) and any(
        isinstance(one, Fp8Module) and one.recipe == module.recipe
        for one in module.out_proj.modules()
    ):
        return []  # nothing is lost: a frozen load casts them by the recipe of `out_proj`
    weights = module._weights()
    dense = [(weight.parameter, len(weight.shape)) for weight in weights] == [("weight", 2)]
    if not dense and not isinstance(module, GroupedModule):
        warnings.warn(
            f"{module._label()} is not one matrix named weight, nor a grouped layer, so the file "
            "holds it unquantized",
            stacklevel=2,
        )
        return []
    for weight in weights:
        key = stem + weight.parameter
        if key not in state and not parametrize.is_parametrized(module, weight.parameter):
            warnings.warn(
                f"{key!r} is not in the state dict, so the file holds that layer unquantized",
                stacklevel=2,
            )
            return []
    return weights


def _trained(key: str, weight: Weight, state: Mapping[str, Any], fetch: Fetch) -> Quantized:
    module, shape = weight.module, tuple(state[key].shape) if key in state else weight.stored_shape
    if shape[:-2] != weight.shape[:-2]:
        raise ValueError(
            f"the model's {key!r} has shape {list(shape)}, but was converted as "
            f"{list(weight.stored_shape)}. Shard it as a DTensor; after resizing it, call revert "
            "and convert again"
        )
    master = _plain(key, next(module.parameters()).dtype, shape, fetch)
    slot = weight.caster("input").slot
    history = None if slot is None else slot.history
    return as_trained(master, module.recipe, history, module.backend, weight.transposed)
