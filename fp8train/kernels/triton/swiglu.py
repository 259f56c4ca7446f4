"""Both gradients of `silu(gate) * up` from one read of its inputs, in 8×256 tiles."""

import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.scheme import ceil_div
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import load_tile, store_tile

ROWS, COLS = tl.constexpr(8), tl.constexpr(256)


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
    sigmoid = tl.sigmoid(x)
    store_tile(grad_gate, g * y * sigmoid * (1.0 + x * (1.0 - sigmoid)), r, c, rows, cols)
    store_tile(grad_up, g * x * sigmoid, r, c, rows, cols)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    rows, cols = gate.shape
    outputs = gate.new_empty((rows, cols)), up.new_empty((rows, cols))
    grid = (ceil_div(rows, ROWS.value) * ceil_div(cols, COLS.value),)
    inputs = ((tensor, *tensor.stride()) for tensor in (grad, gate, up))
    launch(swiglu_gradients, grid, grad, (*inputs, *outputs, rows, cols))
    return outputs
