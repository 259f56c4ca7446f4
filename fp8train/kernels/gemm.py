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
    """Compute `qa @ qb.T + bias`, with partial sums promoted to fp32. Not differentiable.

    Args:
        qa: `[M, K]`, from `fp8train.quantize`.
        qb: `[N, K]`, quantized under the same recipe. Tensor and row scales also mix.
        bias: `[N]`, in fp32, bf16 or fp16.
        out_dtype: fp32, bf16 or fp16.
        backend: "auto", "triton", "cublas" or "reference".

    Returns:
        `[M, N]` in `out_dtype`.

    Raises:
        TypeError: An operand is not a `QuantizedTensor`, or a dtype is not supported.
        ValueError: The shapes, devices or blocks along K disagree, or the backend is unknown.
        RuntimeError: The named backend cannot run on the operands' device.

    Example:
        >>> import torch
        >>> from fp8train import kernels, quantize
        >>> qx = quantize(torch.randn(8, 64), "mxfp8", role="input")
        >>> qw = quantize(torch.randn(32, 64), "mxfp8")
        >>> kernels.matmul(qx, qw).shape
        torch.Size([8, 32])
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
    """Compute `(a * scale_a) @ (b * scale_b) + bias` for FP8 matrices. Not differentiable.

    Any size, layout and alignment works. A row-major `a` and a column-major `b` are not copied.

    Args:
        a: `[M, K]`, in E4M3 or E5M2.
        b: `[K, N]`, in E4M3 or E5M2.
        scale_a: fp32: one element, which may be on the CPU, or `[M, 1]`.
        scale_b: fp32: one element, which may be on the CPU, or `[1, N]`.
        bias: `[N]`, in fp32, bf16 or fp16.
        out_dtype: fp32, bf16, fp16, E4M3 or E5M2.
        scale_result: One fp32 that multiplies the result before it is cast to an FP8 `out_dtype`.
        amax_out: One fp32 of 0 or more. It is raised in place to the result's largest finite
            magnitude, taken before `scale_result`.
        fast_accum: Never promote partial sums to fp32: faster and less exact on Ada and Hopper.
        backend: "auto", "triton", "cublas" or "reference".

    Returns:
        `[M, N]` in `out_dtype`.

    Raises:
        TypeError: An argument is not a tensor of a supported dtype.
        ValueError: The shapes or devices disagree, `scale_result` comes without an FP8
            `out_dtype`, or the backend is unknown.
        RuntimeError: The named backend cannot run on the operands' device.

    Example:
        >>> import torch
        >>> from fp8train.kernels import scaled_mm
        >>> a = torch.ones(1, 16).to(torch.float8_e4m3fn)
        >>> scaled_mm(a, a.t(), torch.tensor(0.5), torch.tensor(3.0), out_dtype=torch.float32)
        tensor([[24.]])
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
    """Check the arguments that `matmul` and `scaled_mm` share, and bundle them for the GEMM."""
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
