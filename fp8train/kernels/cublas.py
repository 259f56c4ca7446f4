"""Our quantized operands, multiplied by `torch._scaled_mm`.

On a CPU, torch offers this for tensor and row scales.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.elements import FP8_DTYPES
from fp8train.formats.scheme import round_up
from fp8train.kernels.interface import Epilogue, with_leading
from fp8train.kernels.reference.gemm import finish

# The major compute capabilities on which torch offers each block scheme.
_BLOCK_SCHEMES = {"block": (9,), "mxfp8": (10, 11, 12), "nvfp4": (10, 11, 12)}


def arch_of(device: torch.device) -> int:
    """The compute capability, as in sm_90; 0 for a device that has none."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return major * 10 + minor


def takes_row_scales(device: torch.device) -> bool:
    return device.type != "cpu" or torch.__version__ >= "2.13"


def why_unsupported(a: Scheme, b: Scheme, arch: int) -> str | None:
    if a.element == b.element == "e5m2":
        return "torch cannot multiply E5M2 by E5M2"
    if a.kind in _BLOCK_SCHEMES and arch // 10 not in _BLOCK_SCHEMES[a.kind]:
        needed = "sm_90" if a.kind == "block" else "sm_100 or later"
        here = f"sm_{arch}" if arch else "no GPU"
        return f"torch offers {a.kind} scales only on {needed}, and this is {here}"
    if a.kind == "block" and a.block_rows == b.block_rows == 128:
        return "torch cannot multiply two operands that both have 128×128 blocks"
    return None


def check_supported(a: QuantizedTensor, b: QuantizedTensor) -> None:
    if reason := why_unsupported(a.scheme, b.scheme, arch_of(a.data.device)):
        raise RuntimeError(f"backend 'cublas': {reason}; use backend='triton' or 'reference'")


def finishes(
    a: Scheme, b: Scheme, bias: torch.dtype | None, records_amax: bool, out_dtype: torch.dtype
) -> bool:
    """Whether torch can do the whole epilogue without rounding twice.

    It adds only a 16-bit bias of the output's type. With row scales it writes bf16 on some GPUs
    whatever is asked, and takes no E5M2 as the second operand.
    """
    if records_amax or out_dtype in FP8_DTYPES or a.kind == "nvfp4":
        return False
    if bias is not None and (bias != out_dtype or bias == torch.float32 or a.kind == "block"):
        return False
    if "row" in (a.kind, b.kind):
        return a.kind == b.kind and out_dtype == torch.bfloat16 and b.element != "e5m2"
    return True


def matmul(
    a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
) -> Tensor:
    check_supported(a, b)
    return scaled_product(a, b, promote_every, epilogue)


def scaled_product(
    a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
) -> Tensor:
    """Pad the operands to what torch takes, and finish here what it cannot."""
    bias, amax_out, _, out_dtype, leading = epilogue
    has_rows = "row" in (a.scheme.kind, b.scheme.kind)
    fused = finishes(
        a.scheme, b.scheme, None if bias is None else bias.dtype, amax_out is not None, out_dtype
    ) and (not has_rows or takes_row_scales(a.data.device))
    scale_after = has_rows and not fused
    left, left_scales = operand(a, False, scale_after)
    right, right_scales = operand(b, True, scale_after)
    out = torch._scaled_mm(
        left,
        right.t(),
        left_scales,
        right_scales.t(),
        bias=_padded_bias(bias, right.shape[0]) if fused else None,
        out_dtype=out_dtype if fused else torch.float32,
        # cuBLAS has one interval, which is no longer than any that a recipe may ask for.
        use_fast_accum=not a.scheme.block_cols and not 0 < promote_every < a.shape[1],
    )
    if out.shape != (a.shape[0], b.shape[0]):
        out = out[: a.shape[0], : b.shape[0]].clone(memory_format=torch.contiguous_format)
    if fused:
        return with_leading(out, leading)
    if scale_after:
        out.mul_(a.scales * b.scales.t())
    elif a.global_scale is not None and b.global_scale is not None:
        out.mul_(a.global_scale * b.global_scale)
    return finish(out, epilogue)


def _padded_bias(bias: Tensor | None, length: int) -> Tensor | None:
    if bias is None or (len(bias) == length and bias.is_contiguous() and not bias.data_ptr() % 16):
        return bias
    return torch.cat([bias, bias.new_zeros(length - len(bias))])


def padded_shape(scheme: Scheme, rows: int, cols: int, second: bool) -> tuple[int, int]:
    """The least shape that torch takes for the data of the first or the `second` operand."""
    # 512 makes the number of 128×128 blocks along K a multiple of 4, as cuBLAS wants.
    multiples = {"block": (128, 512), "mxfp8": (16, 32), "nvfp4": (16, 16)}
    down, across = multiples.get(scheme.kind, (16 if second else 1, 16))
    return round_up(rows, down), round_up(cols, across)


def operand(q: QuantizedTensor, second: bool, unit_scale: bool = False) -> tuple[Tensor, Tensor]:
    """Row-major data and its scales, in the sizes, strides and dtypes that torch asks for."""
    scheme, data, scales = q.scheme, q.data, q.scales
    rows, cols = padded_shape(scheme, data.shape[0], data.shape[1], second)
    if (rows, cols) != data.shape or data.stride() != (cols, 1) or data.data_ptr() % 16:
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
