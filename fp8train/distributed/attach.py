"""Ending steps on all ranks together: after an optimizer's steps, or by hand."""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fp8train.distributed import expert_parallel, fsdp, fsdp_internals, reduction
from fp8train.dtensors import world_size
from fp8train.modules.base import Fp8Module, fp8_layers
from fp8train.scaling import registry, stepping
from fp8train.scaling.caster import clock
from fp8train.scaling.ownership import WORK_PER_PARAMETER, parameters_of

_attached = 0  # counts the calls of `attach`
# The attachments that have stepped since a model's frozen layers advanced. Garbage collection
# differs between ranks, so a dead one stays in.
_rounds: "weakref.WeakKeyDictionary[nn.Module, set[object]]" = weakref.WeakKeyDictionary()


def update_scales(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """End a step by hand, for loops that change the weights with no `optimizer.step()`.

    Args:
        model: A module with FP8 layers. All of them advance.
        group: The ranks whose scales are to agree; by default, all. Each of them must call this.

    Raises:
        ValueError: The model has no FP8 layer.

    Example:
        >>> layer = fp8train.Fp8Linear(16, 16)
        >>> layer(torch.ones(4, 16)).sum().backward()
        >>> fp8train.update_scales(layer)
        >>> fp8train.fp8_state_dict(layer)["input.e4m3.gain"]
        tensor([224.])
    """
    layers = _layers(model)
    expert_parallel.place(model, layers)
    _prepare(model, layers, group)
    reduction.update(layers, group)
    clock.steps += 1


def attach(
    model: nn.Module, optimizer: Optimizer, group: "dist.ProcessGroup | None" = None
) -> "Attachment":
    """Update the model's scales after each step of `optimizer`, equally on all ranks.

    Every rank calls it, once per optimizer, after `convert` and after sharding. It costs one
    all-reduce per step. In one process it is needed only to say which optimizer trains the model.

    Args:
        model: A module with FP8 layers.
        optimizer: Holds the model's parameters, or copies of them, or what is trained on top of
            it. Lightning's, accelerate's and DeepSpeed's wrappers are taken off.
        group: The ranks whose scales are to agree; by default, all.

    Returns:
        A handle, whose `remove()` undoes this.

    Raises:
        ValueError: The model has no FP8 layer, or the ranks hold different ones.

    Example:
        >>> model = fp8train.Fp8Linear(16, 16)
        >>> handle = fp8train.attach(model, torch.optim.AdamW(model.parameters()))
    """
    global _attached
    # DeepSpeed's wrapper, which may lie within accelerate's, is no `Optimizer` itself.
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) or isinstance(
        inner := getattr(inner, "optimizer", None), Optimizer
    ):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    layers = _layers(model)
    expert_parallel.place(model, layers)
    for layer in layers:
        layer._move_state(layer._device())
    if world_size(group) > 1:
        held, copied, frozen = _stepped_by(optimizer, model)
        stepped = [layer for layer in layers if layer in held or layer in copied or layer in frozen]
        reduction.check_same_layers(stepped, layers, group)
    _prepare(model, layers, group)
    for owner in {owner for layer in layers for owner in stepping.owners_of(layer)}:
        if owner._optimizer() is optimizer and set(owner.layers()) <= set(layers):
            owner.remove()
    _attached += 1
    _rounds.pop(model, None)
    return Attachment(model, optimizer, group)


