"""Recipes with one scale per tensor."""

from dataclasses import dataclass

from fp8train.formats import Scheme
from fp8train.recipes.base import Accumulation, History


@dataclass(frozen=True, kw_only=True)
class PerTensor(Accumulation):
    """The fields of a recipe with one scale per tensor.

    Args:
        formats: "hybrid" (E5M2 gradients, E4M3 otherwise) or "e4m3".
    """

    formats: str = "hybrid"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_choice("formats", ("hybrid", "e4m3"))

    def scheme(self, role: str) -> Scheme:
        return Scheme("tensor", "e5m2" if role == "grad" and self.formats == "hybrid" else "e4m3")


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(History, PerTensor):
    """The "delayed" recipe: one scale per tensor, from earlier steps.

    It is the default. A cast reads its input once, and scales advance after each optimizer step.

    Its fields are described by its bases: `History`, `PerTensor`, `Accumulation` and `Recipe`.

    Example:
        >>> from fp8train import Fp8Linear
        >>> from fp8train.recipes import DelayedScaling
        >>> layer = Fp8Linear(64, 32, recipe=DelayedScaling(margin=2, history_length=64))
        >>> layer.recipe.margin
        2
    """

    name = "delayed"


@dataclass(frozen=True, kw_only=True)
class CurrentScaling(PerTensor):
    """The "current" recipe: one scale per tensor, from the tensor itself.

    It keeps no history, and a cast reads its input twice.

    Its fields are described by its bases: `PerTensor`, `Accumulation` and `Recipe`.

    Example:
        >>> from fp8train.recipes import CurrentScaling
        >>> CurrentScaling().scheme("grad").dtype
        torch.float8_e5m2
        >>> CurrentScaling(formats="e4m3").scheme("grad").dtype
        torch.float8_e4m3fn
    """

    name = "current"
