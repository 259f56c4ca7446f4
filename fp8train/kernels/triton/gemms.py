"""Laying out the launch of the GEMM kernel that `choice` has picked."""

import contextvars
import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.scheme import ceil_div, round_up
from fp8train.formats.swizzle import tile_counts
from fp8train.kernels.choice import Choice, choose, describe
from fp8train.kernels.interface import Epilogue, block_scale_stride
from fp8train.kernels.triton.decode import to_bf16
from fp8train.kernels.triton.gemm_blockwise import gemm_blockwise
from fp8train.kernels.triton.gemm_chunked import gemm_chunked
from fp8train.kernels.triton.gemm_dense import gemm_dense
from fp8train.kernels.triton.gemm_microscaled import gemm_microscaled
from fp8train.kernels.triton.gemm_outer import gemm_outer
from fp8train.kernels.triton.gemm_specialized import gemm_specialized
from fp8train.kernels.triton.launching import CACHE_SIZE, Launcher, launch, signature
from fp8train.kernels.triton.runtime import target_of

# Places among the kernels' arguments. `gemm_microscaled` has its scales right after its operands.
_A, _A_SCALES, _B, _B_SCALES, _OUT = 0, 2, 3, 5, 6


class Grouping(NamedTuple):
    """What makes a product a grouped one."""

    out: Tensor
    groups: tuple[Tensor | int, ...]  # as `gemm_tiles` describes it
    number: int
    form: str  # which of those three it is: "rows", "scattered" or "outer"


def matmul(
    a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
) -> Tensor:
    choice = choose(describe(a, b, promote_every, epilogue), target_of(a.data))
    return multiply(a, b, choice, epilogue)


def multiply(
    a: QuantizedTensor,
    b: QuantizedTensor,
    choice: Choice,
    epilogue: Epilogue,
    grouping: Grouping | None = None,
) -> Tensor:
    bias, amax_out, scale_result, out_dtype, leading = epilogue
    rows, cols, kind = a.shape[0], b.shape[0], a.scheme.kind
    if grouping is None:
        out = a.data.new_empty(*((rows,) if leading is None else leading), cols, dtype=out_dtype)
        groups, number, form = None, None, "dense"
    else:
        out, groups, number, form = grouping
        cols = out.shape[-1]
    extras = (None if bias is None else bias.contiguous(), amax_out, scale_result)
    operands: tuple[Any, ...]
    scaling: tuple[Any, ...]
    if kind == "tensor" or kind == "row":
        if grouping is None:
            x, y = (a.data, b.data) if choice.packed else (_k_major(a.data), _k_major(b.data))
        else:
            x, y = _aligned(a.data), _aligned(b.data)
        operands = (x, a.scales.contiguous(), y, b.scales.contiguous())
        scaling = (kind, b.scheme.kind)
    elif choice.family == "bf16":
        operands = (to_bf16(a), a.global_gain, to_bf16(b), b.global_gain)
        scaling = (_global_scaling(a),)
    elif choice.family == "blockwise":
        operands = (_aligned(a.data), _by_step(a.scales), _aligned(b.data), _by_step(b.scales))
        scaling = (a.scheme.block_rows > 1, b.scheme.block_rows > 1)
        if choice.implementation == "specialized":
            _specialized(choice, operands, out, extras, scaling)
            return out
    else:
        _microscaled(a, b, choice, out, extras, groups, number, form)
        return out

    x, x_scales, y, y_scales = operands
    depth = x.shape[1]
    strides = (depth, depth) if choice.packed else (x.stride(0), y.stride(0))
    # The output is fresh, and so aligned. So is whatever TMA reads.
    data = (x.dtype, y.dtype) if choice.tma else signature(x, y)
    specialization = (strides, data, signature(x_scales, y_scales, *extras, groups))
    launcher, sizes = _walk(
        choice, scaling, form, number, rows, depth, cols, out_dtype, specialization
    )
    x_stride, y_stride = (None, None) if choice.tma else strides
    launcher.run(out, (x, x_stride, x_scales, y, y_stride, y_scales, out, extras, groups, *sizes))
    return out


@functools.lru_cache(CACHE_SIZE)
def _walk(
    choice: Choice,
    scaling: tuple[Any, ...],
    form: str,
    number: int | None,
    rows: int,
    depth: int,
    cols: int,
    out_dtype: torch.dtype,
    specialization: object,
) -> tuple[Launcher, tuple[Any, ...]]:
    """The launcher of a kernel that walks its tiles, and its arguments from `number` on.

    It reads through TMA where it can, else through pointers. `specialization` holds whatever else
    Triton compiles for, so that the cache keeps such launches apart.
    """
    (m, n, k, warps, stages, resident), target, tma = choice.tile, choice.target, choice.tma
    boxes = {_A: [m, k], _B: [n, k], **_out_box(choice, form, cols, out_dtype)} if tma else {}
    promote = choice.family in ("promoted", "unaligned") and choice.promote_every > 0
    chunk = choice.promote_every // k if choice.family == "chunked" else 0
    constants: tuple[Any, ...]
    if blockwise := choice.family == "blockwise":
        sides = zip((_A_SCALES, _B_SCALES), (m, n), scaling, strict=True)
        boxes |= {at: [1, height] for at, height, square in sides if tma and not square}
    if form == "outer":
        after, squares = ("none", scaling) if blockwise else (",".join(scaling), (None, None))
        kernel, constants = gemm_outer, (stages, choice.whole, after, promote, chunk, *squares)
    elif blockwise:
        kernel, constants = gemm_blockwise, (stages, *scaling)
    elif chunk:
        kernel, constants = gemm_chunked, (",".join(scaling), chunk)
    else:
        kernel, constants = gemm_dense, (",".join(scaling), promote)
    tiles = _tile_count(choice, form, number, rows, cols)
    programs = min(tiles, target.processors * resident) if tma else tiles
    # Told no budget, ptxas spills in an FP8 epilogue to make room for a second program.
    registers = 255 if out_dtype.itemsize == 1 else None
    reduction = () if form == "outer" else (None if tma else depth, ceil_div(depth, k))
    sizes = (number, rows, cols, *reduction, m, n, k, _OUT in boxes, target.arch)
    return Launcher(kernel, (programs,), warps, stages, registers, boxes), sizes + constants


