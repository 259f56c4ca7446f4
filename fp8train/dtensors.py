"""Ranks, and DTensors without their module, which is slow to import."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def world_size(group: "dist.ProcessGroup | None" = None) -> int:
    """The number of ranks in `group`; 1 outside a distributed run."""
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def compute_device(tensor: Any) -> torch.device:
    """The tensor's device or, for a shard that is offloaded to the CPU, that of its mesh."""
    if is_dtensor(tensor) and tensor.device.type == "cpu":
        kind = tensor.device_mesh.device_type
        if kind != "cpu":
            return torch.device(kind, torch.get_device_module(kind).current_device())
    return tensor.device


def on_mesh_device(tensor: Any) -> Any:
    """NCCL refuses the CPU tensors that an offloaded shard would hand it."""
    return tensor.to(compute_device(tensor))


def gathered(tensor: Any) -> Tensor:
    """The whole of a DTensor, which takes a collective, or the tensor itself."""
    return on_mesh_device(tensor).full_tensor() if is_dtensor(tensor) else tensor
