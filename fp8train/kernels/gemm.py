"""The public matrix products, and the checks on their arguments."""

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.elements import ELEMENT_OF, FLOAT_DTYPES, FP8_DTYPES
from fp8train.kernels import backends, dispatch
from fp8train.kernels.bounds import PROMOTION_DEPTH
from fp8train.kernels.interface import Epilogue

_SCHEMES = {
    (kind, dtype): Scheme(kind, element)
    for kind in ("tensor", "row")
    for dtype, element in ELEMENT_OF.items()
}


def matmul(
    qa: QuantizedTensor,
    qb: QuantizedTensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: str = "auto",
) -> Tensor:
    """`qa @ qb.T + bias`, with partial sums promoted to fp32. Not differentiable.

    The operands come from `quantize` under one recipe; tensor and row scales also mix.
    """
    for name, q in (("qa", qa), ("qb", qb)):
        if not isinstance(q, QuantizedTensor):
            raise TypeError(f"{name} must be a QuantizedTensor, got {type(q).__name__}")
        q.check(name)
    if qa.scheme.block_cols != qb.scheme.block_cols or qa.scheme.hadamard != qb.scheme.hadamard:
        raise ValueError(
            f"qa ({qa.scheme}) and qb ({qb.scheme}) differ in their blocks along K; "
            "quantize both with one recipe, in one direction"
        )
    epilogue = _epilogue(qa, qb, bias, None, None, out_dtype, FLOAT_DTYPES)
    return dispatch.matmul(qa, qb, backends.check_name(backend), PROMOTION_DEPTH, epilogue)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    scale_result: Tensor | None = None,
    amax_out: Tensor | None = None,
    fast_accum: bool = False,
    backend: str = "auto",
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias` for FP8 `a [M, K]` and `b [K, N]`.

    Scales are fp32: one element, or `[M, 1]` and `[1, N]`. `amax_out` max-accumulates the largest
    finite magnitude of that value; `scale_result` then multiplies it before an FP8 output is cast.
    Any size, layout and alignment works. A row-major `a` and a column-major `b` are not copied.
    Not differentiable.
    """
    for name, operand in (("a", a), ("b", b)):
        _check_tensor(name, operand, FP8_DTYPES)
        if operand.dim() != 2:
            raise ValueError(f"{name} must be a matrix, got shape {list(operand.shape)}")
    qa = _operand("scale_a", a, scale_a, (a.shape[0], 1))
    qb = _operand("scale_b", b.t(), scale_b, (1, b.shape[1]))
    if scale_result is not None:
        if out_dtype not in FP8_DTYPES:
            raise ValueError(f"scale_result needs an FP8 out_dtype, got {out_dtype}")
        scale_result = _scalar("scale_result", scale_result, a.device)
    if amax_out is not None:
        _check_tensor("amax_out", amax_out, (torch.float32,), a.device)
        if amax_out.numel() != 1:
            raise ValueError(f"amax_out must have one element, got shape {list(amax_out.shape)}")
    epilogue = _epilogue(qa, qb, bias, amax_out, scale_result, out_dtype, FLOAT_DTYPES + FP8_DTYPES)
    promote_every = 0 if fast_accum else PROMOTION_DEPTH
    return dispatch.matmul(qa, qb, backends.check_name(backend), promote_every, epilogue)


def _check_tensor(
    name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, got {got}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the first operand, got {value.device}")


def _scalar(name: str, value: Tensor, device: torch.device) -> Tensor:
    _check_tensor(name, value, (torch.float32,))
    if value.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(value.shape)}")
    if value.device.type == "cpu":
        value = value.to(device, non_blocking=True)
    _check_tensor(name, value, (torch.float32,), device)
    return value.detach().reshape(1)


def _operand(name: str, data: Tensor, scale: Tensor, per_row: tuple[int, int]) -> QuantizedTensor:
    _check_tensor(name, scale, (torch.float32,))
    rows, cols = data.shape
    if scale.numel() == 1:
        kind, scale = "tensor", _scalar(name, scale, data.device)
    elif scale.shape == per_row:
        _check_tensor(name, scale, (torch.float32,), data.device)
        kind, scale = "row", scale.detach().reshape(rows, 1).contiguous()
    else:
        raise ValueError(
            f"{name} must have one element or shape {list(per_row)}, got {list(scale.shape)}"
        )
    return QuantizedTensor(data.detach(), scale, _SCHEMES[kind, data.dtype], (rows, cols))


def _epilogue(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: Tensor | None,
    amax_out: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: torch.dtype,
    out_dtypes: tuple[torch.dtype, ...],
) -> Epilogue:
    """Check what both products share."""
    if a.shape[1] != b.shape[1]:
        raise ValueError(
            f"the operands must agree in K: the first has {a.shape[1]}, the second {b.shape[1]}"
        )
    _check_tensor("the second operand", b.data, (b.data.dtype,), a.data.device)
    if out_dtype not in out_dtypes:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, out_dtypes))}, got {out_dtype}")
    if bias is not None:
        _check_tensor("bias", bias, FLOAT_DTYPES, a.data.device)
        if bias.shape not in ((b.shape[0],), (1, b.shape[0])):
            raise ValueError(f"bias must have shape [{b.shape[0]}], got {list(bias.shape)}")
        bias = bias.detach().reshape(b.shape[0])
    return Epilogue(bias, amax_out, scale_result, out_dtype)
