import torch
from torch import nn

from fp8train import Fp8Linear


def pair(inputs, outputs, recipe="delayed", **options):
    """An FP8 layer, and an nn.Linear with the same parameters."""
    layer = Fp8Linear(inputs, outputs, recipe=recipe, **options)
    options.pop("backend", None)
    plain = nn.Linear(inputs, outputs, **options)
    plain.load_state_dict(layer.state_dict())
    return layer, plain


def results(module, x, grad):
    """The output, then the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    out = module(x)
    return [out, *torch.autograd.grad(out, [x, *module.parameters()], grad)]


def saved_tensors(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = call()
    return out, saved


def train(model, steps, optimizer=None, width=32, device="cpu"):
    """Each step's batch depends on its number alone."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for step in steps:
        x = torch.randn(24, width, generator=torch.Generator().manual_seed(step)) * (1 + step % 3)
        optimizer.zero_grad()
        model(x.to(device)).square().mean().backward()
        optimizer.step()
