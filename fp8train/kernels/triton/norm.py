"""The row statistics of RMSNorm and LayerNorm, and their backward pass.

Sums along rows take 4 rows per program, 512 columns at a time. The gradient kernel walks down
strips of 128 columns, as a first cast pass does, and leaves partial sums for weight and bias.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.scheme import ceil_div
from fp8train.kernels.triton import guard
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import load_tile, store_column_sums, store_tile
from fp8train.kernels.triton.numerics import divide
from fp8train.kernels.triton.runtime import target_of

SUM_ROWS, SUM_COLS = tl.constexpr(4), tl.constexpr(512)
ROWS, COLS = tl.constexpr(32), tl.constexpr(128)


@triton.jit(do_not_specialize=["rows"])
def norm_moments(
    x: tl.tensor, mean: tl.tensor, rstd: tl.tensor, rows: tl.tensor, cols: tl.tensor, eps: tl.tensor
) -> None:
    r = tl.program_id(0) * SUM_ROWS + tl.arange(0, SUM_ROWS)
    center = tl.zeros([SUM_ROWS], tl.float32)
    if mean is not None:
        total = tl.zeros([SUM_ROWS, SUM_COLS], tl.float32)
        for left in range(0, cols, SUM_COLS):
            total += load_tile(x, cols, 1, r, left + tl.arange(0, SUM_COLS), rows, cols)
        center = tl.sum(total, 1) / cols
        tl.store(mean + r, center, r < rows)
    squares = tl.zeros([SUM_ROWS, SUM_COLS], tl.float32)
    for left in range(0, cols, SUM_COLS):
        c = left + tl.arange(0, SUM_COLS)
        tile = load_tile(x, cols, 1, r, c, rows, cols) - center[:, None]
        squares += tl.where((c < cols)[None, :], tile * tile, 0.0)
    tl.store(rstd + r, divide(1.0, tl.sqrt_rn(tl.sum(squares, 1) / cols + eps)), r < rows)


@triton.jit
def _terms(
    inputs: tl.tuple, r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From `(grad, x, mean, rstd, weight)`: the gradient, it times the weight, the normalized x."""
    grad = load_tile(inputs[0], cols, 1, r, c, rows, cols)
    unit = load_tile(inputs[1], cols, 1, r, c, rows, cols)
    if inputs[2] is not None:
        unit -= tl.load(inputs[2] + r, r < rows, other=0.0)[:, None]
    unit *= tl.load(inputs[3] + r, r < rows, other=0.0)[:, None]
    weighted = grad
    if inputs[4] is not None:
        weighted *= tl.load(inputs[4] + c, c < cols, other=0.0).to(tl.float32)[None, :]
    return grad, weighted, unit


@triton.jit(do_not_specialize=["rows"])
def norm_projections(inputs: tl.tuple, means: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> None:
    """Per row, the weighted gradient's mean along the normalized x, and its plain mean."""
    r = tl.program_id(0) * SUM_ROWS + tl.arange(0, SUM_ROWS)
    along = tl.zeros([SUM_ROWS, SUM_COLS], tl.float32)
    plain = tl.zeros([SUM_ROWS, SUM_COLS], tl.float32)
    for left in range(0, cols, SUM_COLS):
        _, weighted, unit = _terms(inputs, r, left + tl.arange(0, SUM_COLS), rows, cols)
        along += weighted * unit
        plain += weighted
    tl.store(means + r, tl.sum(along, 1) / cols, r < rows)
    if inputs[2] is not None:
        tl.store(means + rows + r, tl.sum(plain, 1) / cols, r < rows)


@triton.jit(do_not_specialize=["rows"])
def norm_gradients(
    inputs: tl.tuple,
    means: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    grad_x: tl.tensor,
    sums: tl.tensor,
) -> None:
    c = tl.program_id(0) * COLS + tl.arange(0, COLS)
    for_weight, for_bias = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
    for top in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        r = top + tl.arange(0, ROWS)
        grad, weighted, unit = _terms(inputs, r, c, rows, cols)
        for_weight += grad * unit
        for_bias += grad
        result = weighted - unit * tl.load(means + r, r < rows, other=0.0)[:, None]
        if inputs[2] is not None:
            result -= tl.load(means + rows + r, r < rows, other=0.0)[:, None]
        result *= tl.load(inputs[3] + r, r < rows, other=0.0)[:, None]
        store_tile(grad_x, result, r, c, rows, cols)
    store_column_sums(sums, for_weight, 2 * tl.program_id(1), c, cols)
    store_column_sums(sums, for_bias, 2 * tl.program_id(1) + 1, c, cols)


def row_moments(x: Tensor, eps: float, center: bool) -> tuple[Tensor | None, Tensor]:
    rows, cols = x.shape
    rstd = x.new_empty((rows,), dtype=torch.float32)
    mean = torch.empty_like(rstd) if center else None
    grid = (ceil_div(rows, SUM_ROWS.value),)
    launch(norm_moments, grid, x, (x.contiguous(), mean, rstd, rows, cols, float(eps)))
    return mean, rstd


def norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, cols = x.shape
    inputs = tuple(None if t is None else t.contiguous() for t in (grad, x, mean, rstd, weight))
    shared = (inputs, rstd.new_empty((2, rows)), rows, cols)
    launch(norm_projections, (ceil_div(rows, SUM_ROWS.value),), x, shared)
    strips, groups, _ = guard.grids(rows, cols, ROWS.value, COLS.value, target_of(x))
    grad_x, sums = x.new_empty((rows, cols)), rstd.new_empty((groups, 2, cols))
    grid = (strips, groups)
    launch(norm_gradients, grid, x, (*shared, grad_x, sums), warps=8)
    return grad_x, sums.sum(0)
