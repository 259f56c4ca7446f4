"""Which FP8 modules an optimizer's step advances, in a time that follows the optimizer's size.

A module follows the optimizer that holds its parameters, or copies of them. A frozen module follows
the optimizers of its model. A model that nothing trains, such as a backbone beneath a loose head,
follows every optimizer. Callers hold the registry's lock.
"""

import itertools
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fp8train.scaling import master_copies, registry
from fp8train.scaling.caster import clock
from fp8train.scaling.parameter_index import Model, ParameterIndex, Place, has_shape, trainable
from fp8train.scaling.registry import alive
from fp8train.scaling.scaled_module import ScaledModule, casters_of

WORK_PER_PARAMETER = 16  # how many modules a step may always visit, for each of its parameters


@dataclass
class _Round:
    """Lets a crowd of small optimizers, such as one per parameter, share the work on whole models.

    A round ends when an FP8 module is called, or when an optimizer steps again: compiled code and
    CUDA graphs make calls that Python never sees.
    """

    calls: int = -1
    optimizers: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def is_due(self, optimizers: Sequence[Optimizer], parameters: int, work: int) -> bool:
        due = (
            work <= WORK_PER_PARAMETER * parameters
            or self.calls != clock.calls
            or not self.optimizers
            or any(optimizer in self.optimizers for optimizer in optimizers)
        )
        if due:
            self.calls, self.optimizers = clock.calls, WeakIdKeyDictionary()
        for optimizer in optimizers:
            self.optimizers[optimizer] = None
        return due


@dataclass
class _Seen:
    """What is known of an optimizer's parameters, as of one version of the registry."""

    version: int
    ids: set[int] = field(default_factory=set)
    originals: list[Place] = field(default_factory=list)  # of those that are copies


_index: ParameterIndex | None = None
_index_round, _outside_round = _Round(), _Round()
_model_rounds: "weakref.WeakKeyDictionary[nn.Module, _Round]" = weakref.WeakKeyDictionary()
# By optimizer, which may be unhashable: its `_Seen`, and the clock at its last step.
_seen, _last_steps = WeakIdKeyDictionary(), WeakIdKeyDictionary()
# The optimizer that last stepped a module's own parameters, and the one with a model's flat copy.
_holders: "weakref.WeakKeyDictionary[nn.Module, weakref.ref]" = weakref.WeakKeyDictionary()
_flat_holders: "weakref.WeakKeyDictionary[nn.Module, weakref.ref]" = weakref.WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    found = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return list(filter(has_shape, found))


def examine(optimizer: Optimizer) -> None:
    """Place the optimizer's new parameters, before its step, while copies equal their originals."""
    seen = _seen.get(optimizer)
    if seen is None or seen.version != registry.version:
        seen = _seen[optimizer] = _Seen(registry.version)
    new = [parameter for parameter in parameters_of(optimizer) if id(parameter) not in seen.ids]
    if not new:
        return
    index = _current_index()
    # Sharding and adapters give a model new parameters, and tell nobody.
    if not all(map(index.find, new)) and _index_round.is_due([optimizer], len(new), index.size):
        index = _current_index(rebuild=True)
    seen.originals += master_copies.originals(new, index)
    seen.ids.update(map(id, new))


def copied_by(optimizer: Optimizer) -> list[Place]:
    return _seen[optimizer].originals if optimizer in _seen else []


def followers(optimizers: Sequence[Optimizer]) -> list[ScaledModule]:
    """The modules that advance now that these optimizers have stepped."""
    index, count, flat = _current_index(), 0, 0
    places: list[Place] = []
    for optimizer in optimizers:
        parameters, reference = parameters_of(optimizer), weakref.ref(optimizer)
        held = [place for parameter in parameters for place in index.find(parameter)]
        _holders.update(dict.fromkeys(alive(place.module for place in held), reference))
        places += held
        copied = [
            x for x in copied_by(optimizer) if _yields(_holder(_holders, x.module), optimizer)
        ]
        if optimizer in _last_steps and optimizer in _seen:
            _seen[optimizer].originals = copied  # the others are still trained directly
        places += copied
        count += len(parameters)
        flat = 0 if places else master_copies.flat_size(parameters)

    layers = dict.fromkeys(place.layer for place in places)
    own = dict.fromkeys(place.model for place in places)
    for root in alive(own):
        members = index.models.get(weakref.ref(root), Model([], {})).layers
        turn = _model_rounds.get(root) or _model_rounds.setdefault(root, _Round())
        if turn.is_due(optimizers, count, len(members)):
            layers |= {x: None for x in members if x not in layers and _is_frozen(members[x])}
    if len(own) < len(index.models) and _outside_round.is_due(optimizers, count, index.size):
        layers |= dict.fromkeys(_frozen_outsiders(index, own))
        layers |= dict.fromkeys(_flat_followers(index, optimizers[-1], flat) if flat else ())
    for optimizer in optimizers:
        _last_steps[optimizer] = clock.steps
    return alive(layers)


