"""All that we use of FSDP's private attributes, but for one flag in `optim/layout.py`."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8train.scaling.scaled_module import plain_name


def is_managed(module: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 has taken the module's parameters."""
    return "_is_fsdp_managed_module" in module.__dict__


def sharded_parameters(model: nn.Module) -> Iterator["ShardedParameter"]:
    """Each parameter that FSDP2 shards within `model`."""
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state: Any = module._get_fsdp_state()  # type: ignore[operator]
            units = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for unit in filter(None, units):
                yield from (ShardedParameter(unit, record) for record in unit.fsdp_params)


class ShardedParameter:
    """FSDP2's record of one parameter, with the unit that gathers it."""

    def __init__(self, unit: Any, record: Any) -> None:
        self._unit, self._record = unit, record

    @property
    def places(self) -> list[tuple[nn.Module, str]]:
        """The modules that have the parameter, each with its name there."""
        info = self._record._module_info
        tied = zip(info.shared_modules, info.shared_param_names, strict=True)
        return [(info.module, info.param_name), *tied]

    @property
    def parameter(self) -> Any:
        """The DTensor that the optimizer steps."""
        return self._record.sharded_param

    @property
    def shape(self) -> torch.Size:
        """Of the gathered tensor."""
        return self._record._orig_size

    @property
    def gathered_layout(self) -> tuple[Any, tuple[Any, ...]] | None:
        """The mesh and placements of the gathered tensor, if that is still a DTensor."""
        record = self._record
        if not record.is_dtensor:
            return None
        spec = getattr(record, "_unsharded_dtensor_spec", None) or record._tp_spec  # torch 2.11
        return spec.mesh, spec.placements

    @property
    def padded_shard_shape(self) -> torch.Size:
        return self._record.padded_sharded_param_size

    @property
    def compute_dtype(self) -> torch.dtype:
        return self._record.param_dtype or self._record.orig_dtype

    @property
    def compute_device(self) -> torch.device:
        return self._record.device

    @property
    def group(self) -> Any:
        """The process group of the ranks that hold the shards."""
        return self._record.mesh_info.shard_process_group

    def why_not_in_rows(self) -> str:
        """Why the all-gather is not always one of rows from several ranks, or ""."""
        record = self._record
        if getattr(record.mesh_info, "shard_mesh_size", 1) == 1:
            return "one rank holds the whole weight"
        if record.fsdp_placement.dim != 0:
            return "the weight is not sharded by rows"
        if record.post_forward_mesh_info not in (None, record.mesh_info):
            return "reshard_after_forward is a number"
        return ""

    def extend(self, extension: Any) -> None:
        """Show `extension` to FSDP2 as the local tensor, on which it looks for its two methods.

        While `extension.is_stale()`, a unit that is still gathered gathers again before forward.
        """
        self._record.fp8_shard = extension
        plain: type = type(self._record)
        self._rebuild(_extended(plain))
        self._unit.unshard = functools.partial(_unshard, self._unit)

    def remove_extension(self) -> None:
        self._rebuild(type(self._record).__bases__[0])
        del self._record.fp8_shard

    def _rebuild(self, cls: type) -> None:
        """Change how FSDP2 gathers the parameter, dropping the buffers of earlier gathers."""
        record = self._record
        self._unit.reshard()
        record.__class__ = cls
        record.all_gather_outputs = []
        record.__dict__.pop("_unsharded_param", None)
        record._init_extensions()


@functools.cache
def _extended(cls: type) -> type:
    shown = property(lambda record: record.fp8_shard)
    return type(cls.__name__, (cls,), {"_sharded_local_tensor": shown})


def _unshard(unit: Any, *args: Any, **kwargs: Any) -> None:
    if unit.is_unsharded and unit._training_state.name != "PRE_BACKWARD":
        extensions = (getattr(record, "fp8_shard", None) for record in unit.fsdp_params)
        if any(extension and extension.is_stale() for extension in extensions):
            unit._to_sharded()
    type(unit).unshard(unit, *args, **kwargs)


