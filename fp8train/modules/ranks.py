"""Scale updates that agree across ranks: one all-reduce per optimizer step."""

import warnings
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from fp8train.modules import all_gather, stepping
from fp8train.modules.all_gather import ShardedWeight
from fp8train.modules.caster import Caster
from fp8train.modules.linear import Fp8Linear, fp8_layers


def update_scales(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """End a step by hand, for loops with no `optimizer.step()`.

    In a distributed run every rank of `group` (by default, all ranks) must call it.
    """
    layers = _layers(model)
    _prepare(model, layers, group)
    _update(layers, group)


def attach(
    model: nn.Module, optimizer: Optimizer, group: "dist.ProcessGroup | None" = None
) -> "Attachment":
    """Update the scales after each step of `optimizer`, equally on all ranks of `group`.

    Every rank of `group` (by default, all ranks) calls it, once per optimizer, after `convert`
    and after sharding. The result's `remove()` undoes it.
    """
    # Lightning, Fabric and accelerate wrap the optimizer whose hooks run.
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    layers = _layers(model)
    for layer in layers:
        layer._move_state(layer._device())
    if _is_shared(group):
        _check_same_layers(stepping.stepped_by(optimizer, layers, model), layers, group)
    _prepare(model, layers, group)
    for owner in list(stepping.owners):
        if isinstance(owner, Attachment) and owner._serves(optimizer, layers):
            owner.remove()
    return Attachment(model, optimizer, group)


class Attachment:
    """The hooks that `attach` puts on an optimizer. They last as long as it does."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, group: "dist.ProcessGroup | None"
    ) -> None:
        self._model, self._optimizer, self._group = model, weakref.ref(optimizer), group
        self._layers: list[Fp8Linear] = []
        # Once seen to belong to another optimizer, which may freeze them while this one steps.
        self._foreign: set[Fp8Linear] = set()
        self._stamp: tuple[int, int] | None = None
        self._stepping = False
        self._hooks = (
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        )
        stepping.owners.add(self)
        self.layers()

    def remove(self) -> None:
        """Give the layers back to the update that needs no collective."""
        for hook in self._hooks:
            hook.remove()
        stepping.owners.discard(self)

    def layers(self) -> list[Fp8Linear]:
        """The layers that the optimizer steps now: it may gain parameters, and the model layers."""
        if (optimizer := self._optimizer()) is None:
            return []
        stamp = stepping.changes, sum(len(group["params"]) for group in optimizer.param_groups)
        if stamp != self._stamp:
            self._stamp = stamp
            layers = fp8_layers(self._model).values()
            self._layers = stepping.stepped_by(optimizer, layers, self._model, self._foreign)
            self._foreign = set(layers).difference(self._layers)
        return self._layers

    def _serves(self, optimizer: Optimizer, layers: Sequence[Fp8Linear]) -> bool:
        return self._optimizer() is optimizer and set(self.layers()) <= set(layers)

    @torch._disable_dynamo
    def _before_step(self, *_: Any) -> None:
        self._stepping = True

    @torch._disable_dynamo
    def _after_step(self, *_: Any) -> None:
        # A `step` that calls `super().step()` runs both hooks twice, nested.
        first, self._stepping = self._stepping, False
        if first:
            _update(self.layers(), self._group)
        else:
            for weight in _gathered(self.layers()):
                weight.set_amax(None)


def _layers(model: nn.Module) -> list[Fp8Linear]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    layers = list(fp8_layers(model).values())
    if not layers:
        raise ValueError("the model has no Fp8Linear; call convert(model) first")
    return layers


def _is_shared(group: "dist.ProcessGroup | None") -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def _gathered(layers: Sequence[Fp8Linear]) -> list[ShardedWeight]:
    return [layer._gather for layer in layers if layer._gather and layer._gather.needs_amax]


def _prepare(
    model: nn.Module, layers: Sequence[Fp8Linear], group: "dist.ProcessGroup | None"
) -> None:
    """Turn on the FP8 all-gather of layers that were sharded after their conversion."""
    unexamined = [layer for layer in layers if layer._gather_obstacle is None]
    all_gather.enable(model, layers)
    # The conversion report has already named the obstacles that do not depend on sharding.
    late = [one for one in unexamined if one._gather_obstacle]
    if late := [one for one in late if not all_gather.recipe_obstacle(one)]:
        reasons = "; ".join(dict.fromkeys(str(layer._gather_obstacle) for layer in late))
        warnings.warn(
            f"fp8_all_gather: {len(late)} weights, first that of {late[0]._label()}, are gathered "
            f"in high precision: {reasons}.",
            stacklevel=3,
        )
    weights = _gathered(layers)
    if weights and group is not None:
        reduced = set(dist.get_process_group_ranks(group))
        for weight in weights:
            holders = dist.get_process_group_ranks(weight.param.mesh_info.shard_process_group)
            if not reduced.issuperset(holders):
                raise ValueError(
                    f"{weight.layer._label()} is gathered in FP8 from ranks {holders}, which must "
                    f"share a scale, but group has ranks {sorted(reduced)}; pass a wider group"
                )
    for weight in weights:
        weight.group = group


def _check_same_layers(
    stepped: Sequence[Fp8Linear], layers: Sequence[Fp8Linear], group: "dist.ProcessGroup | None"
) -> None:
    """Refuse now what would otherwise hang, or mix up layers, in the first step's all-reduce."""
    summary = [(layer._name, layer.recipe.name) for layer in stepped]
    digest = zlib.crc32(repr((summary, len(stepping.casters_of(stepped)))).encode())
    extremes = torch.tensor([digest, -digest], device=_device(layers, group))
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if int(extremes.sum()):
        raise ValueError(
            "the ranks hold different FP8 layers or recipes, so their scales cannot be reduced "
            "together. Convert alike on all ranks; with pipeline stages, pass as group the ranks "
            "that hold this stage"
        )


def _device(layers: Sequence[Fp8Linear], group: "dist.ProcessGroup | None") -> torch.device:
    """Where to reduce. Under FSDP1's offloading, both state and weights may rest on the CPU."""
    for layer in layers:
        for device in (layer._casters["grad"].device, layer._device()):
            if device.type not in ("cpu", "meta"):
                return device
    if "cpu" in dist.get_backend_config(group) or not torch.accelerator.is_available():
        return torch.device("cpu")
    kind = torch.accelerator.current_accelerator()
    return torch.device(str(kind), torch.accelerator.current_device_index())


@torch.no_grad()
def _update(layers: Sequence[Fp8Linear], group: "dist.ProcessGroup | None") -> None:
    casters = stepping.casters_of(layers)
    if layers and _is_shared(group):
        _reduce(casters, _gathered(layers), _device(layers, group), group)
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
    amaxes = [*pending, all_gather.local_amaxes(weights, device)] if weights else pending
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
