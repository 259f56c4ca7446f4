"""The gradients of the "swiglu" and "expert" producers, from one read in 8×256 tiles."""

import triton
import triton.language as tl
from torch import Tensor, float32

from fp8train.formats.scheme import ceil_div
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import in_fixed_layout, load_tile, store_tile
from fp8train.kernels.triton.numerics import sigmoid, swiglu

ROWS, COLS = tl.constexpr(8), tl.constexpr(256)


@triton.jit
def _gradients(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    share = sigmoid(gate)
    return grad * up * share * (1.0 + gate * (1.0 - share)), grad * gate * share


@triton.jit(do_not_specialize=["rows"])
def swiglu_gradients(
    grad: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> None:
    """Each input is a pointer with its two strides."""
    strips = tl.cdiv(cols, COLS)
    r = tl.program_id(0) // strips * ROWS + tl.arange(0, ROWS)
    c = tl.program_id(0) % strips * COLS + tl.arange(0, COLS)
    g = load_tile(grad[0], grad[1], grad[2], r, c, rows, cols)
    x = load_tile(gate[0], gate[1], gate[2], r, c, rows, cols)
    y = load_tile(up[0], up[1], up[2], r, c, rows, cols)
    for_gate, for_up = _gradients(g, x, y)
    store_tile(grad_gate, for_gate, r, c, rows, cols)
    store_tile(grad_up, for_up, r, c, rows, cols)


@triton.jit(do_not_specialize=["rows"])
def expert_gradients(
    grad: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    grad_x: tl.tensor,
    grad_factors: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    """A program takes whole rows, and so sums them in a fixed order. All is contiguous."""
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    width = 2 * cols if GATED else cols
    if factors is not None:
        factor = tl.load(factors + r, r < rows, other=0.0)[:, None]
    dots = tl.zeros([ROWS, COLS], tl.float32)
    for left in range(0, cols, COLS):
        c = left + tl.arange(0, COLS)
        g = load_tile(grad, cols, 1, r, c, rows, cols)
        tile = load_tile(x, width, 1, r, c, rows, cols)
        scaled = g if factors is None else g * factor
        out = grad_x + r.to(tl.int64)[:, None] * width + c[None, :]
        inside = (r < rows)[:, None] & (c < cols)[None, :]
        if GATED:
            up = load_tile(x + cols, width, 1, r, c, rows, cols)
            scaled, for_up = _gradients(scaled, tile, up)
            tl.store(out + cols, for_up, inside)
            tile = swiglu(tile, up)
        tl.store(out, scaled, inside)
        dots = tl.fma(g, tile, dots)
    tl.store(grad_factors + r, tl.sum(dots, 1), r < rows)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    rows, cols = gate.shape
    outputs = gate.new_empty((rows, cols)), up.new_empty((rows, cols))
    grid = (ceil_div(rows, ROWS.value) * ceil_div(cols, COLS.value),)
    inputs = ((tensor, *tensor.stride()) for tensor in (grad, gate, up))
    launch(swiglu_gradients, grid, grad, (*inputs, *outputs, rows, cols))
    return outputs


def expert_backward(
    grad: Tensor, x: Tensor, gated: bool, factors: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, cols = grad.shape
    outputs = x.new_empty(x.shape), x.new_empty((rows,), dtype=float32)
    arguments = (in_fixed_layout(grad), in_fixed_layout(x), factors, *outputs, rows, cols, gated)
    launch(expert_gradients, (ceil_div(rows, ROWS.value),), x, arguments)
    return outputs
