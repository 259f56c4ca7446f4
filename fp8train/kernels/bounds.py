"""How far a GEMM may be from the exact product of its operands.

The bounds are worst cases, derived from the accumulators and not fitted to results.
"""

import torch
from torch import Tensor

_FP32_UNIT = 2.0**-23  # an addition that truncates, as tensor cores do
_SHORT_UNIT = 2.0**-13  # Hopper and Ada align FP8 products to the largest and keep 13 more bits
_INSTRUCTION_DEPTH = 32
PROMOTION_DEPTH = 128  # the shortest interval between promotions, and that of `scaled_mm`


def accumulation_constant(mode: str, depth: int, promote_every: int = PROMOTION_DEPTH) -> float:
    """The `c` of `|error| <= c * sum(|a| * |b|)` for "fp32", "promoted" or "fast" accumulation.

    Products of FP8 values are exact. Each term that enters a sum then loses at most one unit of
    the sum's largest term, and no term exceeds `sum(|a| * |b|)`. An instruction adds 32 products
    and the accumulator. Promotion restarts the short accumulator every `promote_every` products,
    and adds the parts in fp32. Eight more fp32 units cover the scales and the bias.
    """
    terms = 1 + 1 / _INSTRUCTION_DEPTH
    short_run = {"fp32": 0, "promoted": min(depth, promote_every), "fast": depth}[mode]
    return terms * (short_run * _SHORT_UNIT + depth * _FP32_UNIT) + 8 * _FP32_UNIT


def error_bound(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    mode: str,
    out_dtype: torch.dtype,
    promote_every: int = PROMOTION_DEPTH,
) -> tuple[Tensor, Tensor]:
    """For dequantized operands, `a @ b.T + bias` in fp64 and the error allowed at each element."""
    a, b = a.double(), b.double()
    exact, mass = a @ b.t(), a.abs() @ b.abs().t()
    if bias is not None:
        exact, mass = exact + bias.double(), mass + bias.double().abs()
    accumulated = accumulation_constant(mode, a.shape[1], promote_every) * mass
    info = torch.finfo(out_dtype)
    rounding = (exact.abs() + accumulated).clamp(min=info.smallest_normal) * (info.eps / 2)
    return exact, accumulated + rounding
