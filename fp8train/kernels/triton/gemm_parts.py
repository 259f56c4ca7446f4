"""Device functions that all GEMMs share: operand loads, a step's sum and the epilogue.

Operands are K-major. Each of them, and the output, is a TMA descriptor or a plain pointer.
`gemm_tiles` says what `groups` and a `tile` are.
"""

import triton
import triton.language as tl

from fp8train.kernels.triton.gemm_tiles import OUTER, SCATTERED
from fp8train.kernels.triton.memory import store_tile
from fp8train.kernels.triton.numerics import divide, finite_magnitude, to_fp8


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
    left: tl.tensor = 0,
) -> tl.tensor:
    """A `[HEIGHT, BLOCK_K]` tile, zero past `K`. A descriptor comes without a stride.

    `k` and `K` count from column `left`.
    """
    if stride is None:
        tile = source.load([top, left + k])
    else:
        # Rows past the end repeat earlier ones, which spares a mask; their results are dropped.
        r, c = (top + tl.arange(0, HEIGHT)) % rows, k + tl.arange(0, BLOCK_K)
        pointers = source + left + r.to(tl.int64)[:, None] * stride + c[None, :]
        tile = tl.load(pointers, (c < K)[None, :], other=0.0)
    return tile


@triton.jit
def accumulate(
    x: tl.tensor, y: tl.tensor, acc: tl.tensor, PROMOTE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """`acc + x @ y.T`. With `PROMOTE` the sum is taken in fp32."""
    if PROMOTE and ARCH == 90:
        acc = tl.dot(x, y.T, acc, max_num_imprecise_acc=x.shape[1])
    elif PROMOTE and ARCH == 89:
        # Here the argument only stops the compiler from folding the sum into the dot.
        acc += tl.dot(x, y.T, max_num_imprecise_acc=x.shape[1])
    else:
        # Fast, or a GPU whose accumulator is wide enough as it is.
        acc = tl.dot(x, y.T, acc)
    return acc


@triton.jit
def _factors(
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    groups: tl.tuple,
    group: tl.tensor,
    r: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    SCALING: tl.constexpr,
) -> tl.tensor:
    """The product of the scales that follow the sum, for rows `r` and columns `c`."""
    A_ROWS: tl.constexpr = SCALING == "row,row" or SCALING == "row,tensor"
    B_ROWS: tl.constexpr = SCALING == "row,row" or SCALING == "tensor,row"
    if groups is not None:
        if len(groups) == OUTER:
            a_scale += group * M if A_ROWS else group
            b_scale += group * N if B_ROWS else group
        else:
            a_scale += 0 if A_ROWS else group
            b_scale += group * tl.maximum(groups[2], N) if B_ROWS else group
    down = tl.load(a_scale + r, r < M, other=0.0)[:, None] if A_ROWS else tl.load(a_scale)
    if SCALING == "gains":
        down = divide(1.0, down)
    across = tl.load(b_scale + c, c < N, other=0.0)[None, :] if B_ROWS else tl.load(b_scale)
    if SCALING == "gains":
        across = divide(1.0, across)
    if groups is not None and len(groups) == OUTER:
        # An empty group's sums are zeros, and stay so whatever its scales are.
        filled = tl.load(groups[0] + group) < tl.load(groups[0] + group + 1)
        down, across = tl.where(filled, down, 0.0), tl.where(filled, across, 0.0)
    return down * across


@triton.jit
def finish_tile(
    acc: tl.tensor,
    out: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    extras: tl.tuple,
    groups: tl.tuple,
    tile: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    SCALING: tl.constexpr,
    TMA_STORE: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """`extras` is the bias, `amax_out` and `scale_result`, each of them possibly None."""
    top, left, group = tile
    r, c = top + tl.arange(0, acc.shape[0]), left + tl.arange(0, acc.shape[1])
    if SCALING != "none":
        acc *= _factors(a_scale, b_scale, groups, group, r, c, M, N, SCALING)
    if extras[0] is not None:
        acc += tl.load(extras[0] + group * N + c, c < N, other=0.0).to(tl.float32)[None, :]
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
    if groups is not None and len(groups) == OUTER:
        if TMA_STORE:
            out.store([group, top, left], result.reshape(1, acc.shape[0], acc.shape[1]))
        else:
            store_tile(out + group.to(tl.int64) * M * N, result, r, c, M, N)
    elif groups is not None and len(groups) == SCATTERED:
        targets = tl.load(groups[4] + r)
        mask = (targets >= 0)[:, None] & (c < N)[None, :]
        tl.store(out + targets.to(tl.int64)[:, None] * N + c[None, :], result, mask)
    elif TMA_STORE:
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
    groups: tl.tuple,
    tile: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    SCALING: tl.constexpr,
    TMA_STORE: tl.constexpr,
    VIA_FP16: tl.constexpr,
) -> None:
    """Scale, add the bias and store, in two halves: that frees shared memory for one more stage."""
    HALF: tl.constexpr = acc.shape[1] // 2
    first, second = acc.reshape(acc.shape[0], 2, HALF).permute(0, 2, 1).split()
    finish_tile(
        first, out, a_scale, b_scale, extras, groups, tile, M, N, SCALING, TMA_STORE, VIA_FP16
    )
    tile = (tile[0], tile[1] + HALF, tile[2])
    finish_tile(
        second, out, a_scale, b_scale, extras, groups, tile, M, N, SCALING, TMA_STORE, VIA_FP16
    )
