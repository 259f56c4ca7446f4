"""The three GEMMs of a grouped linear layer. One autograd function serves every recipe.

A weighted output is never saved. Backward multiplies the unweighted gradient by the weights, and
the dot product of that with the input is the factor's gradient. The factors then go onto the
input's gradient, and onto the input for the weights' gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8train.formats.grouped import GROUP_ROWS, GroupedTensor, Groups
from fp8train.kernels import grouped_dispatch
from fp8train.kernels.interface import GroupedEpilogue
from fp8train.kernels.reference.grouped_gemms import finish
from fp8train.kernels.routing import Rows
from fp8train.modules.function import Gemm, Gemms, check_gradient, data_of, note_backward
from fp8train.modules.grouped_operands import activation, padded_rows
from fp8train.modules.operands import Matrix, Operand
from fp8train.modules.partial_backward import caster_for_pass, wanted_gradients
from fp8train.scaling.grouped_caster import GroupedCaster, is_flipped


class GroupedCall(NamedTuple):
    """What one call fixes for its own backward. Only quantized GEMMs need casters."""

    gemms: Gemms
    input_caster: GroupedCaster | None
    grad_caster: GroupedCaster | None
    training: bool
    dtype: torch.dtype
    out_features: int
    gated: bool = False  # what is multiplied is SwiGLU of the two halves of the input


class GroupedFunction(torch.autograd.Function):
    """`(x @ weight[g].T + bias[g]) * factors` for each padded row of each group `g`.

    `source` says how `x` is gathered, and `result` how the rows are summed. With `factors`, one
    per padded row, or with a gate, `x` is padded and `result` is not. The values come from the
    operands. If `qx` holds no transpose, backward makes one from `x`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        factors: Tensor | None,
        qx: Operand,
        qw: Operand,
        source: Rows,
        result: Rows,
        call: GroupedCall,
    ) -> Tensor:
        late = weight is not None and weight.requires_grad and qx.restorer is None
        keeps_x = call.gated or factors is not None or late
        ctx.save_for_backward(
            *(x if keeps_x else None, None if factors is None else bias, factors),
            *(*source.groups, source.places, result.groups.sources),
            *(*qx.saved, *qw.saved),
        )
        ctx.restorers, ctx.split, ctx.call = (qx.restorer, qw.restorer), len(qx.saved), call
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (x, weight, bias)]
        ctx.in_features = x.shape[1] // 2 if call.gated else x.shape[1]
        ctx.flipped = weight is not None and is_flipped(weight)
        epilogue = _epilogue(call.out_features, bias, call.dtype, result, factors)
        return _multiply(call.gemms.forward, qx.matrix, qw.matrix, source.groups, epilogue, call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_gradient(grad)
        x, bias, factors, starts, owners, sources, places, targets, *saved = ctx.saved_tensors
        source = Rows(Groups(starts, owners, sources), places)
        groups = Groups(starts, owners, targets)
        call, (x_restorer, w_restorer) = ctx.call, ctx.restorers
        gemms, (x_dtype, w_dtype, b_dtype) = call.gemms, ctx.dtypes
        need_x, need_w, need_b, need_factors = wanted_gradients(ctx)[:4]
        through = w_restorer is not None and (need_x or need_factors)
        g, g_t = _cast_gradient(ctx, grad, groups, through, need_w)

        grad_x = grad_w = grad_b = grad_factors = None
        if g is not None:
            w_t = w_restorer.restore(saved[ctx.split :], data_of(g))
            # A token's several rows pass through memory before their sum, in the narrower type.
            dtype = call.dtype if places is not None and places.shape[1] > 1 else x_dtype
            epilogue = _epilogue(ctx.in_features, None, dtype, source, None)
            grad_x = _multiply(gemms.grad_input, g, w_t, groups, epilogue, call).to(x_dtype)
            if call.gated or factors is not None:
                grad_x, grad_factors = grouped_dispatch.expert_backward(
                    grad_x, x, call.gated, factors, gemms.grad_input.backend
                )
                if need_factors and bias is not None:
                    grad_factors = grad_factors + _dots_with_bias(grad, bias, groups)
        if g_t is not None:
            if x_restorer is None:
                x_t = _transposed_input(x, factors, source.groups, call, data_of(g_t))
            else:
                x_t = x_restorer.restore(saved[: ctx.split], data_of(g_t))
            # The gradient lies in memory as its weight does.
            pair = (x_t, g_t) if ctx.flipped else (g_t, x_t)
            grad_w = _multiply_within(gemms.grad_weight, *pair, starts, w_dtype, call)
            grad_w = grad_w.mT if ctx.flipped else grad_w
        if need_b:
            backend = gemms.grad_weight.backend
            grad_b = grouped_dispatch.sum_groups(grad, groups, factors, b_dtype, backend)
        grads = (grad_x if need_x else None, grad_w, grad_b, grad_factors if need_factors else None)
        return (*grads, None, None, None, None, None)


def _epilogue(
    cols: int, bias: Tensor | None, dtype: torch.dtype, rows: Rows, factors: Tensor | None
) -> GroupedEpilogue:
    targets = None if rows.places is None else rows.groups.sources
    return GroupedEpilogue(cols, bias, dtype, rows.places, targets, factors)


def _multiply(
    gemm: Gemm, a: Matrix, b: Matrix, groups: Groups, epilogue: GroupedEpilogue, call: GroupedCall
) -> Tensor:
    if gemm.quantized:
        assert isinstance(a, GroupedTensor) and isinstance(b, GroupedTensor)
        return grouped_dispatch.matmul(a, b, gemm.backend, gemm.promote_every, epilogue)
    assert isinstance(a, Tensor) and isinstance(b, Tensor)
    product = torch.ops.fp8train.multiply_rows(a.to(call.dtype), b.to(call.dtype), groups.starts)
    return finish(product, groups, epilogue)


def _multiply_within(
    gemm: Gemm, a: Matrix, b: Matrix, starts: Tensor, out_dtype: torch.dtype, call: GroupedCall
) -> Tensor:
    if gemm.quantized:
        assert isinstance(a, GroupedTensor) and isinstance(b, GroupedTensor)
        return grouped_dispatch.outer(a, b, gemm.backend, gemm.promote_every, out_dtype)
    assert isinstance(a, Tensor) and isinstance(b, Tensor)
    product = torch.ops.fp8train.multiply_within(a.to(call.dtype), b.to(call.dtype), starts)
    return product.to(out_dtype)


def _cast_gradient(
    ctx: Any, grad: Tensor, groups: Groups, need_x: bool, need_w: bool
) -> tuple[Matrix | None, Matrix | None]:
    """The padded gradient for the input's GEMM, and its transpose for the weights'."""
    call: GroupedCall = ctx.call
    rowwise = need_x and call.gemms.grad_input.quantized
    columnwise = need_w and call.gemms.grad_weight.quantized
    g: Matrix | None = None
    g_t: Matrix | None = None
    if (caster := call.grad_caster) is not None:
        possible = ctx.restorers[1] is not None, ctx.needs_input_grad[1]
        casts = rowwise or columnwise
        caster = caster_for_pass(ctx, caster, (need_x, need_w), possible, casts)
        note_backward(caster, call.training, need_w)
        if casts:
            g, g_t, _ = caster.cast_rows(grad, groups, rowwise, columnwise, call.training)
    if need_x != rowwise or need_w != columnwise:
        plain = padded_rows(grad, groups)
        g = plain if need_x != rowwise else g
        g_t = plain.t() if need_w != columnwise else g_t
    return g, g_t


def _transposed_input(
    x: Tensor, factors: Tensor | None, groups: Groups, call: GroupedCall, after: Tensor
) -> Matrix:
    x, producer = activation(x, call.gated, factors)
    if not call.gemms.grad_weight.quantized:
        return padded_rows(x, groups, producer).t()
    assert call.input_caster is not None
    cast = call.input_caster.cast_rows(
        x, groups, False, True, call.training, producer=producer, after=after
    )
    assert cast.columnwise is not None
    return cast.columnwise


def _dots_with_bias(grad: Tensor, bias: Tensor, groups: Groups) -> Tensor:
    """For each padded row, its gradient times its group's bias."""
    dots = grad @ bias.to(grad.dtype).t()
    picked = dots[groups.sources.clamp(min=0), groups.owners.repeat_interleave(GROUP_ROWS)]
    return picked.masked_fill(groups.sources < 0, 0)
