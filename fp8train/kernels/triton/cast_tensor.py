"""The cast with one scale per tensor, guarded as `guard.py` describes.

A pass reads each 64×128 tile once, through an optional producer, and writes it as FP8 to the
row-major copy and to the transposed one, zero padding included.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, float32

from fp8train.formats import Scheme
from fp8train.kernels.interface import Cast, Delayed, Producer
from fp8train.kernels.targets import Target
from fp8train.kernels.triton import guard
from fp8train.kernels.triton.guard import finish_column_sums, frozen_gain, report_amax, settle_gain
from fp8train.kernels.triton.launching import CACHE_SIZE, Launcher, signature
from fp8train.kernels.triton.memory import load_tile, store_column_sums, store_tile
from fp8train.kernels.triton.numerics import divide, finite_magnitude, swiglu, to_fp8
from fp8train.kernels.triton.runtime import target_of

ROWS, COLS, WARPS = tl.constexpr(64), tl.constexpr(128), 8
_STATE = ["gain", "pending"]


@triton.jit
def _read(
    source: tl.tuple, producer: tl.tuple, r: tl.tensor, c: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    x, row_stride, col_stride, rows, cols = source
    tile = load_tile(x, row_stride, col_stride, r, c, rows, cols)
    if KIND == "swiglu":
        up = load_tile(producer[0], producer[1], producer[2], r, c, rows, cols)
        tile = swiglu(tile, up)
    elif KIND == "norm":
        if producer[0] is not None:
            tile -= tl.load(producer[0] + r, r < rows, other=0.0)[:, None]
        tile *= tl.load(producer[1] + r, r < rows, other=0.0)[:, None]
        if producer[2] is not None:
            tile *= tl.load(producer[2] + c, c < cols, other=0.0).to(tl.float32)[None, :]
        if producer[3] is not None:
            tile += tl.load(producer[3] + c, c < cols, other=0.0).to(tl.float32)[None, :]
        tile = tl.where((r < rows)[:, None] & (c < cols)[None, :], tile, 0.0)
    return tile


@triton.jit
def raise_amax(amax: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """`amax` has one value for each run of adjacent columns that a thread holds."""
    RUNS: tl.constexpr = amax.shape[1]
    return tl.maximum(amax, tl.max(finite_magnitude(tile).reshape(ROWS, RUNS, COLS // RUNS), 2))


@triton.jit
def write_tile(
    tile: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    out_t: tl.tensor,
    r: tl.tensor,
    c: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    VIA_FP16: tl.constexpr,
) -> None:
    if out is not None:
        codes = to_fp8(tile, gain, out.dtype.element_ty, VIA_FP16)
        # ptxas 12 reads a register before writing it if one conversion feeds both stores, which
        # corrupts the transpose. Passing the codes through whole words avoids that.
        codes = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [codes], codes.dtype, True, 4)
        store_tile(out, codes, r, c, rows, tl.cdiv(cols, 16) * 16)
    else:
        codes = to_fp8(tile, gain, out_t.dtype.element_ty, VIA_FP16)
    if out_t is not None:
        store_tile(out_t, tl.trans(codes), c, r, cols, tl.cdiv(rows, 16) * 16)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=_STATE)
def cast_tensor_first(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    producer: tl.tuple,
    out: tl.tensor,
    out_t: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    pending: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    KIND: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    source = (x, row_stride, col_stride, rows, cols)
    c = tl.program_id(0) * COLS + tl.arange(0, COLS)
    if gain is not None:
        frozen = frozen_gain(gain, 0)
    # Both running results have shapes that keep the loop's reductions within each thread.
    RUN: tl.constexpr = 8 if gain is None else 16  # adjacent columns that a thread holds
    amax = tl.zeros([ROWS, COLS // RUN], tl.float32)
    total = tl.zeros([32, COLS], tl.float32)
    for start in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        r = start + tl.arange(0, ROWS)
        tile = _read(source, producer, r, c, KIND)
        amax = raise_amax(amax, tile)
        if sums is not None:
            total += tl.sum(tile.reshape(ROWS // 32, 32, COLS), 0)
        if gain is not None:
            write_tile(tile, frozen, out, out_t, r, c, rows, cols, VIA_FP16)
    report_amax(tl.max(amax), partials, pending, 0)
    store_column_sums(sums, total, tl.program_id(1), c, cols)
    if partials is None:
        tl.store(scale, divide(1.0, frozen), tl.program_id(0) + tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["rows", "groups"], do_not_specialize_on_alignment=_STATE)
def cast_tensor_second(
    x: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    producer: tl.tuple,
    out: tl.tensor,
    out_t: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    pending: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    KIND: tl.constexpr,
    VIA_FP16: tl.constexpr,
    column_sum: tl.tensor,
    groups: tl.tensor,
    floor: tl.tensor,
    LARGEST: tl.constexpr,
) -> None:
    source = (x, row_stride, col_stride, rows, cols)
    strips = tl.cdiv(cols, COLS)
    chosen, recast = settle_gain(partials, groups * strips, gain, pending, floor, LARGEST, 0)
    tl.store(scale, divide(1.0, chosen), tl.program_id(0) == 0)
    finish_column_sums(sums, column_sum, groups, cols)
    if recast:
        for index in range(tl.program_id(0), tl.cdiv(rows, ROWS) * strips, tl.num_programs(0)):
            r = index // strips * ROWS + tl.arange(0, ROWS)
            c = index % strips * COLS + tl.arange(0, COLS)
            write_tile(
                _read(source, producer, r, c, KIND), chosen, out, out_t, r, c, rows, cols, VIA_FP16
            )


class _Plan(NamedTuple):
    first: Launcher
    second: Launcher | None
    partials: int  # amaxes, one for each program of the first pass
    groups: int
    floor: float
    largest: float
    via_fp16: bool


@functools.lru_cache(CACHE_SIZE)
def _plan(
    scheme: str,
    window: float | None,
    target: Target,
    rows: int,
    cols: int,
    dtype: torch.dtype,
    kind: str | None,
    specialization: object,
) -> _Plan:
    """`window` is None without a frozen gain. `specialization` keeps unlike launches apart."""
    strips, groups, programs = guard.grids(rows, cols, ROWS.value, COLS.value, target)
    # Told no budget, ptxas spills from an fp32 tile or a SwiGLU to make room for another program.
    budgeted = dtype is float32 or (kind == "swiglu" and target.arch == 100)
    first = Launcher(cast_tensor_first, (strips, groups), WARPS, 0, 128 if budgeted else None)
    second = None if window == 0 else Launcher(cast_tensor_second, (programs,), WARPS)
    largest = Scheme.from_key(scheme).largest
    floor = largest / window if window else 0.0
    return _Plan(first, second, strips * groups, groups, floor, largest, target.arch == 89)


def cast(x: Tensor, out: Cast, delayed: Delayed | None, producer: Producer | None) -> None:
    """`x` is a matrix, or contiguous."""
    rowwise, columnwise, column_sum = out
    either = rowwise or columnwise
    assert either is not None
    rows, cols = either.shape if rowwise else either.shape[::-1]
    row_stride, col_stride = (cols, 1) if x.is_contiguous() else x.stride()
    gain, pending, window = delayed or (None, None, None)
    inputs, kind = (None, None) if producer is None else (_arguments(producer), producer.kind)
    # The outputs are fresh, and so aligned. The kernels assume no alignment of the state.
    specialization = (
        x.data_ptr() & 15,
        row_stride,
        col_stride,
        inputs and signature(*inputs),
        pending is None,
        rowwise is None,
        columnwise is None,
        None if column_sum is None else column_sum.dtype,
    )
    first, second, partials, groups, floor, largest, via_fp16 = _plan(
        either.scheme.key, window, target_of(x), rows, cols, x.dtype, kind, specialization
    )
    sums = None if column_sum is None else x.new_empty(groups, cols, dtype=float32)
    shared = (
        x,
        row_stride,
        col_stride,
        rows,
        cols,
        inputs,
        rowwise and rowwise.data,
        columnwise and columnwise.data,
        either.scales,
        gain,
        pending,
        second and either.scales.new_empty(partials),
        sums,
        kind,
        via_fp16,
    )
    first.run(x, shared)
    if second is not None:
        second.run(x, (*shared, column_sum, groups, floor, largest))
    else:
        guard.sum_parts(sums, column_sum)


def _arguments(producer: Producer) -> tuple[Tensor | int | None, ...]:
    if producer.kind == "swiglu":
        (up,) = producer.tensors
        assert up is not None
        return up, *up.stride()
    return tuple(None if tensor is None else tensor.contiguous() for tensor in producer.tensors)
