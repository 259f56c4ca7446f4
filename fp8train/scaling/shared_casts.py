"""Casts that sibling layers share. They live as long as the call of the module that feeds them."""

import threading
from typing import Any

import torch
from torch import nn

from fp8train.pickling import pickled_as

# Handles count from 0. One key on all modules lets their blocks share a compiled graph.
_HOOK_KEY = -8


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: dict[int, dict[Any, Any]] = {}  # by the id of the module; the innermost is last


_calls = _Calls()


def begin_call(module: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        _calls.open.pop(id(module), None)  # a KeyboardInterrupt skips the closing hook
        _calls.open[id(module)] = {}


def end_call(module: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        _calls.open.pop(id(module), None)


def current() -> dict[Any, Any] | None:
    """The casts of the innermost open call, by their casters."""
    return next(reversed(_calls.open.values()), None)


@pickled_as("BeginCall")
class _BeginCall:
    def __call__(self, module: nn.Module, *_: Any) -> None:
        begin_call(module)


@pickled_as("EndCall")
class _EndCall:
    def __call__(self, module: nn.Module, *_: Any) -> None:
        end_call(module)


def watch_calls(module: nn.Module) -> None:
    module._forward_pre_hooks[_HOOK_KEY] = _BeginCall()
    module._forward_hooks[_HOOK_KEY] = _EndCall()
    module._forward_hooks_always_called[_HOOK_KEY] = True


def stop_watching(module: nn.Module) -> None:
    for hooks in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._forward_hooks_always_called,
    ):
        if _HOOK_KEY in hooks:
            del hooks[_HOOK_KEY]
