"""The bytes of a model's weights, gradients and optimizer state, from shapes and dtypes alone."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8train.distributed.fsdp_internals import is_managed
from fp8train.dtensors import is_dtensor, local_part
from fp8train.optim.state import state_bytes


class StateSize(NamedTuple):
    """What this rank holds. A tied parameter counts once, and a frozen one has only its values."""

    adamw: int
    fp8_adamw: int


def state_size(model: nn.Module, cast_to: torch.dtype | None = None) -> StateSize:
    """With `cast_to`, as it would be after `model.to(cast_to)`."""
    adamw = fp8_adamw = 0
    for tensor in (*model.parameters(), *model.buffers()):
        if nn.parameter.is_lazy(tensor):
            continue
        dtype = cast_to if cast_to and tensor.is_floating_point() else tensor.dtype
        shape, held = _shape_and_elements_held(tensor)
        values = held * dtype.itemsize
        if tensor.requires_grad and held:
            adamw += 4 * values
            fp8_adamw += 2 * values + state_bytes(shape, dtype) * held // math.prod(shape)
        else:
            adamw, fp8_adamw = adamw + values, fp8_adamw + values
    return StateSize(adamw, fp8_adamw)


def is_sharded(model: nn.Module) -> bool:
    split = any(is_dtensor(one) or hasattr(one, "ds_tensor") for one in model.parameters())
    return split or any(map(is_managed, model.modules()))


def _shape_and_elements_held(tensor: Any) -> tuple[torch.Size, int]:
    if hasattr(tensor, "ds_tensor"):  # DeepSpeed ZeRO-3 empties the parameter
        return tensor.ds_shape, tensor.ds_tensor.numel()
    return tensor.shape, local_part(tensor).numel()