def _tile_count(choice: Choice, form: str, number: int | None, rows: int, cols: int) -> int:
    """With ragged rows, the most that there can be."""
    each = ceil_div(rows, choice.tile.m) * ceil_div(cols, choice.tile.n)
    return each * number if number and form == "outer" else each


def _out_box(choice: Choice, form: str, cols: int, out_dtype: torch.dtype) -> dict[int, list[int]]:
    """Empty if TMA cannot store the output. A third dimension keeps a tile within its group."""
    if form == "scattered" or cols * out_dtype.itemsize % 16:
        return {}
    m, n = choice.tile[:2]
    return {_OUT: [1] * (form == "outer") + [m, n if choice.whole else n // 2]}


def _specialized(
    choice: Choice, operands: tuple[Tensor, ...], out: Tensor, extras: tuple, squares: tuple
) -> None:
    rows, cols, tile = len(operands[0]), len(operands[2]), choice.tile
    grid = (min(ceil_div(rows, tile.m) * ceil_div(cols, tile.n), choice.target.processors),)
    arguments = (*operands, out, extras, rows, cols, operands[0].shape[1], *squares)
    # Descriptors made on the device need scratch memory. Setting Triton's allocator in a copy of
    # the context leaves the user's own in place.
    context = contextvars.copy_context()
    context.run(triton.set_allocator, lambda size, *_: out.new_empty(size, dtype=torch.uint8))
    context.run(launch, gemm_specialized, grid, out, arguments, tile.warps, tile.stages)


def _microscaled(
    a: QuantizedTensor,
    b: QuantizedTensor,
    choice: Choice,
    out: Tensor,
    extras: tuple,
    groups: tuple | None,
    number: int | None,
    form: str,
) -> None:
    operands: list[Any] = []
    for q in (a, b):
        down, across = tile_counts(*q.scheme.scale_shape(*q.shape))
        # A TMA box is at most 256 long, so each 512-byte tile is described as two halves.
        scales = _aligned(q.scales).view(1, down, across, 2, 256)
        operands += [_aligned(q.data), scales, q.global_gain]
    specialization = (a.shape, signature(*operands, *extras, groups))
    launcher, sizes = _microscaled_plan(
        choice,
        a.scheme.key,
        _global_scaling(a),
        form,
        number,
        *a.data.shape,
        b.shape[0] if groups is None else out.shape[-1],
        out.dtype,
        specialization,
    )
    launcher.run(out, (*operands, out, extras, groups, *sizes))


@functools.lru_cache(CACHE_SIZE)
def _microscaled_plan(
    choice: Choice,
    scheme_key: str,
    scaling: str,
    form: str,
    number: int | None,
    rows: int,
    depth: int,
    cols: int,
    out_dtype: torch.dtype,
    specialization: object,
) -> tuple[Launcher, tuple[Any, ...]]:
    scheme, (m, n, k, warps, stages, _) = Scheme.from_key(scheme_key), choice.tile
    scale_tiles = k // scheme.row_bytes(4 * scheme.block_cols)
    boxes = _out_box(choice, form, cols, out_dtype)
    for at, height in ((_A, m), (_B, n)):
        boxes |= {at: [height, k], at + 1: [1, height // 128, scale_tiles, 2, 256]}
    grid = (_tile_count(choice, form, number, rows, cols),)
    sizes = (number, rows, cols, ceil_div(depth, k), m, n, k, _OUT in boxes)
    constants = (scheme.element, scaling, scale_tiles)
    return Launcher(gemm_microscaled, grid, warps, stages, None, boxes), sizes + constants


def _global_scaling(q: QuantizedTensor) -> str:
    return "none" if q.global_gain is None else "gains"


def _k_major(matrix: Tensor) -> Tensor:
    """The operand with K contiguous, as tensor cores need it."""
    if matrix.stride()[1] == 1 or matrix.shape[1] == 1:
        return matrix
    rows, cols = matrix.shape
    return matrix.new_empty((rows, round_up(cols, 16)))[:, :cols].copy_(matrix)


def _aligned(tensor: Tensor) -> Tensor:
    """`is_contiguous` alone would let a single row have any stride."""
    plain = tensor.is_contiguous() and (tensor.dim() == 1 or tensor.stride(0) == tensor.shape[1])
    if plain and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _by_step(scales: Tensor) -> Tensor:
    """Block scales with one row for each step along K.

    Offloading hooks may hand saved scales back in another layout than they were made in.
    """
    strides = (1, block_scale_stride(len(scales)))
    if scales.stride() != strides or scales.data_ptr() % 16:
        scales = scales.new_empty_strided(scales.shape, strides).copy_(scales)
    return scales.t()
