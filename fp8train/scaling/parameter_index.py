"""From a parameter to the module that has it, among all models with FP8 modules."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8train.dtensors import is_dtensor
from fp8train.scaling import registry
from fp8train.scaling.scaled_module import ScaledModule


class Place(NamedTuple):
    """Where a parameter lies. It holds no reference to it: a weak one would stop `swap_tensors`."""

    model: "weakref.ref[nn.Module]"
    module: "weakref.ref[nn.Module]"
    name: str
    layer: "weakref.ref[ScaledModule] | None"  # the FP8 module that `module` is, or lies within

    def parameter(self) -> Tensor | None:
        module = self.module()
        return None if module is None else module._parameters.get(self.name)


class Model(NamedTuple):
    places: list[Place]
    layers: "dict[weakref.ref[ScaledModule], list[Place]]"


class ParameterIndex:
    """A snapshot. An FP8 module that lies in no known model is a model of its own."""

    def __init__(self) -> None:
        self.version, self.size = registry.version, 0
        self.models: dict[weakref.ref[nn.Module], Model] = {}
        self.matrices: dict[torch.Size, dict[torch.dtype, list[Place]]] = {}
        self._places: dict[int, list[Place]] = defaultdict(list)
        tracked = dict.fromkeys(registry.layers(), False)
        for model in registry.models():
            self._add(model, tracked)
        for layer in [layer for layer, found in tracked.items() if not found]:
            self._add(layer, tracked)

    def _add(self, root: nn.Module, tracked: dict[ScaledModule, bool]) -> None:
        model = Model([], {})
        layer_of: dict[nn.Module, weakref.ref[ScaledModule] | None] = {}
        for module, parent in _walk(root):
            layer_of[module] = layer_of.get(parent)
            if isinstance(module, ScaledModule) and module in tracked:
                layer_of[module] = reference = weakref.ref(module)
                tracked[module], model.layers[reference] = True, []
        if not model.layers:
            return
        self.models[weakref.ref(root)] = model
        self.size += len(layer_of)
        parameters = [
            (module, name, parameter)
            for module in layer_of
            for name, parameter in list(vars(module).get("_parameters", {}).items())
            if parameter is not None and has_shape(parameter)
        ]
        if any(map(ScaledModule._sharding.is_sharded, layer_of)):
            parameters += [one for one in ScaledModule._sharding.shards(root) if one[0] in layer_of]
        for module, name, parameter in parameters:
            place = Place(weakref.ref(root), weakref.ref(module), name, layer_of[module])
            self._places[id(parameter)].append(place)
            model.places.append(place)
            if place.layer is not None:
                model.layers[place.layer].append(place)
            if parameter.dim() > 1:
                by_dtype = self.matrices.setdefault(parameter.shape, {})
                by_dtype.setdefault(parameter.dtype, []).append(place)

    def find(self, parameter: Tensor) -> list[Place]:
        """An id may have passed to a new tensor, so each place is checked."""
        return [
            place
            for place in self._places.get(id(parameter), ())
            if place.parameter() is parameter or _is_gathered(place, parameter)
        ]


def has_shape(parameter: Tensor) -> bool:
    return not (nn.parameter.is_lazy(parameter) or parameter.is_nested)


def trainable(places: Iterable[Place]) -> Iterator[Tensor]:
    parameters = (place.parameter() for place in places)
    return (one for one in parameters if one is not None and one.requires_grad)


def _is_gathered(place: Place, parameter: Tensor) -> bool:
    module = place.module()
    return (
        module is not None and is_dtensor(parameter) and ScaledModule._sharding.is_sharded(module)
    )


def _walk(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each module with its parent. Unlike `modules()`, it is safe while a thread builds them."""
    seen, pending = set(), [(model, model)]
    while pending:
        module, parent = pending.pop()
        if module is not None and module not in seen:
            seen.add(module)
            yield module, parent
            pending += [
                (child, module) for child in list(vars(module).get("_modules", {}).values())
            ]
