"""Small mixtures of experts, their data, and the ways to spread their experts over ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.tensor import Shard, distribute_tensor

import fp8train
from fp8train.modules.grouped import GroupedLinear
from tests.experts_support import HIDDEN, WIDTH, experts_of, routed


class Mixture(nn.Module):
    """transformers' experts with given routing, so that a test says which of them are idle."""

    def __init__(self, kind="swiglu"):
        super().__init__()
        self.experts = experts_of(kind)

    def forward(self, inputs):
        x, ids, weights = inputs
        return self.experts(x.detach().requires_grad_(), ids, weights)


def tokens(step, rank):
    """Expert 1 is idle on all ranks, and expert 3 on all but the first."""
    x, ids, weights, targets = routed(24, seed=10 * step + rank)
    return (x, ids.masked_fill((ids == 3) & (rank > 0), 0), weights), targets


def own_tokens(step):
    return tokens(step, dist.get_rank())


class Grouped(nn.Module):
    """Two grouped layers, on rows that are sorted by group."""

    def __init__(self, groups):
        super().__init__()
        torch.manual_seed(0)
        self.up = GroupedLinear(groups, HIDDEN, WIDTH, bias=True)
        self.down = GroupedLinear(groups, WIDTH, HIDDEN)

    def forward(self, x, counts):
        return self.down(self.up(x, counts).relu(), counts)


def grouped(groups, recipe="delayed"):
    model = Grouped(groups)
    fp8train.convert(model, recipe)
    return model


def shard_groups(model, over, placements=None):
    """As torchtitan does it: the parameters become DTensors, and nothing else changes."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            shards = distribute_tensor(parameter, over, placements or [Shard(0)] * over.ndim)
            setattr(module, name, nn.Parameter(shards))
    return model


def rows(step, groups, held=None):
    """The rows, counts and output gradient of the groups in `held`, or of all.

    Group 1 is idle. The rows of the last are a thousand times as large as the others.
    """
    data = torch.randn(2, groups, 16, HIDDEN, generator=torch.Generator().manual_seed(step))
    data[0, -1] *= 1000
    held = range(groups) if held is None else held
    counts = [0 if group == 1 else 3 + group + step for group in held]
    pieces = [data[:, group, :count] for group, count in zip(held, counts, strict=True)]
    x, grad = torch.cat(pieces, dim=1)
    return x, torch.tensor(counts), grad


def received(x):
    """`x` as an all-to-all hands it over: wrapped, and not yet waited for."""
    sizes = [len(x) * (rank == dist.get_rank()) for rank in range(dist.get_world_size())]
    return all_to_all_single_autograd(x, sizes, sizes, dist.group.WORLD)
