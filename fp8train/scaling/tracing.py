"""What scale state needs done in Python, for modules that run as compiled code.

`fully_shard`, CPU offloading and `load_state_dict(assign=True)` move weights without telling the
module, so its state catches up in `attach` or on the next call. Traced code never moves it: the
move would be part of the graph, and the module would be left holding the graph's tensors.
"""

import functools
import weakref

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fp8train.dtensors import is_dtensor
from fp8train.scaling import registry
from fp8train.scaling.scaled_module import ScaledModule

has_compiled = False  # compiled modules run without leaving a trace in Python
_watches: "weakref.WeakKeyDictionary[ScaledModule, RemovableHandle]" = weakref.WeakKeyDictionary()


def before_tracing(device: torch.device) -> None:
    """Move the state of every module that computes on `device` there, and watch its gradients.

    The compiler runs this as plain Python, before it reads any state. It covers all modules since
    blocks that are compiled one by one share a graph only if their state is already in place.
    """
    global has_compiled
    has_compiled = True
    registry.note_change()
    for layer in registry.layers():
        if any(caster.device != device for caster in layer._casters.values()) and (
            layer._device() == device or _is_offloaded_by_fsdp1(layer)
        ):
            layer._move_state(device)
        if layer not in _watches:
            _watch_gradient(layer)


# What `torch.compiler.assume_constant_result` sets, without importing the compiler.
before_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_offloaded_by_fsdp1(layer: ScaledModule) -> bool:
    """Such a module's weight does not say where it computes."""
    return (
        layer._sharding.is_sharded(layer)
        and layer._device().type == "cpu"
        and not any(map(is_dtensor, layer.parameters()))
    )


def _watch_gradient(layer: ScaledModule) -> None:
    """A compiled backward cannot count its passes, but a parameter's hook runs outside it."""
    parameter = next((one for one in layer.parameters() if one.is_leaf and one.requires_grad), None)
    if parameter is not None:
        hook = functools.partial(_note_backward, weakref.ref(layer))
        _watches[layer] = parameter.register_post_accumulate_grad_hook(hook)


def _note_backward(reference: "weakref.ref[ScaledModule]", _: Tensor) -> None:
    if not torch.compiler.is_compiling() and (layer := reference()) is not None and layer.training:
        next(reversed(layer._casters.values())).note_backward()


def stop_watching(layer: ScaledModule) -> None:
    if layer in _watches:
        _watches.pop(layer).remove()


@torch._disable_dynamo
def move_state_outside_the_graph(layer: ScaledModule, device: torch.device) -> None:
    """For a module whose weight reaches `device` only within the traced code. Breaks the graph."""
    layer._move_state(device)
