"""Quantizing a matrix under each scheme."""

import math

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.elements import E4M3, decode
from fp8train.formats.swizzle import swizzle
from fp8train.kernels.interface import Cast, Delayed, Producer, allocate_cast, as_matrix
from fp8train.kernels.reference import noise, producers
from fp8train.kernels.reference.rounding import divide, finite_amax, gain_for, to_e2m1, to_fp8


def cast(
    x: Tensor,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    delayed: Delayed | None,
    counter: Tensor | None,
    column_sum: torch.dtype | None,
    producer: Producer | None,
) -> Cast:
    out = allocate_cast(x, rowwise, columnwise, column_sum)
    x = as_matrix(x).float().contiguous()
    if producer is not None:
        x = producers.produce(x, producer)
    if out.column_sum is not None:
        out.column_sum.copy_(x.sum(0))
    scheme = rowwise or columnwise
    if scheme is not None and scheme.kind == "tensor":
        _cast_tensor(x, scheme, out, delayed)
        return out
    for direction, q in enumerate((out.rowwise, out.columnwise)):
        if q is None:
            continue
        source = noise.rotate_columns(x) if q.scheme.hadamard else x
        source = source.t().contiguous() if direction else source
        if q.scheme.kind == "nvfp4":
            gain = _tensor_gain(source, q.scheme, delayed, lane=int(q.scheme.hadamard))
            cast_nvfp4(source, q, gain, counter, direction)
            assert q.global_gain is not None
            q.global_gain.copy_(gain)
        else:
            cast_fp8_blocks(source, q)
    return out


def _tensor_gain(x: Tensor, scheme: Scheme, delayed: Delayed | None, lane: int) -> Tensor:
    amax = finite_amax(x)
    if delayed is None:
        return gain_for(amax, scheme.largest)
    if delayed.pending is not None:
        delayed.pending[lane : lane + 1].clamp_(min=amax)
    return guarded_gain(amax, scheme, delayed.gain[lane : lane + 1], delayed.window)


def guarded_gain(amax: Tensor, scheme: Scheme, frozen: Tensor, window: float) -> Tensor:
    """The frozen gain where the guard accepts it, and otherwise the tensor's own."""
    if not window:
        return frozen.masked_fill(frozen == 0, 1.0)
    peak = amax * frozen
    fits = (peak >= scheme.largest / window) & (peak <= scheme.largest)
    return torch.where(fits, frozen, gain_for(amax, scheme.largest))


def _cast_tensor(x: Tensor, scheme: Scheme, out: Cast, delayed: Delayed | None) -> None:
    gain = _tensor_gain(x, scheme, delayed, lane=0)
    codes = to_fp8(x, gain, scheme.dtype)
    for q, own in ((out.rowwise, codes), (out.columnwise, codes.t())):
        if q is not None:
            store(q, own, gain.reciprocal())


def cast_fp8_blocks(x: Tensor, q: QuantizedTensor) -> None:
    scheme = q.scheme
    blocks, amax = _blocks(x, scheme)
    if scheme.kind == "mxfp8":
        # The exponent of amax / largest, rounded up so that nothing clips.
        bits = (amax * (1 / scheme.largest)).view(torch.int32)
        exponent = ((bits & 0x7FFFFFFF).clamp_(max=0x7F800000) + 0x7FFFFF) >> 23
        gain = ((254 - exponent) << 23).view(torch.float32).masked_fill_(exponent == 255, math.nan)
        scales = exponent.to(torch.uint8)
    else:
        gain = gain_for(amax, scheme.largest, scheme.power_of_two)
        scales = gain.reciprocal()[:: scheme.block_rows]
    store(q, to_fp8(blocks, gain[:, :, None], scheme.dtype).flatten(1), scales)


def cast_nvfp4(
    x: Tensor, q: QuantizedTensor, global_gain: Tensor, counter: Tensor | None, direction: int
) -> None:
    """Fill the data and the block scales. `global_gain` broadcasts against the blocks."""
    blocks, amax = _blocks(x, q.scheme)
    scales = to_fp8(amax, divide(global_gain, 6.0, global_gain), E4M3)
    rounded = decode(scales, "e4m3")
    gain = (global_gain / rounded).clamp_(max=torch.finfo(torch.float32).max)
    # A block whose scale is 0 or NaN holds zeros.
    values = (blocks * gain[:, :, None]).masked_fill_(~(rounded > 0)[:, :, None], 0.0).flatten(1)
    dither = None
    if q.scheme.stochastic:
        assert counter is not None
        dither = noise.dither(counter, direction, *values.shape)
    store(q, to_e2m1(values, dither), scales)


def _blocks(x: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """`x` as zero-padded `[rows, blocks, width]`, and each block's amax as `[rows, blocks]`."""
    rows, cols = x.shape
    width = scheme.block_cols or max(cols, 1)
    count = scheme.scale_shape(rows, cols)[1]
    if count * width != cols:
        x = torch.nn.functional.pad(x, (0, count * width - cols))
    blocks = x.view(rows, count, width)
    amax = blocks.abs().amax(dim=2)
    if (height := scheme.block_rows) > 1:
        amax = torch.nn.functional.pad(amax, (0, 0, 0, -rows % height))
        amax = amax.view(amax.shape[0] // height, height, count).amax(dim=1)
        amax = amax.repeat_interleave(height, dim=0)[:rows]
    return blocks, amax


def store(q: QuantizedTensor, codes: Tensor, compact_scales: Tensor) -> None:
    data, width = q.data.view(torch.uint8), q.scheme.row_bytes(q.shape[1])
    data[:, :width] = codes.view(torch.uint8)[:, :width]
    data[:, width:] = 0
    q.scales.copy_(swizzle(compact_scales) if q.scheme.swizzled else compact_scales)
