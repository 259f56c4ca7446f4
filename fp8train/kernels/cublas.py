"""The cublas backend: our quantized operands, multiplied by `torch._scaled_mm`.

Casts are Triton's on a GPU and the reference's on a CPU, where torch offers tensor and row scales.
"""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8train.formats import QuantizedTensor
from fp8train.formats.elements import E5M2, FP8_DTYPES
from fp8train.formats.scheme import round_up
from fp8train.kernels import backends, reference
from fp8train.kernels.interface import Epilogue
from fp8train.kernels.reference.gemm import finish

# The major compute capabilities on which torch offers each block scheme.
_BLOCK_SCHEMES = {"block": (9,), "mxfp8": (10, 11, 12), "nvfp4": (10, 11, 12)}


def check_device(device: torch.device) -> None:
    if device.type != "cpu" and (reason := backends.why_no_triton(device)):
        raise RuntimeError(f"backend 'cublas' cannot run here: {reason}; use backend='reference'")


def _delegate(name: str) -> Any:
    """Everything but the GEMM. The first argument is a tensor, or a list of tensors or slots."""

    def call(first: Any, *args: Any) -> Any:
        sample = first if isinstance(first, Tensor) else getattr(first[0], "gain", first[0])
        module = importlib.import_module("fp8train.kernels.triton") if sample.is_cuda else reference
        return getattr(module, name)(first, *args)

    return call


cast = _delegate("cast")
transpose = _delegate("transpose")
swizzle = _delegate("swizzle")
unswizzle = _delegate("unswizzle")
update = _delegate("update")
row_moments = _delegate("row_moments")
norm_backward = _delegate("norm_backward")
swiglu_backward = _delegate("swiglu_backward")


def takes_row_scales(device: torch.device) -> bool:
    return device.type != "cpu" or torch.__version__ >= "2.13"


def why_unsupported(a: QuantizedTensor, b: QuantizedTensor) -> str | None:
    kind, device = a.scheme.kind, a.data.device
    if a.data.dtype == b.data.dtype == E5M2:
        return "torch cannot multiply E5M2 by E5M2"
    if kind in _BLOCK_SCHEMES:
        major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
        if major not in _BLOCK_SCHEMES[kind]:
            needed = "sm_90" if kind == "block" else "sm_100 or later"
            return f"torch offers {kind} scales only on {needed}, and this is {device}"
    if kind == "block" and a.scheme.block_rows == b.scheme.block_rows == 128:
        return "torch cannot multiply two operands that both have 128×128 blocks"
    return None


def matmul(a: QuantizedTensor, b: QuantizedTensor, fast_accum: bool, epilogue: Epilogue) -> Tensor:
    if reason := why_unsupported(a, b):
        raise RuntimeError(f"backend 'cublas': {reason}; use backend='triton' or 'reference'")
    return scaled_product(a, b, fast_accum, epilogue)


def scaled_product(
    a: QuantizedTensor, b: QuantizedTensor, fast_accum: bool, epilogue: Epilogue
) -> Tensor:
    """Pad the operands to what torch takes, and leave to it what it does without rounding twice."""
    bias, amax_out, _, out_dtype = epilogue
    kinds = {a.scheme.kind, b.scheme.kind}
    # torch adds only a 16-bit bias of the output's type. With row scales it writes bf16 on some
    # GPUs whatever is asked, and takes no E5M2 as the second operand.
    fused = (
        amax_out is None
        and out_dtype not in FP8_DTYPES
        and kinds != {"nvfp4"}
        and (bias is None or (bias.dtype == out_dtype != torch.float32 and kinds != {"block"}))
        and ("row" not in kinds or (len(kinds) == 1 and out_dtype == torch.bfloat16))
        and ("row" not in kinds or (b.data.dtype != E5M2 and takes_row_scales(a.data.device)))
    )
    scale_after = not fused and "row" in kinds
    (left, left_scales), (right, right_scales) = (operand(q, scale_after) for q in (a, b))
    out = torch._scaled_mm(
        left,
        right.t(),
        left_scales,
        right_scales.t(),
        bias=pad(bias, (0, len(right) - len(bias))) if fused and bias is not None else None,
        out_dtype=out_dtype if fused else torch.float32,
        use_fast_accum=fast_accum and not a.scheme.block_cols,
    )
    if out.shape != (a.shape[0], b.shape[0]):
        out = out[: a.shape[0], : b.shape[0]].clone(memory_format=torch.contiguous_format)
    if fused:
        return out
    if scale_after:
        out.mul_(a.scales * b.scales.t())
    elif a.global_scale is not None and b.global_scale is not None:
        out.mul_(a.global_scale * b.global_scale)
    return finish(out, epilogue)


def operand(q: QuantizedTensor, unit_scale: bool = False) -> tuple[Tensor, Tensor]:
    """Row-major data and its scales, in the sizes, strides and dtypes that torch asks for."""
    scheme, data, scales = q.scheme, q.data, q.scales
    # 512 makes the number of 128×128 blocks along K a multiple of 4, as cuBLAS wants.
    multiples = {"block": (128, 512), "mxfp8": (16, 32)}.get(scheme.kind, (16, 16))
    rows, cols = (round_up(size, by) for size, by in zip(data.shape, multiples, strict=True))
    if (rows, cols) != data.shape or not data.is_contiguous() or data.data_ptr() % 16:
        data = data.new_zeros((rows, cols), dtype=torch.uint8)
        data[: q.data.shape[0], : q.data.shape[1]] = q.data.view(torch.uint8)
        data = data.view(q.data.dtype)
    if unit_scale:
        return data, scales.new_ones(1)
    if scheme.kind == "mxfp8":
        return data, scales.view(torch.float8_e8m0fnu)
    if scheme.kind == "nvfp4":
        return data.view(torch.float4_e2m1fn_x2), scales
    if scheme.kind != "tensor":
        down, across = scheme.scale_shape(rows, cols)
        if (down, across) != scales.shape:
            scales = pad(scales, (0, across - scales.shape[1], 0, down - len(scales)), value=1.0)
        column_major = scheme.kind == "block" and scheme.block_rows == 1
        scales = scales.t().contiguous().t() if column_major else scales.contiguous()
    return data, scales.clone() if scales.data_ptr() % 16 else scales