class Attachment:
    """The hooks that `attach` puts on an optimizer. They last as long as it does."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, group: "dist.ProcessGroup | None"
    ) -> None:
        self._model, self._group = model, group
        self._optimizer = weakref.ref(optimizer)
        self._layers: list[Fp8Module] = []
        self._trained: list[Fp8Module] = []  # those that are not frozen
        self._held: set[Fp8Module] = set()  # those with a parameter in the optimizer
        self._copied: set[Fp8Module] = set()
        # Once seen to belong to another optimizer, which may freeze them while this one steps.
        self._foreign: set[Fp8Module] = set()
        self._version, self._all = -1, list[Fp8Module]()
        self._stamp: tuple[int, int] | None = None
        self._token = object()
        self._stepping = False
        self._hooks = (
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        )
        self.layers()

    def remove(self) -> None:
        """Give the layers back to the update that needs no collective."""
        for hook in self._hooks:
            hook.remove()
        self._own([])

    def is_live(self) -> bool:
        return self._optimizer() is not None

    def layers(self) -> list[Fp8Module]:
        """The layers that the optimizer steps now.

        Ranks must agree on them, so they are chosen again only on events that all ranks share: a
        new attachment, new parameters in the optimizer, or other layers in the model.
        """
        if (optimizer := self._optimizer()) is None:
            return []
        if self._version != registry.version:
            self._version, layers = registry.version, list(fp8_layers(self._model).values())
            if layers != self._all:
                self._all, self._stamp = layers, None
        stamp = _attached, sum(len(group["params"]) for group in optimizer.param_groups)
        if stamp != self._stamp:
            self._stamp = stamp
            self._held, copied, frozen = _stepped_by(optimizer, self._model)
            self._copied = {
                x for x in copied if not any(x in other._held for other in stepping.owners_of(x))
            }
            stepped = self._held | self._copied | (frozen - self._foreign)
            self._own([layer for layer in self._all if layer in stepped])
            self._trained = [layer for layer in self._layers if layer not in frozen]
            self._foreign = set(self._all) - stepped
        return self._layers

    def _due(self) -> list[Fp8Module]:
        """Small optimizers, such as one per parameter, advance frozen layers once per round."""
        layers, parameters = self.layers(), self._stamp[1] if self._stamp else 0
        if len(layers) - len(self._trained) <= WORK_PER_PARAMETER * parameters:
            return layers
        stepped = _rounds.get(self._model, set())
        if stepped and self._token not in stepped:
            stepped.add(self._token)
            return self._trained
        _rounds[self._model] = {self._token}
        return layers

    def _own(self, layers: list[Fp8Module]) -> None:
        with registry.lock:
            for layer in self._layers:
                stepping.owners[layer].discard(self)
            for layer in layers:
                stepping.owners.setdefault(layer, weakref.WeakSet()).add(self)
        self._layers = layers

    @torch._disable_dynamo
    def _before_step(self, *_: Any) -> None:
        self._stepping = True

    @torch._disable_dynamo
    def _after_step(self, *_: Any) -> None:
        # A `step` that calls `super().step()` runs both hooks twice, nested.
        first, self._stepping = self._stepping, False
        if first:
            stepping.after_backward(_end_steps, self)
        else:
            for weight in fsdp.sharing_an_amax(self.layers()):
                weight.set_amax(None)


def _end_steps(attachments: list[Attachment]) -> None:
    """One update for each process group. All ranks meet their attachments in the same order."""
    groups: dict[Any, dict[Fp8Module, None]] = defaultdict(dict)
    for attachment in attachments:
        groups[attachment._group] |= dict.fromkeys(attachment._due())
    for group, layers in groups.items():
        reduction.update(list(layers), group)
    for attachment in attachments:
        # Copies are written back after this hook, so their amaxes were taken too early.
        for weight in fsdp.sharing_an_amax(attachment._copied):
            weight.set_amax(None)


def _stepped_by(optimizer: Optimizer, model: nn.Module) -> tuple[set[Fp8Module], ...]:
    """The layers with a parameter in the optimizer, those it may hold copies of, and frozen ones.

    It goes by shapes and never by values, so that all ranks decide alike.
    """
    parameters = {id(parameter): parameter for parameter in parameters_of(optimizer)}
    places = [(module, shard) for module, _, shard in fsdp_internals.shards(model)]
    places += [(module, one) for module in model.modules() for one in module.parameters(False)]
    holders = {module for module, parameter in places if id(parameter) in parameters}
    outside = parameters.keys() - {id(parameter) for _, parameter in places}
    shapes = {parameters[key].shape for key in outside}
    layers = set(fp8_layers(model).values())
    held = {layer for layer in layers if not holders.isdisjoint(layer.modules())}
    frozen = set(filter(_is_frozen, layers - held))
    copied = {
        layer
        for layer in layers - held - frozen
        if not holders or any(weight.stored_shape in shapes for weight in layer._weights())
    }
    return held, copied, frozen


def _is_frozen(layer: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in layer.parameters())


def _layers(model: nn.Module) -> list[Fp8Module]:
    layers = list(fp8_layers(model).values())
    if not layers:
        raise ValueError("the model has no Fp8Linear; call convert(model) first")
    return layers


def _prepare(
    model: nn.Module, layers: Sequence[Fp8Module], group: "dist.ProcessGroup | None"
) -> None:
    """Turn on the FP8 all-gather of layers that were sharded after their conversion."""
    wanted = (layer for layer in layers if layer.recipe.fp8_all_gather)
    # The conversion report has already named the obstacles that do not depend on sharding.
    new = [
        w for x in wanted for w in x._weights() if not (fsdp.status(w) or fsdp.recipe_obstacle(w))
    ]
    fsdp.enable(model, layers)
    if late := [(w, why) for w in new if isinstance(why := fsdp.status(w), str) and why]:
        reasons = "; ".join(dict.fromkeys(why for _, why in late))
        warnings.warn(
            f"fp8_all_gather: {len(late)} weights, first that of {late[0][0].module._label()}, are "
            f"gathered in high precision: {reasons}.",
            stacklevel=3,
        )
    weights = fsdp.sharing_an_amax(layers)
    if weights and group is not None:
        reduced = set(dist.get_process_group_ranks(group))
        for weight in weights:
            holders = dist.get_process_group_ranks(weight.param.group)
            if not reduced.issuperset(holders):
                raise ValueError(
                    f"{weight.layer._label()} is gathered in FP8 from ranks {holders}, which must "
                    f"share a scale, but group has ranks {sorted(reduced)}; pass a wider group"
                )
    for weight in weights:
        weight.group = group
