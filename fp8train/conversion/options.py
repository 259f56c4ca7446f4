"""The options of a conversion, checked in one place for `convert` and the callbacks."""

from collections.abc import Iterable, Mapping
from typing import Any

from fp8train.kernels import backends
from fp8train.pickling import pickled_as
from fp8train.recipes import RecipeLike, resolve
from fp8train.recipes.names import portable

Patterns = str | Iterable[str] | None


@pickled_as("ConversionOptions")
class ConversionOptions:
    """See `convert`. Patterns become lists, since an iterator would serve only once."""

    def __init__(
        self,
        recipe: RecipeLike = "delayed",
        include: Patterns = None,
        exclude: Patterns = None,
        overrides: Mapping[str, RecipeLike] | None = None,
        min_features: int = 0,
        backend: str = "auto",
        fuse: bool = False,
        tokens: int | None = None,
    ) -> None:
        if not isinstance(overrides, Mapping | None):
            raise TypeError(f"overrides must map patterns to recipes, got {overrides!r}")
        overrides = overrides or {}
        self.recipe = resolve(recipe)
        self.include, self.exclude = listed("include", include), listed("exclude", exclude)
        self.overrides = {
            pattern: resolve(overrides[pattern]) for pattern in listed("overrides", overrides)
        }
        self.min_features = check_count("min_features", min_features, least=0)
        self.backend = backends.check_name(backend)
        self.fuse = check_flag("fuse", fuse)
        self.tokens = None if tokens is None else check_count("tokens", tokens, least=1)

    def __getstate__(self) -> dict[str, Any]:
        overrides = {pattern: portable(recipe) for pattern, recipe in self.overrides.items()}
        return vars(self) | {"recipe": portable(self.recipe), "overrides": overrides}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(ConversionOptions(**state)))


def check_count(name: str, value: object, least: int) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an integer of {least} or more, got {value!r}")
    return value


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, got {value!r}")
    return value


def listed(name: str, patterns: Any) -> list[str]:
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    found = list(patterns) if several else [] if patterns is None else [patterns]
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"{name} takes a glob pattern or a list of them, got {patterns!r}")
    return found
