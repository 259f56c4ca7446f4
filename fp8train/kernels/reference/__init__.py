"""The reference backend: plain torch on any device. It defines every cast bit for bit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8train.formats import swizzle as _swizzle
from fp8train.kernels.reference.casts import cast as cast
from fp8train.kernels.reference.gemm import matmul as matmul
from fp8train.kernels.reference.grouped_casts import grouped_cast as grouped_cast
from fp8train.kernels.reference.grouped_gemms import grouped_matmul as grouped_matmul
from fp8train.kernels.reference.grouped_gemms import grouped_outer as grouped_outer
from fp8train.kernels.reference.grouped_gemms import sum_groups as sum_groups
from fp8train.kernels.reference.history import update as update
from fp8train.kernels.reference.optimizer import adamw as adamw
from fp8train.kernels.reference.producers import expert_backward as expert_backward
from fp8train.kernels.reference.producers import norm_backward as norm_backward
from fp8train.kernels.reference.producers import row_moments as row_moments
from fp8train.kernels.reference.producers import swiglu_backward as swiglu_backward


def transpose(data: Tensor, cols: int) -> Tensor:
    codes = data.view(torch.uint8)[:, :cols].t()
    return torch.nn.functional.pad(codes, (0, -len(data) % 16)).contiguous().view(data.dtype)


def swizzle(scales: Sequence[Tensor]) -> list[Tensor]:
    return [_swizzle.swizzle(tensor) for tensor in scales]


def unswizzle(flats: Sequence[Tensor], shapes: Sequence[tuple[int, int]]) -> list[Tensor]:
    return [_swizzle.unswizzle(flat, *shape) for flat, shape in zip(flats, shapes, strict=True)]