def _current_index(rebuild: bool = False) -> ParameterIndex:
    global _index
    if rebuild or _index is None or _index.version != registry.version:
        _index = ParameterIndex()
    return _index


def _frozen_outsiders(index: ParameterIndex, own: Container[weakref.ref]) -> list[weakref.ref]:
    """The layers of the models that nothing trains."""
    idle: list[Mapping[weakref.ref, Any]] = []
    trained: list[Mapping[weakref.ref, Any]] = []
    for root, model in index.models.items():
        if root() is not None:
            (trained if root in own or _is_trained(root, model) else idle).append(model.layers)
    # A frozen backbone may be a model by itself, and also part of one that is trained.
    return [x for layers in idle for x in layers if not any(x in others for others in trained)]


def _is_trained(root: weakref.ref, model: Model) -> bool:
    """A model that has an optimizer counts even while it is frozen, as a GAN's halves are."""
    return (
        not all(map(_is_frozen, model.layers.values()))
        or any(_optimizers(root, model))
        or any(parameter.grad is not None for parameter in trainable(model.places))
    )


def _flat_followers(index: ParameterIndex, optimizer: Optimizer, size: int) -> list[weakref.ref]:
    """Assume that flat buffers copy a model that has run backward and has no other optimizer.

    The optimizer keeps the model if only one fits. ZeRO steps each parameter group apart, so `size`
    need cover only one matrix.
    """
    kept, waiting, frozen = {}, {}, {}
    for root, model in index.models.items():
        others = [one for one in _optimizers(root, model) if one is not optimizer]
        if others and not (
            all(_yields(other, optimizer) for other in others)
            and 2 * size >= sum(parameter.numel() for parameter in trainable(model.places))
        ):
            continue
        if _holder(_flat_holders, root) is optimizer:
            kept[root] = model
        elif _could_hold(size, model):
            if any(caster.backward_passes for caster in casters_of(alive(model.layers))):
                waiting[root] = model
            elif all(map(_is_frozen, model.layers.values())):
                frozen[root] = model  # these may see no backward pass, and count none if compiled
    models = kept or waiting or frozen
    layers = [layer for model in models.values() for layer in model.layers]
    # A model and the wrappers around it have the same layers, and count as one.
    if any(len(model.layers) == len(set(layers)) for model in waiting.values() if not kept):
        _flat_holders.update(dict.fromkeys(alive(waiting), weakref.ref(optimizer)))
    return layers


def _could_hold(size: int, model: Model) -> bool:
    """Whether one trainable matrix fits: an FP8 layer's, unless these are all frozen."""
    parameters = list(trainable(x for x in model.places if x.layer is not None))
    parameters = parameters or list(trainable(model.places))
    matrices = [parameter for parameter in parameters if parameter.dim() > 1]
    return any(parameter.numel() <= size for parameter in matrices or parameters)


def _optimizers(root: weakref.ref, model: Model) -> Iterator[Optimizer]:
    """The live optimizers that have stepped the model's parameters or its flat copy."""
    holders = (_holder(_holders, place.module) for place in model.places)
    return filter(None, itertools.chain([_holder(_flat_holders, root)], holders))


def _yields(holder: Optimizer | None, optimizer: Optimizer) -> bool:
    """A holder gives way to an optimizer of copies once that has stepped twice without it."""
    if holder is None or holder is optimizer:
        return True
    return _last_steps.get(holder, 0) < _last_steps.get(optimizer, 0)


def _holder(table: Mapping[nn.Module, weakref.ref], module: weakref.ref) -> Optimizer | None:
    found = None if (key := module()) is None else table.get(key)
    return None if found is None else found()


def _is_frozen(places: Iterable[Place]) -> bool:
    return next(trainable(places), None) is None
