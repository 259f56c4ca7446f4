"""The model, data, shardings and probes that the distributed tests share."""

import contextlib
import functools
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fp8train
from tests.support import assert_same_state

WIDTH = 32


class Mlp(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden)
        self.up_proj = nn.Linear(width, hidden)
        self.down_proj = nn.Linear(hidden, width)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = Mlp(width, hidden)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    """Seven linear layers, of which `stem` belongs to the root's FSDP unit."""

    def __init__(self, width=WIDTH, hidden=2 * WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(width, width)
        self.blocks = nn.Sequential(Block(width, hidden), Block(width, hidden))

    def forward(self, x):
        return self.blocks(self.stem(x))


def converted(recipe="delayed", *sizes, **options):
    model = Net(*sizes)
    fp8train.convert(model, recipe, **options)
    return model


@functools.cache
def mesh(**sizes):
    sizes = sizes or {"all": dist.get_world_size()}
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def shard(model, over=None, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh() if over is None else over, **options)
    return model


def tensor_parallel(model, over=None, sequence=False):
    """With `sequence`, the stream between the blocks is split along its tokens."""
    plan = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan["mlp.down_proj"] = RowwiseParallel(output_layouts=Shard(1) if sequence else Replicate())
    over = mesh() if over is None else over
    if sequence:
        plan["norm"] = SequenceParallel()
        plan["mlp"] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        parallelize_module(model.stem, over, ColwiseParallel(output_layouts=Shard(1)))
        model.register_forward_hook(
            lambda _, __, out: DTensor.from_local(out, over, [Shard(1)]).full_tensor()
        )
    for block in model.blocks:
        parallelize_module(block, over, plan)
    return model


def deepspeed_on_cpu():
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(dist.get_rank()), WORLD_SIZE="2")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be built from C++
    return deepspeed


def batch(step, part=0, parts=1, width=WIDTH):
    """One of `parts` equal parts of the step's inputs and targets."""
    data = torch.randn(2, 4, 8, width, generator=torch.Generator().manual_seed(step))
    return tuple(data.chunk(parts, dim=1)[part])


def own_batch(step, width=WIDTH):
    return batch(step, dist.get_rank(), dist.get_world_size(), width)


def backward(model, inputs, targets):
    loss = (model(inputs).float() - targets).square().mean()
    loss.backward()
    return loss.item()


def optimizer_for(model, attach=True, group=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    if attach:
        fp8train.attach(model, optimizer, group)
    return optimizer


def train(model, optimizer, steps=range(3), data=own_batch):
    losses = []
    for step in steps:
        losses.append(backward(model, *data(step)))
        optimizer.step()
        optimizer.zero_grad()
    return losses


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}


def snapshot(model):
    """The whole weights and the scale state."""
    weights = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    return {**weights, **fp8train.fp8_state_dict(model)}


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_ranks_agree(model):
    state = fp8train.fp8_state_dict(model)
    for other in from_all_ranks(state):
        assert_same_state(other, state)
    for key, value in state.items():
        assert not key.endswith(".gain") or value.max() > 0, f"{key} never advanced"


def count_all_reduces():
    """Counts ours, and not those of DDP and DTensor, which do not pass through this function."""
    return mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)


@contextlib.contextmanager
def saved_tensors():
    saved = []

    def pack(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved
