"""Recipes with a scale per row or per block."""

import dataclasses
from dataclasses import dataclass

from fp8train.formats import Scheme
from fp8train.recipes.base import Accumulation, History, Recipe


@dataclass(frozen=True, kw_only=True)
class RowwiseScaling(Accumulation):
    """The "rowwise" recipe: E4M3 with one fp32 scale per row along each GEMM's reduction.

    Args:
        power_of_two: Round each scale up to a power of two.

    Its bases, `Accumulation` and `Recipe`, describe its other fields.

    Example:
        >>> import torch
        >>> from fp8train import quantize
        >>> from fp8train.recipes import RowwiseScaling
        >>> quantize(torch.randn(8, 64), RowwiseScaling()).compact_scales().shape
        torch.Size([8, 1])
    """

    name = "rowwise"

    power_of_two: bool = True

    def scheme(self, role: str) -> Scheme:
        return Scheme("row", power_of_two=self.power_of_two)


@dataclass(frozen=True, kw_only=True)
class BlockScaling(Recipe):
    """The "blockwise" recipe: E4M3 with one fp32 scale per block.

    Blocks are 128×128 for weights, and 1×128 for inputs and gradients.

    Args:
        power_of_two: Round each scale up to a power of two.

    Its base, `Recipe`, describes its other fields.

    Example:
        >>> import torch
        >>> from fp8train import quantize
        >>> from fp8train.recipes import BlockScaling
        >>> quantize(torch.randn(256, 384), BlockScaling()).compact_scales().shape
        torch.Size([2, 3])
    """

    name = "blockwise"

    power_of_two: bool = True

    def scheme(self, role: str) -> Scheme:
        block_rows = 128 if role == "weight" else 1
        return Scheme("block", block_rows=block_rows, power_of_two=self.power_of_two)


@dataclass(frozen=True, kw_only=True)
class MXFP8(Recipe):
    """The "mxfp8" recipe: E4M3 with one E8M0 (power-of-two) scale per 32 elements.

    It is native on sm_100 and sm_120. Earlier GPUs decode it to bf16 before each GEMM.

    Its base, `Recipe`, describes its fields.

    Example:
        >>> import torch
        >>> from fp8train import quantize
        >>> from fp8train.recipes import MXFP8
        >>> quantize(torch.randn(8, 64), MXFP8()).compact_scales().shape
        torch.Size([8, 2])
    """

    name = "mxfp8"

    def scheme(self, role: str) -> Scheme:
        return Scheme("mxfp8")


@dataclass(frozen=True, kw_only=True)
class NVFP4(History):
    """The "nvfp4" recipe: E2M1 with one E4M3 scale per 16 elements, under one fp32 scale.

    It is native on sm_100 and sm_120. Earlier GPUs decode it to bf16 before each GEMM.

    Args:
        square_weight_blocks: Give weights 16×16 blocks, so that forward and backward see the same
            values.
        stochastic_rounding: Round gradients stochastically.
        hadamard: Rotate both operands of the "grad_weight" GEMM, which spreads outliers.
        global_scaling: Where the fp32 scale comes from: "delayed", by the fields of `History`,
            or "current", from the tensor itself.

    Its bases, `History` and `Recipe`, describe its other fields.

    Example:
        >>> import torch
        >>> from fp8train import quantize
        >>> from fp8train.recipes import NVFP4
        >>> quantize(torch.randn(16, 64), NVFP4(hadamard=False)).compact_scales().shape
        torch.Size([16, 4])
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