def shards(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for sharded in sharded_parameters(model):
        yield from ((module, name, sharded.parameter) for module, name in sharded.places)


class FlatRange(NamedTuple):
    """This rank's elements of a parameter that was flattened, and then cut among ranks."""

    places: list[tuple[nn.Module, str]]  # the modules that have it, each with its name there
    shape: torch.Size
    strides: tuple[int, ...] | None  # if it was not contiguous
    values: Tensor
    start: int  # where `values` lie in the flattened parameter; they may run on into padding
    group: Any  # the ranks that hold the ranges, or None if each holds all
    device: torch.device  # where it is computed with


def is_fsdp1_wrapper(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules and "_handle" in vars(module)


def _wrappers(model: nn.Module) -> list[Any]:
    return list(filter(is_fsdp1_wrapper, model.modules()))


def flat_ranges(model: nn.Module) -> Iterator[FlatRange]:
    """Each parameter that FSDP1 has flattened, unless `summon_full_params` shows it whole."""
    wrappers = _wrappers(model)
    _check_root_is_within(model, wrappers)
    for handle in filter(None, (wrapper._handle for wrapper in wrappers)):
        flat = handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            raise ValueError("FSDP1 over tensor parallelism cannot be gathered; use fully_shard")
        if handle._training_state.name != "SUMMON_FULL_PARAMS":
            yield from _ranges_of(handle)
        elif handle.uses_sharded_strategy and handle.is_sharded(flat):
            raise ValueError(
                "within summon_full_params(rank0_only=True) this rank has only shards; "
                "call this outside it, on every rank"
            )


def _ranges_of(handle: Any) -> Iterator[FlatRange]:
    flat, group = handle.flat_param, handle.process_group if handle.uses_sharded_strategy else None
    # From the first forward pass on, the flat parameter may point at a gathered or rounded copy.
    shard = getattr(flat, "_local_shard", flat).detach()
    places: dict[Any, list[Any]] = {(one.module, one.param_name): [] for one in flat._param_infos}
    for tied in flat._shared_param_infos:
        places[tied.prim_module, tied.prim_param_name].append((tied.module, tied.param_name))
    records = flat._shard_param_infos, flat._shapes, flat._strides, flat._contiguities
    for first, own, shape, strides, contiguous in zip(places, *records, strict=True):
        yield FlatRange(
            [first, *places[first]],
            shape,
            None if contiguous else strides,
            shard.narrow(0, own.offset_in_shard or 0, own.numel_in_shard or 0),
            own.intra_param_start_idx or 0,
            group,
            handle.device,
        )


def _check_root_is_within(model: nn.Module, wrappers: list[Any]) -> None:
    """A module does not know the wrapper above it, which alone can tell what its shards are."""
    wrapped = {module for wrapper in wrappers for module in wrapper.modules()}
    outside = [module for module in model.modules() if module not in wrapped]
    own = (parameter for module in outside for parameter in module.parameters(recurse=False))
    flattened = [parameter for parameter in own if hasattr(parameter, "_fsdp_flattened")]
    # Without `use_orig_params`, plain attributes take the place of the parameters.
    hidden = any(
        isinstance(value, Tensor) and value._base is not None
        for module in outside
        if vars(module).get("_fsdp_use_orig_params") is False
        for value in vars(module).values()
    )
    if hidden or (flattened and all(parameter.dim() == 1 for parameter in flattened)):
        raise ValueError(
            f"this {type(model).__name__} holds only shards of its weights, since it lies within a "
            "FullyShardedDataParallel; pass that wrapper, which in Lightning is "
            "trainer.strategy.model"
        )


def tables_without_flat_parameters(model: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """By module and attribute, what lists the parameters where FSDP1 has added its own."""
    return {
        (module, "_parameters"): {k: v for k, v in module._parameters.items() if k != "_flat_param"}
        for module in model.modules()
        if "_flat_param" in module._parameters
    }


def buffer_dtypes(model: nn.Module) -> dict[int, torch.dtype]:
    """By a buffer's id, its dtype before FSDP1's mixed precision, which a state dict restores."""
    return {
        id(buffer): wrapper._buffer_name_to_orig_dtype.get(plain_name(name), buffer.dtype)
        for wrapper in _wrappers(model)
        if wrapper.mixed_precision.buffer_dtype is not None
        for name, buffer in wrapper.module.named_buffers()
    }
