"""Changing a module's class in place, so that its parameters, ties and hooks all survive."""

import functools
from typing import Any

from torch import nn


def own_class(module: nn.Module) -> type:
    """The class that the module was built as, beneath those that FSDP2 and parametrize add."""
    cls = type(module)
    while _is_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def set_own_class(module: nn.Module, new: type) -> None:
    module.__class__ = _rebase(type(module), new)


def _is_wrapper(cls: type) -> bool:
    inner = cls.__bases__[-1].__name__
    return cls.__name__ in (f"FSDP{inner}", f"Parametrized{inner}")


def _rebase(cls: type, new: type) -> type:
    if not _is_wrapper(cls):
        return new
    *mixins, inner = cls.__bases__
    rebased = _rebase(inner, new)
    name = cls.__name__.removesuffix(inner.__name__) + rebased.__name__
    return type(name, (*mixins, rebased), dict(cls.__dict__))


@functools.cache
def derive(mixin: type, base: type) -> type:
    """A subclass of `base` with `mixin` in front, whose instances pickle.

    It keeps the name of `base`, by which sharding policies and transformers find modules.
    """

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new, (mixin, base), self.__getstate__()

    return type(base.__name__, (mixin, base), {"__reduce_ex__": __reduce_ex__})


def _new(mixin: type, base: type) -> Any:
    return object.__new__(derive(mixin, base))
