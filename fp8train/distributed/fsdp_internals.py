"""All that we use of FSDP's private attributes. No other file names one."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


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
