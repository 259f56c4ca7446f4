"""Scale updates that agree across ranks: one all-reduce per optimizer step."""

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fp8train.distributed import fsdp
from fp8train.distributed.fsdp import ShardedWeight
from fp8train.dtensors import world_size
from fp8train.modules.base import Fp8Module
from fp8train.scaling import stepping
from fp8train.scaling.caster import Caster
from fp8train.scaling.scaled_module import casters_of


def check_same_layers(
    stepped: Sequence[Fp8Module], layers: Sequence[Fp8Module], group: "dist.ProcessGroup | None"
) -> None:
    """Refuse now what would otherwise hang, or mix up layers, in the first step's all-reduce."""
    summary = [(layer._name, layer.recipe.name) for layer in stepped]
    lanes = [caster.slot and len(caster.slot.pending) for caster in casters_of(stepped)]
    digest = zlib.crc32(repr((summary, lanes)).encode())
    extremes = torch.tensor([digest, -digest], device=_device(layers, group))
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if int(extremes.sum()):
        raise ValueError(
            "the ranks hold different FP8 layers or recipes, so their scales cannot be reduced "
            "together. Convert alike on all ranks; with pipeline stages, pass as group the ranks "
            "that hold this stage, and with plain local experts, those that hold the same ones"
        )


def _device(layers: Sequence[Fp8Module], group: "dist.ProcessGroup | None") -> torch.device:
    """Where to reduce. Under FSDP1's offloading, both state and weights may rest on the CPU."""
    for layer in layers:
        for device in (*(caster.device for caster in layer._casters.values()), layer._device()):
            if device.type not in ("cpu", "meta"):
                return device
    if "cpu" in dist.get_backend_config(group) or not torch.accelerator.is_available():
        return torch.device("cpu")
    kind = torch.accelerator.current_accelerator()
    return torch.device(str(kind), torch.accelerator.current_device_index())


@torch.no_grad()
def update(layers: Sequence[Fp8Module], group: "dist.ProcessGroup | None") -> None:
    casters = casters_of(layers)
    if layers and world_size(group) > 1:
        _reduce(casters, fsdp.sharing_an_amax(layers), _device(layers, group), group)
    stepping.advance(casters)
    stepping.warn_of_bypassed(layers)


def _reduce(
    casters: Sequence[Caster],
    weights: Sequence[ShardedWeight],
    device: torch.device,
    group: "dist.ProcessGroup | None",
) -> None:
    """Take the maximum over ranks of the pending amaxes, weight amaxes and rounding counters.

    They travel as one tensor in a fixed order, so a rank that skipped a layer cannot hang the rest.
    """
    for caster in casters:
        if caster.device.type == "cpu":
            caster.move(device)
    pending = [caster.slot.pending for caster in casters if caster.slot is not None]
    counters = [caster.counter for caster in casters if caster.counter is not None]
    amaxes = [*pending, fsdp.local_amaxes(weights, device)] if weights else pending
    if not amaxes and not counters:
        return
    # Floats of 0 or more are ordered as their bits are, so both kinds reduce exactly as integers.
    bits = _join(amaxes, torch.float32, device).view(torch.int32)
    message = torch.cat([bits.long(), _join(counters, torch.int64, device)])
    dist.all_reduce(message, dist.ReduceOp.MAX, group)

    floats = message[: len(bits)].int().view(torch.float32)
    _scatter(floats, pending)
    _scatter(message[len(bits) :], counters)
    for weight, amax in zip(weights, floats[len(floats) - len(weights) :].unbind(), strict=True):
        weight.set_amax(amax)


def _join(tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=device)
    return torch.cat([empty, *(t if t.device == device else t.to(device) for t in tensors)])


def _scatter(joined: Tensor, tensors: list[Tensor]) -> None:
    if tensors:
        sizes = [len(tensor) for tensor in tensors]
        torch._foreach_copy_(tensors, joined[: sum(sizes)].split(sizes))
