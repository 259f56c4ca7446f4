"""Keeping scale state on the device where its layer computes.

`fully_shard`, CPU offloading and `load_state_dict(assign=True)` move weights without telling the
layer, so its state catches up in `attach` or on the next call. Traced code never moves it: the
move would be part of the graph, and the layer would be left holding the graph's tensors.
"""

from typing import TYPE_CHECKING, Any

import torch

from fp8train.modules import parallel, stepping

if TYPE_CHECKING:
    from fp8train.modules.linear import Fp8Linear


def compute_device(tensor: Any) -> torch.device:
    """The tensor's device or, for a shard that is offloaded to the CPU, that of its mesh."""
    if parallel.is_dtensor(tensor) and tensor.device.type == "cpu":
        kind = tensor.device_mesh.device_type
        if kind != "cpu":
            return torch.device(kind, torch.get_device_module(kind).current_device())
    return tensor.device


def move_before_tracing(device: torch.device) -> None:
    """Move the state of every layer that computes on `device` there.

    The compiler runs this as plain Python, before it reads any state. It covers all layers since
    blocks that are compiled one by one share a graph only if their state is already in place.
    """
    for layer in stepping.tracked():
        if any(caster.device != device for caster in layer._casters.values()) and (
            layer._device() == device or _is_offloaded_by_fsdp1(layer)
        ):
            layer._move_state(device)


# What `torch.compiler.assume_constant_result` sets, without importing the compiler.
move_before_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_offloaded_by_fsdp1(layer: "Fp8Linear") -> bool:
    """Such a layer's weight does not say where it computes."""
    return (
        "_is_fsdp_managed_module" in layer.__dict__
        and layer._device().type == "cpu"
        and not any(parallel.is_dtensor(parameter) for parameter in layer.parameters())
    )


@torch._disable_dynamo
def move_scale_state_outside_the_graph(layer: "Fp8Linear", device: torch.device) -> None:
    """For a layer whose weight reaches `device` only within the traced code. Breaks the graph."""
    layer._move_state(device)
