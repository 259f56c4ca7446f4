"""Quantized matrix products and scale layouts, on any backend."""

from fp8train.kernels.gemm import matmul, scaled_mm
from fp8train.kernels.layout import swizzle_scales, unswizzle_scales

__all__ = ["matmul", "scaled_mm", "swizzle_scales", "unswizzle_scales"]
