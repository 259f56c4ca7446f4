"""Recipes: which scheme each operand of a layer's three GEMMs uses."""

from fp8train.recipes import hyperparameters
from fp8train.recipes.base import Recipe
from fp8train.recipes.blocks import MXFP8, NVFP4, BlockScaling, RowwiseScaling
from fp8train.recipes.names import RecipeLike as RecipeLike
from fp8train.recipes.names import resolve as resolve
from fp8train.recipes.per_tensor import CurrentScaling, DelayedScaling

hyperparameters.register()

__all__ = [
    "MXFP8",
    "NVFP4",
    "BlockScaling",
    "CurrentScaling",
    "DelayedScaling",
    "Recipe",
    "RowwiseScaling",
]
