"""Which optimizers advance a frozen layer, whose own parameters none of them holds.

A model is a module that was given to `convert`, or the outermost one that has called an FP8 layer
in eager mode. An optimizer belongs to each model of which it holds a parameter, and a frozen layer
follows the optimizers of the models that contain it.

What is trained may also lie outside every model, as a loose head, a soft prompt or an optimizer's
master copies do. A step too many costs a layer little, and none at all leaves it without scales.
So a layer whose models have nothing to train follows every optimizer, and any other layer does
once it has run through several steps without one of its own.
"""

import inspect
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from fp8train.modules.all_gather import fsdp_params

if TYPE_CHECKING:
    from fp8train.modules.linear import Fp8Linear

# How many steps of outside optimizers a layer runs through before it follows them. The longer wait
# applies if the layer has an optimizer of its own, or the outside one belongs to another model.
SHORT_WAIT, LONG_WAIT = 2, 100


@dataclass
class _Relation:
    """How one optimizer relates to the modules of all models."""

    stamp: tuple[int, int, int]
    # In a model of this optimizer.
    own: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)
    # In a model that has trainable parameters, none of them this optimizer's.
    foreign: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)


@dataclass
class _Wait:
    """One layer's time since an optimizer of its own last stepped."""

    optimizer: "weakref.ref[Optimizer] | None" = None
    steps: int = 0  # of outside optimizers, counting only those before which the layer ran
    version: int = 0  # of the weight's pending amax, at the last of them


_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_models_added = 0
_relations: "weakref.WeakKeyDictionary[Optimizer, _Relation]" = weakref.WeakKeyDictionary()
_waits: "weakref.WeakKeyDictionary[Fp8Linear, _Wait]" = weakref.WeakKeyDictionary()


class _ModelMark:
    """Kept on a converted model, so that its deep copies and pickles are known as models too."""

    def __init__(self, model: nn.Module) -> None:
        self.__setstate__({"model": model})

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self._model and self._model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = state["model"]
        self._model = None if model is None else weakref.ref(model)
        if model is not None:
            _add(model)


def mark_model(model: nn.Module) -> None:
    model.__dict__["_fp8_model"] = _ModelMark(model)


def unmark_model(model: nn.Module) -> None:
    model.__dict__.pop("_fp8_model", None)
    _models.discard(model)


def note_calling_model() -> None:
    """Take the outermost module that is being called for a model. Torch records no parents."""
    frame, outermost = inspect.currentframe(), None
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            outermost = frame
        frame = frame.f_back
    if outermost is not None:
        _add(outermost.f_locals["self"])


def _add(model: nn.Module) -> None:
    global _models_added
    if model not in _models:
        _models.add(model)
        _models_added += 1


def held_parameters(optimizer: Optimizer, model: nn.Module | None = None) -> set[int]:
    """The ids of the optimizer's parameters, and of the gathered ones that FSDP2 shows `model`."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for _, param in () if model is None else fsdp_params(model):
        if id(param.sharded_param) in held:
            held.add(id(getattr(param, "_unsharded_param", None)))
    return held


def followers(
    optimizer: Optimizer, layers: Iterable["Fp8Linear"], layer_changes: int
) -> list["Fp8Linear"]:
    """The layers that this step of `optimizer` advances. Call it once for each step.

    The models are walked again only when they, the optimizer's size or `layer_changes` change.
    """
    held, stepped, frozen = held_parameters(optimizer), [], []
    for layer in layers:
        parameters = list(layer.parameters())
        if not held.isdisjoint(map(id, parameters)):
            stepped.append(layer)
        elif not any(parameter.requires_grad for parameter in parameters):
            frozen.append(layer)
    adopted = []
    if frozen:
        relation = _relation(optimizer, (layer_changes, _models_added, len(held)))
        stepped += [layer for layer in frozen if layer in relation.own]
        adopted = [x for x in frozen if x not in relation.own and _follows_outsider(x, relation)]
    _restart_waits(stepped, optimizer)
    return stepped + adopted


def _relation(optimizer: Optimizer, stamp: tuple[int, int, int]) -> _Relation:
    relation = _relations.get(optimizer)
    if relation is None or relation.stamp != stamp:
        relation = _relations[optimizer] = _Relation(stamp)
        for model in list(_models):
            parameters = list(model.parameters())
            if not held_parameters(optimizer, model).isdisjoint(map(id, parameters)):
                relation.own.update(model.modules())
            elif any(parameter.requires_grad for parameter in parameters):
                relation.foreign.update(model.modules())
    return relation


def _restart_waits(layers: Sequence["Fp8Linear"], optimizer: Optimizer) -> None:
    reference = weakref.ref(optimizer)
    for layer in layers:
        _waits[layer] = _Wait(reference)


def _follows_outsider(layer: "Fp8Linear", relation: _Relation) -> bool:
    """Whether a frozen layer follows this step of an optimizer that is none of its models'."""
    wait = _waits.setdefault(layer, _Wait())
    has_optimizer = wait.optimizer is not None and wait.optimizer() is not None
    if not has_optimizer and layer not in relation.foreign:
        return True
    limit = LONG_WAIT if has_optimizer or relation.own else SHORT_WAIT
    if wait.steps < limit:
        # An eager call sets the flag. A compiled one only writes to the state.
        slot = layer._casters["weight"].slot
        version = 0 if slot is None else slot.pending._version
        wait.steps += layer._has_run or version != wait.version
        layer._has_run, wait.version = False, version
    return wait.steps >= limit
