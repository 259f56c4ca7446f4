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
    (a, a_suits), (b, b_suits) = _k_major(a), _k_major(b)
    plan = tiles.plan(
        target, family, a_suits and b_suits, out.shape, a.shape[1], out.element_size()
    )
    tile, grid, tma, tma_store, sizes = plan
    m, n, k, warps, stages, _ = tile
    if family == "blockwise":
        a_square, b_square = constants
        a_scales = _block_scales(a_scales, m if tma and not a_square else 0)
        b_scales = _block_scales(b_scales, n if tma and not b_square else 0)
        constants = (stages, *constants)
    if tma:
        inputs = (_descriptor(a, [m, k]), None, a_scales, _descriptor(b, [n, k]), None, b_scales)
    else:
        inputs = (a, a.stride(0), a_scales, b, b.stride(0), b_scales)  # type: ignore[assignment]
    output = _descriptor(out, [m, n // 2]) if tma_store else out
    # Told no budget, ptxas spills in an FP8 epilogue to make room for a second program.
    registers = 255 if out.element_size() == 1 else None
    arguments = (*inputs, output, extras, *sizes, *constants)
    launch(kernel, grid, out, arguments, warps, stages, registers)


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
    tma_store = cols * out.element_size() % 16 == 0
    arguments = (
        *operands,
        _descriptor(out, [tile.m, tile.n // 2]) if tma_store else out,
        *(extras, rows, cols, ceil_div(a.data.shape[1], tile.k)),
        *(tile.m, tile.n, tile.k, tma_store, scheme.element, _global_scaling(a), scale_tiles),
    )
    launch(gemm_microscaled, (count,), out, arguments, tile.warps, tile.stages)


def _global_scaling(q: QuantizedTensor) -> str:
    return "none" if q.global_gain is None else "gains"


def _descriptor(tensor: Tensor, block: list[int]) -> TensorDescriptor:
    """Skips the constructor's checks, which cost more than the launch and which we have made."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.base, descriptor.block_shape = tensor, block
    descriptor.shape, descriptor.strides = tensor.shape, tensor.stride()
    return descriptor


def _k_major(matrix: Tensor) -> tuple[Tensor, bool]:
    """The operand with K contiguous, as tensor cores need it, and whether TMA can read it."""
    (stride, step), (rows, cols) = matrix.stride(), matrix.shape
    if step != 1 and cols > 1:
        return matrix.new_empty((rows, round_up(cols, 16)))[:, :cols].copy_(matrix), True
    aligned = (matrix.data_ptr() | stride * matrix.element_size()) % 16 == 0
    return matrix, aligned and step == 1 and stride >= cols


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
