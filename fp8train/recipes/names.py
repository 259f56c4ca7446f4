"""Recipes by name, as arguments and config files give them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fp8train.recipes.base import Recipe
from fp8train.recipes.blocks import MXFP8, NVFP4, BlockScaling, RowwiseScaling
from fp8train.recipes.per_tensor import CurrentScaling, DelayedScaling

RecipeLike = str | Recipe | Mapping[str, Any]

RECIPES: dict[str, type[Recipe]] = {
    recipe.name: recipe
    for recipe in (DelayedScaling, CurrentScaling, RowwiseScaling, BlockScaling, MXFP8, NVFP4)
}


def resolve(recipe: RecipeLike) -> Recipe:
    """The `Recipe` for a recipe, its name in any letter case, or a mapping of `name` and fields.

    Raises:
        ValueError: The name or a field is unknown, or a value is invalid.
        TypeError: `recipe` is a class, not an instance.
    """
    if isinstance(recipe, Recipe) and hasattr(recipe, "name"):
        return recipe
    if isinstance(recipe, type) and issubclass(recipe, Recipe):
        raise TypeError(f"recipe must be an instance: write {recipe.__name__}()")
    fields = dict(recipe) if isinstance(recipe, Mapping) else {"name": recipe}
    name = fields.pop("name", DelayedScaling.name)
    kind = RECIPES.get(name.strip().lower()) if isinstance(name, str) else None
    if kind is None:
        raise ValueError(f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}")
    known = [field.name for field in dataclasses.fields(kind)]
    for field in fields:
        if field not in known:
            raise ValueError(
                f"recipe {kind.name!r} has no field {field!r}; choose from {', '.join(known)}"
            )
    return kind(**fields)


def portable(recipe: Recipe) -> RecipeLike:
    """What `resolve` turns back into `recipe`. For our own recipes it names no class."""
    ours = RECIPES.get(recipe.name) is type(recipe)
    return {"name": recipe.name, **vars(recipe)} if ours else recipe
