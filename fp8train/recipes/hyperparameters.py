"""Lets a recipe be written wherever a trainer writes hyperparameters: YAML and checkpoints."""

import torch
import yaml

from fp8train.recipes.base import Recipe
from fp8train.recipes.names import RECIPES


def register() -> None:
    yaml.add_multi_representer(Recipe, _represent)
    # A `weights_only` load may build these: they hold only values, which they check.
    torch.serialization.add_safe_globals(list(RECIPES.values()))


def _represent(dumper: yaml.Dumper, recipe: Recipe) -> yaml.Node:
    """A plain mapping that `resolve` takes. Lightning cannot read back an object's tag."""
    kind, fields = type(recipe), recipe.to_dict()
    if kind not in RECIPES.values():  # its name would give another class
        del fields["name"]
        fields = {"class_path": f"{kind.__module__}.{kind.__qualname__}", "init_args": fields}
    return dumper.represent_dict(fields)
