"""The training side of each case: a converted model, and what a server should hold of it."""

import dataclasses
from fnmatch import fnmatch

import torch
import torch.nn.functional as F
from torch import nn

import fp8train
from fp8train import checkpoint
from serving_tests import models

RECIPES = ("delayed", "current", "rowwise", "blockwise", "mxfp8", "nvfp4")


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    recipe: str
    format: str = "compressed-tensors"
    options: dict = dataclasses.field(default_factory=dict)  # of `convert`
    plain: tuple[str, ...] = ()  # converted layers that a server must get in high precision
    served_as: str | None = None  # the `recipe` of `export` and `iter_weights`
    label: str = ""

    def __str__(self):
        format = self.format.removeprefix("compressed-tensors")
        return "-".join(filter(None, (self.model, self.recipe, self.served_as, format, self.label)))


class Trainer:
    """A model that has taken a step, so that its recipes have a history."""

    def __init__(self, case, home):
        self.case, self.home = case, home
        self.model = models.pretrained(case.model, home / "base")
        self.converted = fp8train.convert(self.model, case.recipe, **case.options).converted
        self.input_amax = {}  # by weight
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Linear) or name.endswith(".experts"):
                module.register_forward_pre_hook(lambda m, args, n=name: self._watch(n, m, *args))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=2e-3)
        self.step()

    def step(self):
        self.model.train()(**models.batch(self.model)).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def export(self, name="served"):
        folder = self.home / name
        checkpoint.export(self.model, folder, format=self.case.format, recipe=self.case.served_as)
        return folder

    def weights(self):
        case = self.case
        return checkpoint.iter_weights(self.model, format=case.format, recipe=case.served_as)

    def recipe(self, key):
        """The recipe in which a server should hold this weight, or None for bf16."""
        name = key.removesuffix(".weight")
        if self.case.format == "bf16" or any(fnmatch(name, p) for p in self.case.plain):
            return None
        return (self.case.served_as or self.converted[name]) if name in self.converted else None

    @torch.no_grad()
    def _watch(self, name, module, x, *routing):
        inputs = {"weight": x}
        if routing:
            inner = []
            for expert, matrix in enumerate(module.gate_up_proj):
                gate, up = F.linear(x[(routing[0] == expert).any(1)], matrix).chunk(2, -1)
                inner.append(F.silu(gate) * up)
            inputs = {"gate_up_proj": x, "down_proj": torch.cat(inner)}
        for weight, value in inputs.items():
            key = f"{name}.{weight}"
            self.input_amax[key] = max(self.input_amax.get(key, 0), float(value.abs().max()))
