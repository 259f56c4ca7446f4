"""Choosing the GEMM kernel for two operands, and laying out its launch."""

from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8train.formats import QuantizedTensor
from fp8train.formats.scheme import ceil_div, round_up
from fp8train.formats.swizzle import tile_counts
from fp8train.kernels.interface import Epilogue, block_scale_stride
from fp8train.kernels.triton import tiles
from fp8train.kernels.triton.decode import to_bf16
from fp8train.kernels.triton.gemm_blockwise import gemm_blockwise
from fp8train.kernels.triton.gemm_dense import gemm_dense
from fp8train.kernels.triton.gemm_microscaled import gemm_microscaled
from fp8train.kernels.triton.runtime import Target, launch, target_of


def matmul(a: QuantizedTensor, b: QuantizedTensor, fast_accum: bool, epilogue: Epilogue) -> Tensor:
    bias, amax_out, scale_result, out_dtype = epilogue
    out = a.data.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype)
    extras = (None if bias is None else bias.contiguous(), amax_out, scale_result)
    target, kind = target_of(out), a.scheme.kind
    if kind == "tensor" or kind == "row":
        scaling = f"{kind},{b.scheme.kind}"
        operands = (a.data, a.scales.contiguous(), b.data, b.scales.contiguous())
        family = "fast" if fast_accum else "promoted"
        _walk(gemm_dense, family, target, operands, out, extras, scaling, not fast_accum)
    elif kind == "block":
        operands = (_aligned(a.data), a.scales, _aligned(b.data), b.scales)
        squares = (a.scheme.block_rows > 1, b.scheme.block_rows > 1)
        _walk(gemm_blockwise, "blockwise", target, operands, out, extras, *squares)
    elif target.arch >= 100:
        _microscaled(a, b, target, out, extras)
    else:
        decoded = (to_bf16(a), a.global_gain, to_bf16(b), b.global_gain)
        _walk(gemm_dense, "bf16", target, decoded, out, extras, _global_scaling(a), False)
    return out


def _walk(
    kernel: Any,
    family: str,
    target: Target,
    operands: tuple[Any, ...],
    out: Tensor,
    extras: tuple[Tensor | None, ...],
    *constants: Any,
) -> None:
    """Launch a kernel that reads its operands through TMA where it can, else through pointers."""
    a, a_scales, b, b_scales = operands
    a, b = _k_major(a), _k_major(b)
    (rows, cols), depth = out.shape, a.shape[1]
    tma = _suits_tma(a) and _suits_tma(b)
    if target.arch < 90:
        # Wide loads through pointers need what TMA needs, and a whole number of them along K.
        family, tma = family if tma and depth % 16 == 0 else "unaligned", False
    elif not tma:
        family = "unaligned"
    tile, count = tiles.choose(target, family, tma, rows, cols, out.element_size())
    if family == "blockwise":
        a_square, b_square = constants
        a_scales = _block_scales(a_scales, tile.m if tma and not a_square else 0)
        b_scales = _block_scales(b_scales, tile.n if tma and not b_square else 0)
        constants = (tile.stages, *constants)
    tma_store = tma and _suits_tma(out)
    if tma:
        first = (_descriptor(a, [tile.m, tile.k]), None, a_scales)
        second = (_descriptor(b, [tile.n, tile.k]), None, b_scales)
    else:
        first, second = (a, a.stride(0), a_scales), (b, b.stride(0), b_scales)
    launch(
        kernel,
        (min(count, target.processors * tile.resident) if tma else count,),
        out,
        *first,
        *second,
        _descriptor(out, [tile.m, tile.n // 2]) if tma_store else out,
        *(extras, rows, cols, None if tma else depth, ceil_div(depth, tile.k)),
        *(tile.m, tile.n, tile.k, tma_store, target.arch, *constants),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )


def _microscaled(
    a: QuantizedTensor, b: QuantizedTensor, target: Target, out: Tensor, extras: tuple[Any, ...]
) -> None:
    scheme, (rows, cols) = a.scheme, out.shape
    tile, count = tiles.choose(target, scheme.kind, True, rows, cols, out.element_size())
    scale_tiles = tile.k // scheme.row_bytes(4 * scheme.block_cols)
    operands: list[Any] = []
    for q, height in ((a, tile.m), (b, tile.n)):
        down, across = tile_counts(*scheme.scale_shape(*q.shape))
        # A TMA box is at most 256 long, so each 512-byte tile is described as two halves.
        scales = _aligned(q.scales).view(1, down, across, 2, 256)
        operands += [
            _descriptor(_aligned(q.data), [height, tile.k]),
            _descriptor(scales, [1, height // 128, scale_tiles, 2, 256]),
            q.global_gain,
        ]
    tma_store = _suits_tma(out)
    launch(
        gemm_microscaled,
        (count,),
        out,
        *operands,
        _descriptor(out, [tile.m, tile.n // 2]) if tma_store else out,
        *(extras, rows, cols, ceil_div(a.data.shape[1], tile.k)),
        *(tile.m, tile.n, tile.k, tma_store, scheme.element, _global_scaling(a), scale_tiles),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )


def _global_scaling(q: QuantizedTensor) -> str:
    return "none" if q.global_gain is None else "gains"


def _descriptor(tensor: Tensor, block: list[int]) -> TensorDescriptor:
    """Skips the constructor's checks, which cost more than the launch and which we have made."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.base, descriptor.block_shape = tensor, block
    descriptor.shape, descriptor.strides = tensor.shape, tensor.stride()
    return descriptor


def _suits_tma(matrix: Tensor) -> bool:
    stride, step = matrix.stride()
    aligned = (matrix.data_ptr() | stride * matrix.element_size()) % 16 == 0
    return aligned and step == 1 and stride >= matrix.shape[1]


def _k_major(matrix: Tensor) -> Tensor:
    """Tensor cores need K contiguous. A copy, where one is needed, gets rows that suit TMA."""
    if matrix.stride(1) == 1 or matrix.shape[1] == 1:
        return matrix
    rows, cols = matrix.shape
    return matrix.new_empty((rows, round_up(cols, 16)))[:, :cols].copy_(matrix)


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _block_scales(scales: Tensor, tma_height: int) -> Tensor | TensorDescriptor:
    """Offloading hooks may hand saved scales back in another layout than they were made in."""
    strides = (1, block_scale_stride(len(scales)))
    if scales.stride() != strides or scales.data_ptr() % 16:
        scales = scales.new_empty_strided(scales.shape, strides).copy_(scales)
    return _descriptor(scales.t(), [1, tma_height]) if tma_height else scales
