"""A layer's three GEMMs, each on its own shape and output type, beside cuBLAS and bf16."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fp8train.bench.timing import Row, Shape, baseline, compare
from fp8train.doctor.gemm_checks import quantized
from fp8train.formats import QuantizedTensor
from fp8train.kernels import backends, choice, cublas
from fp8train.kernels.interface import Backend, Epilogue
from fp8train.recipes import Recipe, resolve


def layer_gemms(device_name: str, shape: Shape, recipe_name: str) -> list[Row]:
    """The weight's gradient is timed twice: master weights under autocast take it in fp32."""
    device, recipe = torch.device(device_name), resolve(recipe_name)
    (tokens, inputs, outputs), dtype = shape, baseline(device)[1]
    products = [
        ("forward", (tokens, inputs, outputs), dtype),
        ("grad_input", (tokens, outputs, inputs), dtype),
        *(
            ("grad_weight", (outputs, tokens, inputs), t)
            for t in dict.fromkeys([dtype, torch.float32])
        ),
    ]
    return [_gemm(device, recipe, *product) for product in products]


def dense_operands(
    device: torch.device, recipe: Recipe, gemm: str, shape: Shape
) -> tuple[Tensor, Tensor, QuantizedTensor, QuantizedTensor]:
    """Two random matrices, and their casts."""
    schemes = {
        "forward": (recipe.scheme("input"), recipe.scheme("weight")),
        "grad_input": (recipe.scheme("grad"), recipe.columnwise_scheme("weight")),
        "grad_weight": (recipe.columnwise_scheme("grad"), recipe.columnwise_scheme("input")),
    }[gemm]
    dtype = baseline(device)[1]
    x, w = (torch.randn(rows, shape[1], device=device, dtype=dtype) for rows in shape[::2])
    # Only a transposed copy can be rotated, and the GEMM does not know whether it was.
    first, second = (dataclasses.replace(scheme, hadamard=False) for scheme in schemes)
    return x, w, quantized(x, first, "auto"), quantized(w, second, "auto")


def own_backend(device: torch.device) -> Backend:
    """Named, so that a tuned table cannot put cuBLAS in place of our kernels."""
    return backends.resolve("triton" if device.type == "cuda" else "reference", device)


def teraflops(shape: Shape, seconds: float) -> str:
    return f"{2 * shape[0] * shape[1] * shape[2] / seconds / 1e12:.4g} TFLOPS"


def _gemm(
    device: torch.device, recipe: Recipe, gemm: str, shape: Shape, out_dtype: torch.dtype
) -> Row:
    (plain, dtype), on_gpu, ours = baseline(device), device.type == "cuda", own_backend(device)
    x, w, a, b = dense_operands(device, recipe, gemm, shape)
    arguments = (a, b, recipe.promotion_interval(gemm), Epilogue(out_dtype=out_dtype))
    contenders: dict[str, Callable[[], object]]
    contenders = {"ours": functools.partial(ours.matmul, *arguments), plain: lambda: x @ w.t()}
    notes = [_choices(*arguments) if on_gpu else "emulated"]
    if on_gpu:
        try:
            contenders["_scaled_mm"] = as_torchao_calls_it(a, b, gemm, out_dtype)
        except (RuntimeError, ValueError) as error:
            notes.append(f"no torch._scaled_mm: {str(error).splitlines()[0]}")
    seconds = compare(contenders, device, graphed=True)
    notes.insert(0, teraflops(shape, seconds["ours"]))
    case = f"GEMM {recipe.name} {gemm}{', fp32' * (out_dtype != dtype)}"
    return {"case": case, "shape": shape, "seconds": seconds, "note": "; ".join(notes)}


def as_torchao_calls_it(
    a: QuantizedTensor, b: QuantizedTensor, gemm: str, out_dtype: torch.dtype
) -> functools.partial:
    """Fast accumulation in forward only. The operands are prepared, so only the kernel is timed."""
    if reason := cublas.why_unsupported(a.scheme, b.scheme, cublas.arch_of(a.data.device)):
        raise RuntimeError(reason)
    (left, left_scales), (right, right_scales) = cublas.operand(a, False), cublas.operand(b, True)
    call = functools.partial(
        torch._scaled_mm,
        *(left, right.t(), left_scales, right_scales.t()),
        out_dtype=out_dtype,
        use_fast_accum=gemm == "forward" and not a.scheme.block_cols,
    )
    call()
    return call


def _choices(a: QuantizedTensor, b: QuantizedTensor, interval: int, epilogue: Epilogue) -> str:
    from fp8train.kernels.triton.runtime import target_of

    product, target = choice.describe(a, b, interval, epilogue), target_of(a.data)
    own, best = (choice.choose(product, target, with_cublas) for with_cublas in (False, True))
    return str(own) if own == best else f"{own}; auto takes cuBLAS"
