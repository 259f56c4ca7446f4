"""The GEMMs against fp64 on the same operands."""

import torch
from torch import Tensor

from fp8train.doctor.cast_checks import repeats
from fp8train.doctor.compare import Mismatch, Poisoned, same_bits, within
from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.elements import E4M3, E5M2
from fp8train.kernels import backends, cublas, reference, scaled_mm
from fp8train.kernels.bounds import error_bound
from fp8train.kernels.interface import Epilogue

_TENSOR, _STRIP, _ROW = Scheme("tensor"), Scheme("block", power_of_two=True), Scheme("row")
_NVFP4 = Scheme("nvfp4", "e2m1")
# The operands' schemes, and whether accumulation is fast.
PAIRS = {
    "tensor fast": (_TENSOR, _TENSOR, True),
    "tensor promoted": (Scheme("tensor", "e5m2"), _TENSOR, False),
    "row fast": (_ROW, _ROW, True),
    "row promoted": (_ROW, _ROW, False),
    "blockwise 128×128": (_STRIP, Scheme("block", block_rows=128, power_of_two=True), False),
    "blockwise 1×128": (_STRIP, _STRIP, False),
    "mxfp8": (Scheme("mxfp8"), Scheme("mxfp8"), False),
    "nvfp4": (_NVFP4, _NVFP4, False),
}


def quantized(x: Tensor, scheme: Scheme, backend: str = "reference") -> QuantizedTensor:
    q = backends.resolve(backend, x.device).cast(x, scheme, None, None, None, None, None).rowwise
    assert q is not None
    return q


def _shapes(device: torch.device) -> list[tuple[int, int, int]]:
    """`(M, K, N)`: large tiles to bf16, then to fp32 small ones that TMA refuses, and large."""
    if device.type == "cuda":
        return [(4100, 1040, 4112), (17, 300, 50), (2048, 512, 4096)]
    return [(260, 144, 272), (17, 300, 50)]


def _varied(rows: int, cols: int, device: torch.device) -> Tensor:
    """Gaussian values whose size differs from row to row and from block to block."""
    spread = 2.0 ** torch.randint(-3, 4, (rows, -(-cols // 16)))
    return (torch.randn(rows, cols) * spread.repeat_interleave(16, 1)[:, :cols]).to(device)


def compare_product(
    a: QuantizedTensor, b: QuantizedTensor, fast: bool, epilogue: Epilogue, backend: str
) -> None:
    device = a.data.device
    on_tensor_cores = device.type == "cuda" and backend != "reference"
    mode = ("fast" if fast else "promoted") if on_tensor_cores else "fp32"
    what = f"{backend} {list(a.shape)} by {list(b.shape)} to {epilogue.out_dtype}"
    with Poisoned():
        runs = [
            backends.resolve(backend, device).matmul(a, b, fast, epilogue)
            for _ in range(repeats(device))
        ]
    bias, dtype = epilogue.bias, epilogue.out_dtype
    within(what, runs[0], *error_bound(a.dequantize(), b.dequantize(), bias, mode, dtype))
    for again in runs[1:]:
        same_bits(f"{what}, repeated", again, runs[0])


def gemm(device: torch.device, pair: str, backend: str = "triton") -> str | None:
    """Returns a reason if the backend does not offer the pair here."""
    first, second, fast = PAIRS[pair]
    for index, (rows, depth, cols) in enumerate(_shapes(device)):
        a = quantized(_varied(rows, depth, device), first)
        b = quantized(_varied(cols, depth, device), second)
        if backend == "cublas" and (reason := cublas.why_unsupported(a, b)):
            return reason
        bias = torch.randn(cols).to(device, torch.bfloat16)
        epilogue = Epilogue(out_dtype=torch.float32) if index else Epilogue(bias)
        compare_product(a, b, fast, epilogue, backend)

        # The worst-case bound is wide on a GPU. Sums of small integers under power-of-two scales
        # are exact in any accumulator, so here one wrong element or scale cannot hide.
        a, b = integers(rows, depth, first, device), integers(cols, depth, second, device)
        bias = torch.randint(-4, 5, (cols,)).to(device, torch.bfloat16)
        epilogue = epilogue if index else Epilogue(bias)
        got = backends.resolve(backend, device).matmul(a, b, fast, epilogue)
        exact, _ = error_bound(a.dequantize(), b.dequantize(), epilogue.bias, "fp32", torch.float32)
        within(f"{backend} integers {[rows, depth, cols]}", got, exact.to(got.dtype), 0.0)
    return None


def integers(rows: int, cols: int, scheme: Scheme, device: torch.device) -> QuantizedTensor:
    """Elements of -1, 0 or 1 under scales of 1 or 2."""
    q = quantized(torch.zeros(rows, cols), scheme)
    values = torch.randint(-1, 2, (rows, q.data.shape[1] * (2 if scheme.element == "e2m1" else 1)))
    values[:, cols:] = 0
    if scheme.element == "e2m1":
        codes = (2 * values.abs() + 8 * (values < 0)).to(torch.uint8)
        data = codes[:, 0::2] | codes[:, 1::2] << 4
    else:
        data = values.float().to(scheme.dtype)
    doubled = torch.randint(0, 2, scheme.scale_shape(rows, cols))
    scales = (doubled + 127 if scheme.kind == "mxfp8" else doubled + 1.0).to(scheme.scale_dtype)
    scales = reference.swizzle([scales])[0] if scheme.swizzled else scales
    gain = None if q.global_gain is None else torch.full((1,), 0.5, device=device)
    return QuantizedTensor(data.to(device), scales.to(device), scheme, q.shape, gain)


def promotion(device: torch.device) -> None:
    """After one large product, a short accumulator would drop each of the small ones."""
    depth = 32768 if device.type == "cuda" else 2048
    a = torch.full((64, depth), 2.0**-3)
    a[:, 0] = 32
    operand, one = a.to(device, E4M3), torch.ones((), device=device)
    got = scaled_mm(operand, operand.t(), one, one, out_dtype=torch.float32, backend="triton")
    within("promoted sum", got, *error_bound(a, a, None, "promoted", torch.float32))


def epilogues(device: torch.device) -> None:
    """FP8 output with its amax, a CPU scale, and operands that TMA cannot read."""
    for rows, depth, cols in ((150, 64, 144), (33, 45, 19)):
        a = torch.randint(-2, 3, (depth, rows)).float().to(device, E4M3).t()
        b = torch.randint(-2, 3, (cols, depth)).float().to(device, E5M2).t()
        scales = (torch.tensor(0.5), 2.0 ** torch.randint(-2, 3, (1, cols)).to(device))
        results = []
        for backend in ("triton", "reference"):
            amax = torch.ones((), device=device)
            with Poisoned():
                out = scaled_mm(
                    a,
                    b,
                    *scales,
                    bias=torch.arange(cols).to(device, torch.float16),
                    out_dtype=E4M3,
                    scale_result=torch.tensor(3.0),
                    amax_out=amax,
                    backend=backend,
                )
            results.append((out, amax))
        if not results[1][1] > 1:
            raise Mismatch("the reference recorded no amax")
        for name, got, expected in zip(("FP8 output", "amax_out"), *results, strict=True):
            same_bits(f"{name} {[rows, depth, cols]}", got, expected)
