"""What one cast lost: a quantized copy set against the values that it came from."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8train.formats import CompactTensor, QuantizedTensor, Scheme
from fp8train.formats.elements import LARGEST, decode
from fp8train.formats.scheme import round_up
from fp8train.kernels.reference.noise import rotate_columns

# Half a step above the largest value. Up to here, saturating and rounding give the same result.
_CLIPS_ABOVE = {"e4m3": 464.0, "e5m2": 61440.0, "e2m1": 7.0}
_SMALLEST = {"e4m3": 2.0**-9, "e5m2": 2.0**-16, "e2m1": 0.5}
# Elements measured at a time, which bounds the temporaries of a sampled step.
_CHUNK = 1 << 23

EXACT_DB = 150.0  # stands for a copy without error
FIGURES = ("amax", "scale", "smallest", "largest", "clipped", "flushed", "snr_db")


class Sums(NamedTuple):
    """The fields of one tensor from `measure`. Energies are in units of `amax ** 2`."""

    amax: float
    signal: float
    noise: float
    finite: float
    nonzero: float
    clipped: float
    flushed: float
    least_scale: float
    greatest_scale: float


def chunk_rows(cols: int) -> int:
    """How many rows to measure at a time: a multiple of 128."""
    return round_up(max(_CHUNK // cols, 1), 128)


@torch.no_grad()
def measure(x: Tensor, q: QuantizedTensor, transposed: bool) -> Iterator[Tensor]:
    """`Sums` for each run of rows of `q`, a copy of `x` or of its transpose. Nothing syncs."""
    scheme, (rows, cols) = q.scheme, q.shape
    scales, height = q.compact_scales(), chunk_rows(cols)
    rows_per_scale = scheme.block_rows if scheme.kind == "block" else 1
    for top in range(0, rows, height):
        part = slice(top, top + height)
        source = (x[:, part] if transposed else x[part]).float()
        source = rotate_columns(source) if scheme.hadamard else source
        source = source.t() if transposed else source
        own = scales
        if scheme.kind != "tensor":
            own = scales[top // rows_per_scale : (top + height) // rows_per_scale]
        copy = CompactTensor(q.data[part], own, scheme, (len(source), cols), q.global_gain)
        codes = decode(copy.data, scheme.element)[:, :cols]
        scale = scales[0] if scheme.kind == "tensor" else None
        yield sums_of(source, codes, copy.dequantize(), scheme, scale, q.global_gain)


def sums_of(
    source: Tensor,
    codes: Tensor,
    values: Tensor,
    scheme: Scheme,
    scale: Tensor | None,
    global_gain: Tensor | None,
    real: Tensor | None = None,
) -> Tensor:
    """`Sums` along the last dimension, for a matrix or for each of a stack of them.

    `codes` are the elements of the copy, and `values` what they dequantize to. `scale` is each
    matrix's only one, if it has no others. Where `real` is false there is only padding.
    """
    element, codes, matrix = scheme.element, codes.abs(), (-2, -1)
    # A non-finite value takes its whole block with it. Both are counted elsewhere.
    finite = source.isfinite() & values.isfinite()
    finite = finite if real is None else finite & real
    source, values = source.where(finite, 0.0), values.where(finite, 0.0)
    size, kept = source.abs(), values.abs()
    amax = size.amax(matrix)
    unit = amax.clamp(min=torch.finfo(torch.float32).tiny)[..., None, None]
    beyond = size > kept * (_CLIPS_ABOVE[element] / LARGEST[element])
    if global_gain is not None:
        # Tiny blocks saturate too, under a subnormal scale. That is underflow, not a range too low.
        beyond &= size * global_gain > scheme.largest
    if scale is not None:
        least = greatest = scale
    else:
        # Only blocks that hold something: the scale of a block of zeros is arbitrary.
        used, scales = kept > 0, kept / codes
        least = scales.where(used, math.inf).amin(matrix)
        greatest = scales.where(used, 0.0).amax(matrix)
    fields = (
        amax,
        (source / unit).square_().sum(matrix),
        (source - values).div_(unit).square_().sum(matrix),
        finite.sum(matrix),
        (size > 0).sum(matrix),
        (beyond & (codes == LARGEST[element])).sum(matrix),
        ((size > 0) & (kept == 0)).sum(matrix),
        least,
        greatest,
    )
    return torch.stack([field.float() for field in fields], dim=-1)


def as_marks(marked: Tensor) -> Tensor:
    """Data or scales, in a type whose maximum is the mark of a non-finite value, if any."""
    return marked if marked.dtype in (torch.float32, torch.uint8) else marked.view(torch.int8)


def is_mark(peaks: Tensor) -> Tensor:
    """Casts mark a non-finite value with the greatest byte or a NaN."""
    return ~peaks.isfinite() if peaks.is_floating_point() else peaks == torch.iinfo(peaks.dtype).max


def gain_ratio(q: QuantizedTensor, frozen: Tensor) -> Tensor:
    """The frozen gain over the one used, which is 1 unless the guard stepped in."""
    return frozen * q.scales if q.global_gain is None else frozen / q.global_gain


def is_recast(ratios: Tensor) -> Tensor:
    return (ratios - 1).abs() > 1e-6  # a scale is a rounded reciprocal


def statistics(parts: Sequence[Sums], element: str) -> dict[str, float | None]:
    """The figures of all casts of one step together; None where there was nothing to measure."""
    if not parts:
        return dict.fromkeys(FIGURES)
    total = Sums(*map(math.fsum, zip(*parts, strict=True)))
    signal = math.fsum(part.signal * part.amax**2 for part in parts)
    noise = math.fsum(part.noise * part.amax**2 for part in parts)
    snr = min(10 * math.log10(signal / noise), EXACT_DB) if signal and noise else EXACT_DB
    scale = max(part.greatest_scale for part in parts)
    least = min(part.least_scale for part in parts)
    return {
        "amax": max(part.amax for part in parts),
        "scale": scale or None,
        "smallest": least * _SMALLEST[element] if scale else None,
        "largest": scale * LARGEST[element] or None,
        "clipped": total.clipped / total.finite if total.finite else None,
        "flushed": total.flushed / total.nonzero if total.nonzero else None,
        "snr_db": snr if signal else None,
    }
