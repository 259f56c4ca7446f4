"""The live FP8 modules of this process, and the models that they lie in. Nothing is kept alive.

A model is a module that was given to `convert`, or the outermost one that has called an FP8 module
in eager mode. Any thread may change the registry; readers get copies.
"""

import inspect
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from fp8train.pickling import pickled_as
from fp8train.scaling.scaled_module import ScaledModule

version = 0  # counts the changes, for those who keep what they have derived

lock = threading.RLock()
_layers: "weakref.WeakKeyDictionary[ScaledModule, None]" = weakref.WeakKeyDictionary()
_models: "weakref.WeakKeyDictionary[nn.Module, None]" = weakref.WeakKeyDictionary()


def layers() -> list[ScaledModule]:
    return alive(_layers.keyrefs())


def models() -> list[nn.Module]:
    return alive(_models.keyrefs())


def alive(references: Iterable[weakref.ref | None]) -> list[Any]:
    found = (reference() for reference in references if reference is not None)
    return [one for one in found if one is not None]


def note_change() -> None:
    global version
    with lock:
        version += 1


def _set(table: Any, module: nn.Module, present: bool) -> None:
    with lock:
        if present:
            table[module] = None
        else:
            table.pop(module, None)
        note_change()


def track(layer: ScaledModule) -> None:
    vars(layer)["_ticket"] = _CopyTracker(layer)
    _set(_layers, layer, True)


def untrack(layer: ScaledModule) -> None:
    vars(layer).pop("_ticket", None)
    _set(_layers, layer, False)


class _CopyTracker:
    """Tracks the deep copies of a parametrized layer, which are made without `__setstate__`."""

    def __init__(self, layer: object) -> None:
        self.layer_id = id(layer)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CopyTracker":
        if (layer := memo.get(self.layer_id)) is not None:
            track(layer)
        return _CopyTracker(layer)


def mark_model(model: nn.Module) -> None:
    vars(model)["_fp8_model"] = _ModelMark(model)


def unmark_model(model: nn.Module) -> None:
    vars(model).pop("_fp8_model", None)
    _set(_models, model, False)


@pickled_as("ModelMark")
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
            _set(_models, model, True)


def note_calling_model() -> None:
    """Take the outermost module that is being called for a model. Torch records no parents."""
    frame, outermost = inspect.currentframe(), None
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            outermost = frame
        frame = frame.f_back
    if outermost is not None:
        _set(_models, outermost.f_locals["self"], True)
