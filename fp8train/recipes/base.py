"""The fields that recipes share, and the questions that a layer asks of one."""

import dataclasses
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from fp8train.formats import Scheme
from fp8train.kernels.bounds import PROMOTION_DEPTH

ROLES = ("input", "weight", "grad")
GEMMS = ("forward", "grad_input", "grad_weight")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The base of all recipes.

    `high_precision` names the GEMMs that stay unquantized, out of "forward", "grad_input" and
    "grad_weight". `recompute_weight` quantizes the weight again in backward, in place of saving a
    byte per parameter; None does so under FSDP only. `cache_weight` quantizes the weight once per
    optimizer step, for gradient accumulation in eager mode. `fp8_all_gather` lets FSDP2 gather
    the weight already quantized, where its scheme allows.
    """

    name: ClassVar[str]

    high_precision: Collection[str] = ()
    recompute_weight: bool | None = None
    cache_weight: bool = False
    fp8_all_gather: bool = False

    def __post_init__(self) -> None:
        self._set_gemms("high_precision")
        for field in dataclasses.fields(self):
            if field.type is bool and not isinstance(getattr(self, field.name), bool):
                raise self._invalid(field.name, "true or false")
        if not isinstance(self.recompute_weight, bool | None):
            raise self._invalid("recompute_weight", "true, false or None")

    def scheme(self, role: str) -> Scheme:
        """The scheme of the "input", "weight" or "grad" along its rows."""
        raise NotImplementedError

    def columnwise_scheme(self, role: str) -> Scheme:
        """The scheme of that operand's transpose."""
        return self.scheme(role)

    def accumulates_fast(self, gemm: str) -> bool:
        return False

    def promotion_interval(self, gemm: str) -> int:
        """The most terms that this GEMM sums before it promotes them to fp32; 0 for no limit."""
        return 0 if self.accumulates_fast(gemm) else PROMOTION_DEPTH

    @property
    def delay(self) -> "History | None":
        """How tensor-wide gains follow earlier steps; None if each tensor scales from itself."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """The name and fields as JSON values; a callable by its name only."""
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

    `fast_accum` names the GEMMs whose partial sums are never promoted to fp32. The others promote
    after `promote_every` terms, a multiple of 128: a longer interval is faster and less exact.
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
    """The fields of a gain that comes from earlier steps.

    The gain maps an amax to the format's largest value over `2 ** margin`. `amax_rule` picks that
    amax from the last `history_length` steps: "max", "most_recent", or a function of the history
    (newest first, zeros where there is none yet). With `guard`, a tensor is cast again with its
    own gain if it would clip, or peak more than `guard_window` times below the largest value.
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
