"""The GEMMs against fp64 on the same operands."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8train.doctor.cast_checks import repeats
from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.elements import E4M3, E5M2
from fp8train.kernels import backends, choice, cublas, scaled_mm
from fp8train.kernels.bounds import PROMOTION_DEPTH, error_bound
from fp8train.kernels.compare import Mismatch, Poisoned, same_bits, within
from fp8train.kernels.interface import Epilogue
from fp8train.kernels.samples import Samples
from fp8train.kernels.self_check import copy_to
from fp8train.kernels.tiles import SPECIALIZED, Entry
from fp8train.recipes import DelayedScaling

Matmul = Callable[[QuantizedTensor, QuantizedTensor, int, Epilogue], Tensor]

_TENSOR, _GRAD, _ROW = Scheme("tensor"), Scheme("tensor", "e5m2"), Scheme("row")
_STRIP, _SQUARE = (Scheme("block", block_rows=rows, power_of_two=True) for rows in (1, 128))
_NVFP4 = Scheme("nvfp4", "e2m1")
CHUNK = DelayedScaling.promote_every
# The operands' schemes, and the interval of promotion.
PAIRS = {
    "tensor fast": (_TENSOR, _TENSOR, 0),
    "tensor chunked": (_GRAD, _TENSOR, CHUNK),
    "tensor promoted": (_GRAD, _TENSOR, PROMOTION_DEPTH),
    "row fast": (_ROW, _ROW, 0),
    "row chunked": (_ROW, _ROW, CHUNK),
    "row promoted": (_ROW, _ROW, PROMOTION_DEPTH),
    "blockwise 128×128": (_STRIP, _SQUARE, PROMOTION_DEPTH),
    "blockwise 1×128": (_STRIP, _STRIP, PROMOTION_DEPTH),
    "mxfp8": (Scheme("mxfp8"), Scheme("mxfp8"), PROMOTION_DEPTH),
    "nvfp4": (_NVFP4, _NVFP4, PROMOTION_DEPTH),
}


def with_entry(entry: Entry) -> Matmul:
    """Our own GEMM as it would run with `entry` in the table. It has no self-check."""
    from fp8train.kernels.triton import gemms, runtime

    def matmul(a: QuantizedTensor, b: QuantizedTensor, interval: int, epilogue: Epilogue) -> Tensor:
        product = choice.Product(*choice.describe(a, b, interval, epilogue))
        chosen = choice.from_entry(product, runtime.target_of(a.data), "large", entry)
        return gemms.multiply(a, b, chosen, epilogue)

    return matmul


def specialized_entry() -> Entry:
    import triton

    return Entry(SPECIALIZED._replace(warps=8, stages=3), SPECIALIZED, triton=triton.__version__)


def quantized(x: Tensor, scheme: Scheme, backend: str = "reference") -> QuantizedTensor:
    counter = x.new_zeros(1, dtype=torch.int64)
    q = backends.resolve(backend, x.device).cast(x, scheme, None, None, counter, None, None).rowwise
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


def gemm(device: torch.device, pair: str, backend: str = "triton") -> str | None:
    """Returns a reason if the backend does not offer the pair here."""
    first, second, _ = PAIRS[pair]
    if backend == "cublas" and (
        why := cublas.why_unsupported(first, second, cublas.arch_of(device))
    ):
        return why
    compare_products(device, pair, backends.resolve(backend, device).matmul)
    return None


def specialized(device: torch.device) -> str | None:
    """The warp-specialized GEMM, which runs only where tuning has found it faster."""
    if device.type == "cuda" and cublas.arch_of(device) != 90:
        return "needs sm_90"
    for pair in ("blockwise 128×128", "blockwise 1×128"):
        compare_products(device, pair, with_entry(specialized_entry()))
    return None


def compare_products(device: torch.device, pair: str, matmul: Matmul) -> None:
    first, second, interval = PAIRS[pair]
    mode = ("promoted" if interval else "fast") if device.type == "cuda" else "fp32"
    samples = Samples()
    for index, (rows, depth, cols) in enumerate(_shapes(device)):
        depth += interval if interval > PROMOTION_DEPTH else 0  # or it would be one short chunk
        dtype = torch.float32 if index else torch.bfloat16
        what = f"{pair} {[rows, depth, cols]} to {dtype}"
        a = quantized(_varied(rows, depth, device), first)
        b = quantized(_varied(cols, depth, device), second)
        bias = None if index else torch.randn(cols).to(device, dtype)
        epilogue = Epilogue(bias, out_dtype=dtype)
        with Poisoned():
            runs = [matmul(a, b, interval, epilogue) for _ in range(repeats(device))]
        bound = error_bound(a.dequantize(), b.dequantize(), bias, mode, dtype, interval)
        within(what, runs[0], *bound)
        for again in runs[1:]:
            same_bits(f"{what}, repeated", again, runs[0])

        # The worst-case bound is wide on a GPU. Sums of small integers under power-of-two scales
        # are exact in any accumulator, so here one wrong element or scale cannot hide.
        a = copy_to(samples.integer_matrix(rows, depth, first, 1), device)
        b = copy_to(samples.integer_matrix(cols, depth, second, -4), device)
        bias = None if index else torch.randint(-4, 5, (cols,)).to(device, dtype)
        got = matmul(a, b, interval, Epilogue(bias, out_dtype=dtype))
        exact, _ = error_bound(a.dequantize(), b.dequantize(), bias, "fp32", torch.float32)
        within(f"{what}, on integers", got, exact.to(dtype), 0.0)


def promotion(device: torch.device) -> None:
    """After one large product, a short accumulator would drop each of the small ones."""
    depth = 32768 if device.type == "cuda" else 12288
    a = torch.full((64, depth), 2.0**-3)
    a[:, 0] = 32
    operand, one = a.to(device, E4M3), torch.ones(1, device=device)
    got = scaled_mm(operand, operand.t(), one, one, out_dtype=torch.float32, backend="triton")
    within("promoted sum", got, *error_bound(a, a, None, "promoted", torch.float32))
    q = QuantizedTensor(operand, one, _TENSOR, (64, depth))
    got = backends.resolve("triton", device).matmul(q, q, CHUNK, Epilogue(out_dtype=torch.float32))
    within("chunked sum", got, *error_bound(a, a, None, "promoted", torch.float32, CHUNK))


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
