"""What one cast lost: a quantized copy set against the values that it came from."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8train.formats import CompactTensor, QuantizedTensor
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


@torch.no_grad()
def measure(x: Tensor, q: QuantizedTensor, transposed: bool) -> Iterator[Tensor]:
    """`Sums` for each run of rows of `q`, a copy of `x` or of its transpose. Nothing syncs."""
    scheme, (rows, cols) = q.scheme, q.shape
    scales, height = q.compact_scales(), round_up(max(_CHUNK // cols, 1), 128)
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
        yield _sums(source, copy)


def _sums(source: Tensor, q: CompactTensor) -> Tensor:
    element, cols = q.scheme.element, q.shape[1]
    codes, values = decode(q.data, element)[:, :cols].abs(), q.dequantize()
    # A non-finite value takes its whole block with it. Both are counted elsewhere.
    finite = source.isfinite() & values.isfinite()
    source, values = source.where(finite, 0.0), values.where(finite, 0.0)
    size, kept = source.abs(), values.abs()
    amax = size.amax()
    unit = amax.clamp(min=torch.finfo(torch.float32).tiny)
    beyond = size > kept * (_CLIPS_ABOVE[element] / LARGEST[element])
    if q.global_gain is not None:
        # Tiny blocks saturate too, under a subnormal scale. That is underflow, not a range too low.
        beyond &= size * q.global_gain > q.scheme.largest
    if q.scheme.kind == "tensor":
        least = greatest = q.scales[0]
    else:
        # Only blocks that hold something: the scale of a block of zeros is arbitrary.
        used, scales = kept > 0, kept / codes
        least, greatest = scales.where(used, math.inf).amin(), scales.where(used, 0.0).amax()
    fields = (
        amax,
        (source / unit).square_().sum(),
        (source - values).div_(unit).square_().sum(),
        finite.sum(),
        (size > 0).sum(),
        (beyond & (codes == LARGEST[element])).sum(),
        ((size > 0) & (kept == 0)).sum(),
        least,
        greatest,
    )
    return torch.stack([field.float() for field in fields])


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
