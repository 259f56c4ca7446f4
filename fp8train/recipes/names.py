"""Recipes by name, as arguments and config files give them."""

import dataclasses
import inspect
import sys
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

    LightningCLI's mapping of `class_path` and `init_args` serves too.

    Raises:
        ValueError: The name or a field is unknown, or a value is invalid.
        TypeError: `recipe` is a class, not an instance.
    """
    if isinstance(recipe, Recipe) and hasattr(recipe, "name"):
        return recipe
    if isinstance(recipe, type) and issubclass(recipe, Recipe):
        raise TypeError(f"recipe must be an instance: write {recipe.__name__}()")
    fields = dict(recipe) if isinstance(recipe, Mapping) else {"name": recipe}
    if "class_path" in fields:
        kind, fields = _class_and_arguments(fields)
    else:
        kind = _class_named(fields.pop("name", DelayedScaling.name))
    known = [field.name for field in dataclasses.fields(kind)]
    for field in fields:
        if field not in known:
            raise ValueError(
                f"recipe {kind.name!r} has no field {field!r}; choose from {', '.join(known)}"
            )
    return kind(**fields)


def _class_named(name: object) -> type[Recipe]:
    kind = RECIPES.get(name.strip().lower()) or _class_at(name) if isinstance(name, str) else None
    if kind is None:
        raise ValueError(f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}")
    return kind


def _class_at(path: str) -> type[Recipe] | None:
    """Nothing is imported, since the path may come from a file."""
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module or "fp8train.recipes"), "__dict__", {}).get(name)
    is_recipe = isinstance(found, type) and issubclass(found, Recipe) and hasattr(found, "name")
    return found if is_recipe and not inspect.isabstract(found) else None


def _class_and_arguments(spec: dict[str, Any]) -> tuple[type[Recipe], dict[str, Any]]:
    path, arguments = spec.pop("class_path"), spec.pop("init_args", None)
    if spec or not isinstance(arguments, Mapping | None):
        got = spec or arguments
        raise ValueError(f"with class_path, fields go in the mapping init_args, got {got!r}")
    if (kind := _class_at(str(path))) is None:
        ours = ", ".join(one.__name__ for one in RECIPES.values())
        raise ValueError(
            f"class_path {path!r} is no imported recipe class; fp8train.recipes has {ours}"
        )
    return kind, dict(arguments or {})


def portable(recipe: Recipe) -> RecipeLike:
    """What `resolve` turns back into `recipe`. For our own recipes it names no class."""
    ours = RECIPES.get(recipe.name) is type(recipe)
    return {"name": recipe.name, **vars(recipe)} if ours else recipe
