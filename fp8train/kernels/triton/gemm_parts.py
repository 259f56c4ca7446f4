"""Device functions that all GEMMs share: the order of tiles, operand loads and the epilogue.

Operands are K-major. Each of them, and the output, is a TMA descriptor or a plain pointer.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.memory import store_tile
from fp8train.kernels.triton.numerics import divide, finite_magnitude, to_fp8

# Tiles run down 8 rows before moving across, so that those in flight share operands in L2.
GROUP = tl.constexpr(8)


@triton.jit
def tile_origin(
    index: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    per_group = GROUP * tl.cdiv(N, BLOCK_N)
    first, within = index // per_group * GROUP, index % per_group
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - first, GROUP)
    return (first + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def load_operand(
    source: tl.tensor,
    stride: tl.tensor,
    top: tl.tensor,
    k: tl.tensor,
    rows: tl.tensor,
    K: tl.tensor,
    HEIGHT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A `[HEIGHT, BLOCK_K]` tile, zero past `K`. A descriptor comes without a stride."""
    if stride is None:
        tile = source.load([top, k])
    else:
        # Rows past the end repeat earlier ones, which spares a mask; their results are dropped.
        r, c = (top + tl.arange(0, HEIGHT)) % rows, k + tl.arange(0, BLOCK_K)
        pointers = source + r.to(tl.int64)[:, None] * stride + c[None, :]
        tile = tl.load(pointers, (c < K)[None, :], other=0.0)
    return tile


@triton.jit
def finish_tile(
    acc: tl.tensor,
    out: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    extras: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    SCALING: tl.constexpr,
    TMA_STORE: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """`extras` is the bias, `amax_out` and `scale_result`, each of them possibly None."""
    r, c = top + tl.arange(0, acc.shape[0]), left + tl.arange(0, acc.shape[1])
    if SCALING == "gains":
        acc *= divide(1.0, tl.load(a_scale)) * divide(1.0, tl.load(b_scale))
    elif SCALING != "none":
        if SCALING == "row,row" or SCALING == "row,tensor":
            down = tl.load(a_scale + r, r < M, other=0.0)[:, None]
        else:
            down = tl.load(a_scale)
        if SCALING == "row,row" or SCALING == "tensor,row":
            across = tl.load(b_scale + c, c < N, other=0.0)[None, :]
        else:
            across = tl.load(b_scale)
        acc *= down * across
    if extras[0] is not None:
        acc += tl.load(extras[0] + c, c < N, other=0.0).to(tl.float32)[None, :]
    if extras[1] is not None:
        amax = tl.max(tl.where((r < M)[:, None] & (c < N)[None, :], finite_magnitude(acc), 0.0))
        amax = tl.maximum(amax, 0.0)  # NaN, if no element was finite
        bits = extras[1].to(tl.pointer_type(tl.int32))
        tl.atomic_max(bits, amax.to(tl.int32, bitcast=True), sem="relaxed")

    dtype: tl.constexpr = out.dtype if TMA_STORE else out.dtype.element_ty
    if dtype.is_fp8():
        result = to_fp8(acc, 1.0 if extras[2] is None else tl.load(extras[2]), dtype, VIA_FP16)
    else:
        result = acc.to(dtype)
    if TMA_STORE:
        out.store([top, left], result)
    else:
        store_tile(out, result, r, c, M, N)


@triton.jit
def epilogue(
    acc: tl.tensor,
    out: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    extras: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    SCALING: tl.constexpr,
    TMA_STORE: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Scale, add the bias and store, in two halves: that frees shared memory for one more stage."""
    HALF: tl.constexpr = acc.shape[1] // 2
    first, second = acc.reshape(acc.shape[0], 2, HALF).permute(0, 2, 1).split()
    finish_tile(first, out, a_scale, b_scale, extras, top, left, M, N, SCALING, TMA_STORE, VIA_FP16)
    left += HALF
    finish_tile(
        second, out, a_scale, b_scale, extras, top, left, M, N, SCALING, TMA_STORE, VIA_FP16
    )
