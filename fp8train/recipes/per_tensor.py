"""Recipes with one scale per tensor."""

from dataclasses import dataclass

from fp8train.formats import Scheme
from fp8train.recipes.base import Accumulation, History


@dataclass(frozen=True, kw_only=True)
class PerTensor(Accumulation):
    """`formats` is "hybrid" (E5M2 gradients, E4M3 otherwise) or "e4m3"."""

    formats: str = "hybrid"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_choice("formats", ("hybrid", "e4m3"))

    def scheme(self, role: str) -> Scheme:
        return Scheme("tensor", "e5m2" if role == "grad" and self.formats == "hybrid" else "e4m3")


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(History, PerTensor):
    """One scale per tensor, from earlier steps, so that a cast reads its input once."""

    name = "delayed"


@dataclass(frozen=True, kw_only=True)
class CurrentScaling(PerTensor):
    """One scale per tensor, from the tensor itself."""

    name = "current"
