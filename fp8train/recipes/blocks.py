"""Recipes with a scale per row or per block."""

import dataclasses
from dataclasses import dataclass

from fp8train.formats import Scheme
from fp8train.recipes.base import Accumulation, History, Recipe


@dataclass(frozen=True, kw_only=True)
class RowwiseScaling(Accumulation):
    """E4M3 with one scale per row along each GEMM's reduction."""

    name = "rowwise"

    power_of_two: bool = True

    def scheme(self, role: str) -> Scheme:
        return Scheme("row", power_of_two=self.power_of_two)


@dataclass(frozen=True, kw_only=True)
class BlockScaling(Recipe):
    """E4M3 with fp32 scales: 128×128 blocks for weights, 1×128 for inputs and gradients."""

    name = "blockwise"

    power_of_two: bool = True

    def scheme(self, role: str) -> Scheme:
        block_rows = 128 if role == "weight" else 1
        return Scheme("block", block_rows=block_rows, power_of_two=self.power_of_two)


@dataclass(frozen=True, kw_only=True)
class MXFP8(Recipe):
    """E4M3 with one swizzled E8M0 scale per 32 elements."""

    name = "mxfp8"

    def scheme(self, role: str) -> Scheme:
        return Scheme("mxfp8")


@dataclass(frozen=True, kw_only=True)
class NVFP4(History):
    """E2M1 with one swizzled E4M3 scale per 16 elements, under one global fp32 scale.

    `square_weight_blocks` gives weights 16×16 blocks, so that forward and backward see the same
    values. `stochastic_rounding` applies to gradients, and `hadamard` rotates both operands of the
    weight-gradient GEMM. `global_scaling` is "delayed", with the fields of `DelayedScaling`, or
    "current".
    """

    name = "nvfp4"

    square_weight_blocks: bool = True
    stochastic_rounding: bool = True
    hadamard: bool = True
    global_scaling: str = "delayed"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_choice("global_scaling", ("delayed", "current"))

    def scheme(self, role: str) -> Scheme:
        return Scheme(
            "nvfp4",
            "e2m1",
            block_rows=16 if role == "weight" and self.square_weight_blocks else 1,
            stochastic=role == "grad" and self.stochastic_rounding,
        )

    def columnwise_scheme(self, role: str) -> Scheme:
        return dataclasses.replace(self.scheme(role), hadamard=self.hadamard and role != "weight")

    @property
    def delay(self) -> History | None:
        return self if self.global_scaling == "delayed" else None
