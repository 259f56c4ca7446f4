"""Pickles that name one function, `fp8train._unpickle`, so that our classes are free to move."""

import copyreg
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)

_CLASSES: dict[str, type] = {}


def pickled_as(name: str) -> Callable[[Class], Class]:
    """Store the class's instances under `name`. Users' files hold it, so it can never change."""

    def register(cls: Class) -> Class:
        _CLASSES[name] = cls
        _store_as(cls, name)
        return cls

    return register


@functools.cache
def derive(mixin: type, base: type) -> type:
    """A subclass of `base` with `mixin` in front, which must be `pickled_as` something.

    It keeps the name of `base`, by which sharding policies and transformers find modules.
    """
    (name,) = (name for name, cls in _CLASSES.items() if cls is mixin)
    derived = type(base.__name__, (mixin, base), {})
    _store_as(derived, name, base)
    return derived


def _store_as(cls: type, *arguments: Any) -> None:
    copyreg.pickle(cls, functools.partial(_reduce, arguments))
    # A `weights_only` load needs the class allowed, and the user can allow only `_unpickle`.
    # No pickle can spell a name with a line break, so this lets none call the class.
    torch.serialization.add_safe_globals([(cls, f"fp8train\n{id(cls)}")])


def _reduce(arguments: tuple[Any, ...], instance: Any) -> tuple[Any, ...]:
    state = instance.__getstate__() if hasattr(instance, "__getstate__") else vars(instance)
    return _unpickle, arguments, state


def _unpickle(name: str, base: type | None = None) -> Any:
    if name not in _CLASSES:
        raise ValueError(f"this pickle holds a {name}, from a later release; upgrade fp8train")
    return object.__new__(_CLASSES[name] if base is None else derive(_CLASSES[name], base))


_unpickle.__module__ = "fp8train"
