"""Parameters that FSDP1 or DeepSpeed's ZeRO-3 has flattened and cut into one range per rank.

A tensor is put together from those ranges, so the engine's own buffers and state do not change.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from fp8train.distributed import fsdp_internals
from fp8train.distributed.fsdp_internals import FlatRange

_ENGINES = ("torch.distributed.fsdp.", "deepspeed.")
_GATHERED = "_ds_z3_gathered_param_context_depth"  # what `GatheredParameters` sets


class _Shard(NamedTuple):
    places: list[tuple[nn.Module, str]]
    stand_in: nn.Parameter  # on the meta device, with the whole shape
    read: Callable[[int | None], Tensor]
    is_split: bool


class FlatShards:
    """The flattened parameters of one model. Most models have none."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        shards = (*map(_of_range, fsdp_internals.flat_ranges(model)), *_of_zero(model))
        self._shards = {id(shard.stand_in): shard for shard in shards}

    @property
    def are_split(self) -> bool:
        """Whether reading them takes every rank."""
        return any(shard.is_split for shard in self._shards.values())

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._shards

    def read(self, stand_in: Tensor, index: int | None = None) -> Tensor:
        """The whole tensor, or one matrix of it, on the compute device. Every rank calls this."""
        return self._shards[id(stand_in)].read(index)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Within, the model lists a meta parameter of the whole shape for each flattened one."""
        tables = fsdp_internals.tables_without_flat_parameters(self._model)
        tables |= _tables_without_gathering_hooks(self._model)
        before = {}
        for shard in self._shards.values():
            for module, name in shard.places:
                own = tables.setdefault((module, "_parameters"), dict(module._parameters))
                own[name] = shard.stand_in
                if name in vars(module):  # FSDP1's view, which would hide the parameter
                    before[module, name] = vars(module)[name]
        before |= {(module, name): vars(module)[name] for module, name in tables}
        try:
            for module, name in before:
                del vars(module)[name]
            for (module, name), table in tables.items():
                vars(module)[name] = table
            yield
        finally:
            for (module, name), value in before.items():
                vars(module)[name] = value

    def state_dict(self) -> dict[str, Any]:
        """The model's, with stand-ins. Call it within `standing_in`."""
        if not self._shards:
            return self._model.state_dict()
        state = self._model.state_dict(keep_vars=True)
        dtypes = fsdp_internals.buffer_dtypes(self._model)
        for key, value in state.items():
            if isinstance(value, Tensor) and value not in self:
                if value.is_meta:
                    raise ValueError(
                        f"the sharded model's {key!r} is on the meta device, or a state-dict hook "
                        "computes it from a shard; load the weights into a whole model and save it"
                    )
                state[key] = value.detach().to(dtypes.get(id(value), value.dtype))
        return state


def _tables_without_gathering_hooks(model: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """FSDP1 would gather all weights for a state dict, and ZeRO-3 those of a parametrization."""
    places = []
    for module in model.modules():
        if fsdp_internals.is_fsdp1_wrapper(module):
            places += [(module, "_state_dict_pre_hooks"), (module, "_state_dict_hooks")]
        elif isinstance(module, ParametrizationList):
            places += itertools.product(module.modules(), ["_forward_pre_hooks", "_forward_hooks"])
    return {
        (module, name): {
            key: hook
            for key, hook in vars(module)[name].items()
            if not getattr(hook, "__module__", "").startswith(_ENGINES)
        }
        for module, name in places
    }


def _stand_in(shape: Any, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def _of_range(own: FlatRange) -> _Shard:
    stand_in = _stand_in(own.shape, own.values.dtype)
    return _Shard(own.places, stand_in, functools.partial(_gather, own), own.group is not None)


def _gather(own: FlatRange, index: int | None) -> Tensor:
    if index is None:
        flat = _elements(own, 0, math.prod(own.shape))
        return (
            flat.view(own.shape) if own.strides is None else flat.as_strided(own.shape, own.strides)
        )
    if own.strides is not None:
        return _gather(own, None)[index]
    size = math.prod(own.shape[1:])
    return _elements(own, index * size, size).view(own.shape[1:])


def _elements(own: FlatRange, start: int, size: int) -> Tensor:
    out = torch.zeros(size, dtype=own.values.dtype, device=own.device)
    first, end = max(start, own.start), min(start + size, own.start + len(own.values))
    if first < end:
        out[first - start : end - start] = own.values[first - own.start : end - own.start]
    if own.group is not None and size:
        # Only one rank's bytes are not zero. Adding floats would lose the sign of a zero.
        dist.all_reduce(out.view(torch.uint8), dist.ReduceOp.SUM, own.group)
    return out


def _of_zero(model: nn.Module) -> Iterator[_Shard]:
    """ZeRO-3's parameters, less those that the caller holds whole in `GatheredParameters`."""
    found: dict[Any, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if hasattr(parameter, "ds_tensor") and not getattr(parameter, _GATHERED, 0):
                found.setdefault(parameter, []).append((module, name))
    for parameter, places in found.items():
        shape, group = parameter.ds_shape, parameter.ds_process_group
        if _is_in_memory(parameter):
            values = parameter.ds_tensor.detach()
            start = dist.get_rank(group) * len(values)
            yield _of_range(FlatRange(places, shape, None, values, start, group, _zero_device()))
        else:
            read = functools.partial(_gather_with_deepspeed, parameter)
            yield _Shard(places, _stand_in(shape, parameter.dtype), read, True)


def _zero_device() -> torch.device:
    """Not the parameter's: Lightning moves that to the CPU after a run, and NCCL refuses a CPU."""
    import deepspeed

    return torch.device(deepspeed.get_accelerator().current_device_name())


def _is_in_memory(parameter: Any) -> bool:
    """Whether the partition can be read as it is. It may be on NVMe, or quantized."""
    partition = parameter.ds_tensor
    return partition.final_location != "nvme" and partition.dtype == parameter.dtype


def _gather_with_deepspeed(parameter: Any, index: int | None) -> Tensor:
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return (parameter.data if index is None else parameter.data[index]).clone()
