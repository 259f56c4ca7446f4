"""The three GEMMs of a linear layer. One autograd function serves every recipe."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch

from fp8train.formats import QuantizedTensor
from fp8train.kernels import dispatch
from fp8train.kernels.interface import Cast, Epilogue, as_matrix, with_leading
from fp8train.modules.operands import Matrix, Operand
from fp8train.modules.partial_backward import caster_for_pass, wanted_gradients
from fp8train.recipes.base import GEMMS, Recipe
from fp8train.scaling.caster import Caster


class Gemm(NamedTuple):
    """How one of the three products runs."""

    quantized: bool
    promote_every: int
    backend: str

    def run(
        self,
        a: Matrix,
        b: Matrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        out_dtype: torch.dtype,
        leading: Sequence[int] | None = None,
    ) -> Tensor:
        """`a @ b.T + bias`. `dtype` is what a high-precision product computes in."""
        if not self.quantized:
            assert isinstance(a, Tensor) and isinstance(b, Tensor)
            a, b = as_matrix(a).to(dtype), as_matrix(b).to(dtype).t()
            out = a @ b if bias is None else torch.addmm(bias.to(dtype), a, b)
            # torch 2.11 compiles an autograd function to zero gradients if its last step returns
            # the tensor that it was given, as a `to` with nothing to do would.
            return with_leading(out if out.dtype == out_dtype else out.to(out_dtype), leading)
        assert isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor)
        epilogue = Epilogue(bias, None, None, out_dtype, leading)
        return dispatch.matmul(a, b, self.backend, self.promote_every, epilogue)


class Gemms(NamedTuple):
    forward: Gemm
    grad_input: Gemm
    grad_weight: Gemm

    @staticmethod
    def of(recipe: Recipe, backend: str) -> "Gemms":
        plain, interval = recipe.high_precision, recipe.promotion_interval
        return Gemms(*(Gemm(name not in plain, interval(name), backend) for name in GEMMS))


class Call(NamedTuple):
    """What one call fixes for its own backward."""

    gemms: Gemms
    grad_caster: Caster
    training: bool
    dtype: torch.dtype


class LinearFunction(torch.autograd.Function):
    """`x @ weight.T + bias`. The values come from the operands; `x` and `weight` get gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        qx: Operand,
        qw: Operand,
        call: Call,
    ) -> Tensor:
        ctx.save_for_backward(*qx.saved, *qw.saved)
        ctx.restorers, ctx.split = (qx.restorer, qw.restorer), len(qx.saved)
        ctx.call, ctx.dtypes = call, (x.dtype, weight.dtype, None if bias is None else bias.dtype)
        return call.gemms.forward.run(
            qx.matrix, qw.matrix, bias, call.dtype, call.dtype, x.shape[:-1]
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_gradient(grad)
        call, saved, (x_dtype, w_dtype, b_dtype) = ctx.call, ctx.saved_tensors, ctx.dtypes
        (x_restorer, w_restorer), gemms = ctx.restorers, call.gemms
        wanted, possible = wanted_gradients(ctx), (w_restorer is not None, x_restorer is not None)
        need_x, need_w = possible[0] and wanted[0], possible[1] and wanted[1]
        rowwise = need_x and gemms.grad_input.quantized
        columnwise = need_w and gemms.grad_weight.quantized
        casts, bias = rowwise or columnwise, b_dtype if wanted[2] else None
        caster = caster_for_pass(ctx, call.grad_caster, (need_x, need_w), possible, casts)
        note_backward(caster, call.training, need_w)
        if casts:
            qg = caster.cast(grad, rowwise, columnwise, call.training, column_sum=bias)
        else:
            qg = Cast(None, None, _column_sum(grad, bias) if bias else None)

        grad_x = grad_w = None
        if need_x:
            g = grad if qg.rowwise is None else qg.rowwise
            w_t = w_restorer.restore(saved[ctx.split :], data_of(g))
            grad_x = gemms.grad_input.run(g, w_t, None, call.dtype, x_dtype, grad.shape[:-1])
        if need_w:
            g_t = as_matrix(grad).t() if qg.columnwise is None else qg.columnwise
            x_t = x_restorer.restore(saved[: ctx.split], data_of(g_t))
            grad_w = gemms.grad_weight.run(g_t, x_t, None, call.dtype, w_dtype)
        return grad_x, grad_w, qg.column_sum, None, None, None


def data_of(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.data


def _column_sum(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return as_matrix(grad).contiguous().sum(0, dtype=torch.float32).to(dtype)


def note_backward(grad_caster: Caster, training: bool, need_w: bool) -> None:
    """Warn of training that leaves delayed scales standing still."""
    if not training:
        if need_w and grad_caster.slot is not None:
            _warn_of_eval_mode()
    elif not torch.compiler.is_compiling():
        grad_caster.note_backward()


def _warn_of_eval_mode() -> None:
    """Runs as Python, once, even when the backward pass is being traced."""
    _warn_once()


# What `torch.compiler.assume_constant_result` sets, without importing the compiler.
_warn_of_eval_mode._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "A layer with delayed scaling got a weight gradient in eval mode, where it scales from "
        "each tensor and keeps no history. Call model.train() before training; from_pretrained "
        "leaves a model in eval mode.",
        stacklevel=2,
    )


def check_gradient(grad: Tensor) -> None:
    """Refuse the kinds of backward pass that FP8 modules do not have."""
    if torch.compiler.is_compiling():
        return
    if torch.is_grad_enabled():
        raise RuntimeError(
            "FP8 layers have no second derivative, so create_graph=True cannot pass through "
            "them; exclude these layers from conversion"
        )
    if _functorch.is_legacy_batchedtensor(grad) or _functorch.is_batchedtensor(grad):
        raise RuntimeError(
            "FP8 layers take no batched gradients, as vmap, is_grads_batched=True and "
            "vectorize=True make them; pass one gradient at a time"
        )
