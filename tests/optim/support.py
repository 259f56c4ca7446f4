"""Seeded parameters and gradients, for optimizers that are compared."""

import torch
from torch import nn

from fp8train.dtensors import is_dtensor
from tests.support import assert_same_state

# Whole groups, ragged ones, stacked experts, a convolution, a long vector, and two small ones.
SHAPES = [(32, 128), (33, 131), (3, 12, 136), (32, 16, 3, 3), (2**16 + 3,), (40,), ()]


def noise(shapes, seed):
    """Values that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(s, generator=generator).bfloat16().half().float() for s in shapes]


def parameters(dtype=torch.bfloat16, shapes=SHAPES, device="cpu"):
    return [nn.Parameter(values.to(device, dtype)) for values in noise(shapes, 1000)]


def members(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def give_gradients(own, step):
    for parameter, grad in zip(own, noise([p.shape for p in own], step), strict=True):
        grad = grad.to(parameter.device, parameter.dtype)
        if is_dtensor(parameter):
            from torch.distributed.tensor import distribute_tensor

            sharding = parameter.device_mesh, parameter.placements
            grad = distribute_tensor(grad, *sharding, src_data_rank=None)
        parameter.grad = grad


def run(optimizer, steps=range(3)):
    for step in steps:
        give_gradients(members(optimizer), step)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    """Every weight and every tensor of the state, whole."""
    found = {}
    for index, parameter in enumerate(members(optimizer)):
        for name, tensor in {"weight": parameter, **optimizer.state.get(parameter, {})}.items():
            whole = tensor.full_tensor() if is_dtensor(tensor) else tensor
            found[index, name] = whole.detach().clone()
    return found


def assert_same_run(got, expected):
    assert_same_state(snapshot(got), snapshot(expected))


def exact_weight(optimizer, parameter):
    """In fp64, with its correction: so many 256ths of a last place, towards larger magnitudes."""
    state = optimizer.state[parameter]
    if "correction" not in state:
        return state.get("master", parameter.detach()).double()
    pattern = parameter.detach().float().view(torch.int32) + 256 * state["correction"].int()
    return pattern.view(torch.float32).double()
