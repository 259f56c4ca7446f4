"""Sibling layers that are fed the same tensor, and so can cast and save it once."""

import copy
from collections import defaultdict

import torch
from torch import nn

from fp8train.conversion.architectures import fed_together
from fp8train.modules.base import fp8_layers
from fp8train.modules.fused import Fp8SwiGLU
from fp8train.scaling import shared_casts
from fp8train.scaling.scaled_module import named_modules, share_input


def regroup(model: nn.Module) -> list[list[str]]:
    """Declare the groups afresh, since members may have come, gone or changed recipe.

    Returns the names in each group. Its members have equal widths, recipes and backends.
    """
    layers = {name: one for name, one in fp8_layers(model).items() if "input" in one._casters}
    modules, alike = named_modules(model, nn.Module), defaultdict(list)
    for number, (parent, names) in enumerate(fed_together(layers, modules)):
        for name in names:
            layer = layers[name]
            width = layer._weights()[0].shape[-1]
            alike[parent, number, width, layer.recipe, layer.backend].append(name)
    groups = [(key[0], names) for key, names in alike.items() if len(names) > 1]

    intact = set()
    for _, names in groups:
        first, *others = (layers[name]._casters["input"] for name in names)
        if first.members == len(names) and all(other is first for other in others):
            intact.update(names)
    for name, layer in layers.items():
        if name not in intact and (shared := layer._casters["input"]).members > 1:
            with torch.inference_mode(False):
                own = layer._casters["input"] = copy.deepcopy(shared)
            own.members, own.observer = 1, shared.observer

    for module in modules.values():
        shared_casts.stop_watching(module)
    for parent, names in groups:
        share_input([layers[name] for name in names])
        # A container such as ModuleDict is never called; the module above it is.
        while parent and type(modules[parent]).forward is nn.Module.forward:
            parent = parent.rpartition(".")[0]
        if type(modules[parent]) is not Fp8SwiGLU:  # which marks its own calls
            shared_casts.watch_calls(modules[parent])
    return [names for _, names in groups]
