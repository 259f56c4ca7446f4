"""The fields that recipes share, and the questions that a layer asks of one."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from fp8train.formats import Scheme
from fp8train.kernels.bounds import PROMOTION_DEPTH

ROLES = ("input", "weight", "grad")
GEMMS = ("forward", "grad_input", "grad_weight")


def _refuse_change(recipe: "Recipe", field: str, value: object) -> None:
    """A frozen dataclass's `__setattr__`, except that a field may be given the value it has.

    Before Lightning logs hyperparameters, it writes each field of a dataclass back to a copy.
    """
    if field in recipe.__dataclass_fields__:
        own = getattr(recipe, field)
        allowed = type(value) is type(own) and value == own
    else:  # as in any subclass of a frozen dataclass that is not itself decorated
        allowed = "__dataclass_fields__" not in vars(type(recipe))
    if not allowed:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {field!r}")
    object.__setattr__(recipe, field, value)


# Abstract, since LightningCLI takes no subclass in place of a concrete dataclass.
@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """How a layer quantizes the operands of its three GEMMs: the base of all recipes.

    The GEMMs are "forward", "grad_input" and "grad_weight"; their operands are the "input", the
    "weight" and the "grad" of the output. Recipes are frozen, and their fields are keyword-only.
    Wherever one is taken, so is its name, or a mapping of `name` and fields.

    Args:
        high_precision: The GEMMs that stay unquantized.
        recompute_weight: Quantize the weight again in backward, in place of saving a byte per
            parameter. None does so under FSDP only.
        cache_weight: Quantize the weight once per optimizer step, for gradient accumulation in
            eager mode.
        fp8_all_gather: Let FSDP2 gather the weight already quantized, where its scheme allows.

    Raises:
        ValueError: A field has a value that it cannot take.

    Attributes:
        name: What configs and files call the recipe. Each subclass sets it.

    Example:
        >>> from fp8train.recipes import MXFP8, Recipe
        >>> recipe = MXFP8(high_precision=["grad_weight"])
        >>> isinstance(recipe, Recipe), recipe.name, recipe.high_precision
        (True, 'mxfp8', ('grad_weight',))
    """

    name: ClassVar[str]

    high_precision: Collection[str] = ()
    recompute_weight: bool | None = None
    cache_weight: bool = False
    fp8_all_gather: bool = False

    def __post_init__(self) -> None:
        # Here, since `dataclass` gives each subclass its own, and refuses one in the class body.
        if type(self).__setattr__ is not _refuse_change:
            type(self).__setattr__ = _refuse_change  # type: ignore[method-assign, assignment]
        self._set_gemms("high_precision")
        for field in dataclasses.fields(self):
            if field.type is bool and not isinstance(getattr(self, field.name), bool):
                raise self._invalid(field.name, "true or false")
        if not isinstance(self.recompute_weight, bool | None):
            raise self._invalid("recompute_weight", "true, false or None")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A file's fields are checked as arguments are.

        A user's `__post_init__` may change fields or take arguments, so it must not run again.
        """
        vars(self).update(state)
        if type(self).__post_init__.__module__.startswith("fp8train."):
            self.__post_init__()
        else:
            Recipe.__post_init__(self)

    @abstractmethod
    def scheme(self, role: str) -> Scheme:
        """The `Scheme` that quantizes the operand `role`: "input", "weight" or "grad"."""

    def columnwise_scheme(self, role: str) -> Scheme:
        """The `Scheme` that quantizes the transpose of the operand `role`, for backward."""
        return self.scheme(role)

    def accumulates_fast(self, gemm: str) -> bool:
        """Whether the GEMM named `gemm` never promotes its partial sums to fp32."""
        return False

    def promotion_interval(self, gemm: str) -> int:
        """The most terms that `gemm` sums before it promotes them to fp32; 0 for no limit."""
        return 0 if self.accumulates_fast(gemm) else PROMOTION_DEPTH

    @property
    def delay(self) -> "History | None":
        """The fields of delayed scaling, or None if each tensor is scaled from its own values."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """The name and fields as JSON values. A function is given by its name only."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for key, value in values.items():
            if callable(value):
                values[key] = getattr(value, "__qualname__", type(value).__qualname__)
            elif isinstance(value, tuple):
                values[key] = list(value)
        return {"name": self.name, **values}

    def _invalid(self, field: str, expected: str) -> ValueError:
        got = getattr(self, field)
        return ValueError(f"{type(self).__name__}: {field} must be {expected}, got {got!r}")

    def _set_choice(self, field: str, choices: tuple[str, ...], also: str = "") -> None:
        value = getattr(self, field)
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise self._invalid(field, " or ".join(map(repr, choices)) + also)
        object.__setattr__(self, field, value.strip().lower())

    def _set_gemms(self, field: str) -> None:
        value = getattr(self, field)
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, Collection) or not all(name in GEMMS for name in names):
            raise self._invalid(field, f"a list of GEMMs out of {', '.join(GEMMS)}")
        object.__setattr__(self, field, tuple(gemm for gemm in GEMMS if gemm in names))


@dataclass(frozen=True, kw_only=True)
class Accumulation(Recipe):
    """How far sums run in the tensor cores' short accumulator, on Ada and Hopper.

    Args:
        fast_accum: The GEMMs whose partial sums are never promoted to fp32.
        promote_every: The other GEMMs promote after this many terms, a multiple of 128. A longer
            interval is faster and less exact.
    """

    fast_accum: Collection[str] = ("forward",)
    promote_every: int = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_gemms("fast_accum")
        interval = self.promote_every
        if type(interval) is not int or not 0 < interval < 2**31 or interval % PROMOTION_DEPTH:
            raise self._invalid("promote_every", f"a positive multiple of {PROMOTION_DEPTH}")

    def accumulates_fast(self, gemm: str) -> bool:
        return gemm in self.fast_accum

    def promotion_interval(self, gemm: str) -> int:
        return 0 if self.accumulates_fast(gemm) else self.promote_every


@dataclass(frozen=True, kw_only=True)
class History(Recipe):
    """The fields of delayed scaling, which takes a tensor's scale from earlier steps.

    Args:
        margin: The amax (largest magnitude) maps to the format's largest value over
            `2 ** margin`. From 0 to 16.
        history_length: The number of steps whose amaxes are kept.
        amax_rule: Picks the amax from those: "max", "most_recent", or a function of the history
            (newest first, with zeros where there is none yet).
        guard: Cast a tensor again with its own scale if it would clip, or peak too low.
        guard_window: How many times below the format's largest value a tensor may peak. With
            `guard`, it must exceed `2 ** margin`.
    """

    margin: int = 1
    history_length: int = 16
    amax_rule: str | Callable[[Tensor], Tensor] = "max"
    guard: bool = True
    guard_window: float = 16.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.margin) is not int or not 0 <= self.margin <= 16:
            raise self._invalid("margin", "an integer from 0 to 16")
        if type(self.history_length) is not int or self.history_length < 1:
            raise self._invalid("history_length", "an integer of 1 or more")
        if not callable(self.amax_rule):
            self._set_choice("amax_rule", ("max", "most_recent"), " or a function")
        least = 2**self.margin if self.guard else 1
        if type(self.guard_window) not in (int, float) or not least < self.guard_window < math.inf:
            raise self._invalid("guard_window", f"a finite number above {least} at this margin")
        object.__setattr__(self, "guard_window", float(self.guard_window))

    @property
    def delay(self) -> "History | None":
        return self
