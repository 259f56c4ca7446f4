"""A real device other than the CPU, for machines that have none: torch's lazy backend."""

import functools

import torch

from fp8train.modules.base import fp8_layers


@functools.cache
def second_device():
    from torch._lazy import ts_backend

    ts_backend.init()
    return torch.device("lazy", 0)


def leave_state_behind(model):
    """As after a move of the weights that the layers were not told of."""
    for layer in fp8_layers(model).values():
        layer._move_state(second_device())
    return model


def state_devices(model):
    casters = [caster for layer in fp8_layers(model).values() for caster in layer._casters.values()]
    tensors = [tensor for caster in casters for tensor in caster.state().values()]
    return {holder.device.type for holder in (*casters, *tensors)}
