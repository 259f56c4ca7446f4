"""Changing a module's class in place, so that its parameters, ties and hooks all survive."""

import functools
import types

from torch import nn

# What `fully_shard`, `replicate` and `parametrize` put before the name of the class they extend.
_PREFIXES = ("FSDP", "Replicate", "DDP", "Parametrized")
# accelerate keeps the bound forward in the second, and leaves it in the first on removing a hook.
_FORWARDS = ("forward", "_old_forward")


def own_class(module: nn.Module) -> type:
    """The class that the module was built as, beneath those that FSDP2 and parametrize add."""
    cls = type(module)
    while _is_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def set_own_class(module: nn.Module, new: type) -> None:
    bound = [name for name in _FORWARDS if _is_class_forward(module, module.__dict__.get(name))]
    module.__class__ = _rebase(type(module), new)
    for name in bound:
        module.__dict__[name] = types.MethodType(type(module).forward, module)


def forward_is_replaced(module: nn.Module) -> bool:
    """Whether calling the module may run something other than the forward of its class."""
    name = "_old_forward" if "_old_forward" in module.__dict__ else "forward"
    return name in module.__dict__ and not _is_class_forward(module, module.__dict__[name])


def _is_class_forward(module: nn.Module, method: object) -> bool:
    return (
        isinstance(method, types.MethodType)
        and method.__self__ is module
        and method.__func__ is type(module).forward
    )


def _is_wrapper(cls: type) -> bool:
    inner = cls.__bases__[-1].__name__
    return any(cls.__name__ == prefix + inner for prefix in _PREFIXES)


def _rebase(cls: type, new: type) -> type:
    if not _is_wrapper(cls):
        return new
    inner = _rebase(cls.__bases__[-1], new)
    # A parametrized class belongs to one module. The others are shared, which lets compiled code
    # serve block after block.
    return (_wrap if "Parametrized" in cls.__name__ else _wrap_once)(cls, inner)


def _wrap(cls: type, inner: type) -> type:
    *mixins, old = cls.__bases__
    name = cls.__name__.removesuffix(old.__name__) + inner.__name__
    return type(name, (*mixins, inner), dict(cls.__dict__))


_wrap_once = functools.cache(_wrap)
