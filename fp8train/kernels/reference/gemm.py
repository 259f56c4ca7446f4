"""Emulated quantized products: decode exactly, then multiply in fp32."""

import threading

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor
from fp8train.formats.elements import FP8_DTYPES, decode
from fp8train.formats.tensor import block_scaled_values
from fp8train.kernels.interface import Epilogue, with_leading
from fp8train.kernels.reference.rounding import finite_amax, to_fp8


class _Scratch(threading.local):
    """Room for two decoded operands on a CPU, where fresh pages cost as much as decoding does."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.rooms = [torch.empty(1 << 20, dtype=torch.int64, device="cpu") for _ in range(2)]


_scratch = _Scratch()


def matmul(
    a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
) -> Tensor:
    """Accumulates in fp32 whatever `promote_every` says."""
    (left, left_scale), (right, right_scale) = _factors(a, 0), _factors(b, 1)
    with torch.autocast(left.device.type, enabled=False):
        out = left @ right.t()
    if left_scale is not None and right_scale is not None:
        out.mul_(left_scale * right_scale.t())
    return finish(out, epilogue)


def finish(out: Tensor, epilogue: Epilogue) -> Tensor:
    """Apply the epilogue to a scaled fp32 product, which it may overwrite."""
    bias, amax_out, scale_result, out_dtype, leading = epilogue
    out = with_leading(out, leading)
    if bias is not None:
        out.add_(bias)
    if amax_out is not None:
        amax_out.clamp_(min=finite_amax(out).view(amax_out.shape))
    if out_dtype in FP8_DTYPES:
        return to_fp8(out, 1.0 if scale_result is None else scale_result, out_dtype)
    return out.to(out_dtype)


def _factors(q: QuantizedTensor, side: int) -> tuple[Tensor, Tensor | None]:
    """The values that enter the sum, and the scale that is applied after it."""
    if q.scheme.block_cols:
        return block_scaled_values(q, q.compact_scales()), q.global_scale
    room = _scratch.rooms[side] if q.data.is_cpu else None
    return decode(q.data[:, : q.shape[1]], q.scheme.element, room), q.scales
