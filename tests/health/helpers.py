"""A small model, a training loop and a reader of health files."""

import json

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8train import Fp8NormLinear, Fp8SwiGLU, convert


class Block(nn.Module):
    """A fused norm, a group that shares its input, and a fused activation."""

    def __init__(self, recipe, reentrant=None):
        super().__init__()
        self.inner = nn.Sequential(
            Fp8NormLinear(24, 24, norm="layer", recipe=recipe), Fp8SwiGLU(24, 40, recipe=recipe)
        )
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            return x + self.inner(x)
        return x + checkpoint(self.inner, x, use_reentrant=self.reentrant)


def blocks(recipe, reentrant=None, depth=1):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(recipe, reentrant) for _ in range(depth)))


def mlp(recipe="delayed", **options):
    """Its linear layers are "0", "2" and "4"."""
    torch.manual_seed(0)
    layers = (nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 24))
    model = nn.Sequential(*layers)
    convert(model, recipe, **options)
    return model


def train(model, watcher, steps, batch=lambda step: torch.randn(20, 24), microbatches=1):
    """What `watcher.step` returned at each step."""
    optimizer, summaries = torch.optim.SGD(model.parameters(), lr=0.01), []
    for step in range(1, steps + 1):
        inputs = (batch(step).requires_grad_() for _ in range(microbatches))
        loss = sum(model(x).square().mean() for x in inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if watcher is not None:
            summaries.append(watcher.step(loss=loss))
    return summaries


def by_key(watcher):
    return {(row["layer"], row["operand"], row["copy"]): row for row in watcher.operands}


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
