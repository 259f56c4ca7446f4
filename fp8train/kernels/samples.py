"""Small inputs that make a backend's function launch the same machine code as given real ones.

Triton compiles a kernel anew for each dtype, for each pointer's alignment to 16 bytes, and for
sizes and strides that are 1 or multiples of 16. A compiler may get any one of these wrong, so a
sample keeps them all. Its values are seeded, and it lies on the CPU.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.scheme import round_up
from fp8train.formats.swizzle import swizzle, swizzled_size
from fp8train.kernels import reference
from fp8train.kernels.interface import Delayed, Epilogue, Producer, Slot, as_matrix

Cases = Iterator[tuple[Any, ...]]

# No kernel is compiled for its number of rows. These fill two tiles, and part of a third.
_ROWS = 293


class Samples:
    """Each method named as a backend's function takes its arguments, and yields others like them.

    Without `small` they have the real sizes, for strides so long that only those reach the kernel.
    """

    def __init__(self, small: bool = True) -> None:
        self._small = small
        self._random: dict[str, Any] = {
            "generator": torch.Generator().manual_seed(0),
            "device": "cpu",
            "dtype": torch.float32,
        }

    def cast(
        self,
        x: Tensor,
        rowwise: Scheme | None,
        columnwise: Scheme | None,
        delayed: Delayed | None,
        counter: Tensor | None,
        column_sum: torch.dtype | None,
        producer: Producer | None,
    ) -> Cases:
        x = as_matrix(x)
        rows, cols = self._shape(x)
        values = self._normal(rows, cols) * 2.0 ** self._integers(-6, 3, rows, 1)
        # The amax lies in a first tile, where a loop that forgets would lose it.
        values[rows // 2], values[0, cols // 2] = 0, 48
        if producer is None:
            values[-1, 0], values[-1, -1] = -math.inf, math.nan
        else:
            shapes = [(rows, cols)] if producer.kind == "swiglu" else [(rows,)] * 2 + [(cols,)] * 2
            producer = Producer(producer.kind, tuple(map(self._gaussian, producer.tensors, shapes)))
        x, counter = self._like(x, values), self._filled(counter, (12345 << 32) + 7)
        if delayed is None:
            yield x, rowwise, columnwise, None, counter, column_sum, producer
            return
        scheme, amax = rowwise or columnwise, self._filled(delayed.gain, 0)
        assert scheme is not None
        measuring = Delayed(torch.zeros_like(amax), amax, 0.0)
        reference.cast(x, rowwise, columnwise, measuring, counter, None, producer)
        # With no history a guard casts again; under a gain that fits, the first pass stands.
        for gain in (amax * 0, (0.99 * scheme.largest / amax).nan_to_num(posinf=0)):
            pending = self._filled(delayed.pending, 0)
            frozen = Delayed(self._like(delayed.gain, gain), pending, delayed.window)
            yield x, rowwise, columnwise, frozen, counter, column_sum, producer

    def matmul(
        self, a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
    ) -> Cases:
        # Long enough to go round the pipeline's stages, and to end a chunk where there are any.
        chunk = promote_every if promote_every < a.shape[1] else 0
        width = self._size(a.data.shape[1], max(chunk, 768) + 256)
        depth, cols = width * (2 if a.scheme.element == "e2m1" else 1), self._size(b.shape[0])
        operands = []
        # No scale is 1, and none is the other operand's or its reciprocal.
        for real, rows, exponent in ((a, _ROWS if self._small else a.shape[0], 1), (b, cols, -4)):
            q = self.integer_matrix(rows, depth, real.scheme, exponent)
            q.data, q.scales = (
                self._like(real.data, q.data[:, :width]),
                self._like(real.scales, q.scales),
            )
            q.global_gain = self._filled(real.global_gain, 2.0**exponent)
            operands.append(q)
        bias, amax_out, scale_result, out_dtype, _ = epilogue
        bias = None if bias is None else self._like(bias, self._integers(-4, 5, cols))
        amax_out, scale_result = self._filled(amax_out, 1), self._filled(scale_result, 0.5)
        yield *operands, promote_every, Epilogue(bias, amax_out, scale_result, out_dtype)

    def transpose(self, data: Tensor, cols: int) -> Cases:
        rows, small_cols = self._size(len(data)), self._size(cols)
        yield self._bytes(data, (rows, small_cols + data.shape[1] - cols)), small_cols

    def swizzle(self, scales: Sequence[Tensor]) -> Cases:
        kinds = {_kind(tensor, tensor.shape[1]): tensor for tensor in scales if tensor.numel()}
        twice = [*kinds.values()] * 2
        yield ([self._bytes(tensor, tuple(map(self._size, tensor.shape))) for tensor in twice],)

    def unswizzle(self, flats: Sequence[Tensor], shapes: Sequence[tuple[int, int]]) -> Cases:
        pairs = zip(flats, shapes, strict=True)
        twice = [*{_kind(f, shape[1]): (f, shape) for f, shape in pairs if f.numel()}.values()] * 2
        sizes = [(self._size(rows), self._size(cols)) for _, (rows, cols) in twice]
        made = zip(twice, sizes, strict=True)
        yield [self._bytes(flat, (swizzled_size(*size),)) for (flat, _), size in made], sizes

    def update(self, slots: Sequence[Slot]) -> Cases:
        def slot(length: int, rule: str) -> Slot:
            gain, pending, history = (self._normal(2, *rest).abs() for rest in ((), (), (length,)))
            pending[1] = 0  # this lane saw nothing
            return Slot(gain, pending, history, 224.0, rule)

        yield ([slot(n, rule) for n in (1, 16, 600) for rule in ("max", "most_recent")],)

    def row_moments(self, x: Tensor, eps: float, center: bool) -> Cases:
        yield self._gaussian(x, self._shape(x, 640)), eps, center

    def norm_backward(
        self, grad: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None
    ) -> Cases:
        rows, cols = shape = self._shape(x, 640)
        shapes = (shape, shape, (rows,), (rows,), (cols,))
        yield tuple(map(self._gaussian, (grad, x, mean, rstd, weight), shapes))

    def swiglu_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> Cases:
        shape = self._shape(gate)
        yield tuple(self._gaussian(tensor, shape) for tensor in (grad, gate, up))

    def integer_matrix(
        self, rows: int, cols: int, scheme: Scheme, exponent: int = 0
    ) -> QuantizedTensor:
        """Elements of -1, 0 or 1, under scales of `2 ** exponent` or twice that.

        Any accumulator sums these exactly.
        """
        packed = scheme.element == "e2m1"
        values = self._integers(-1, 2, rows, round_up(cols, 32 if packed else 16))
        values[:, cols:] = 0
        if packed:
            codes = (2 * values.abs() + 8 * (values < 0)).to(torch.uint8)
            data = codes[:, 0::2] | codes[:, 1::2] << 4
        else:
            data = values.to(scheme.dtype)
        powers = self._integers(exponent, exponent + 2, *scheme.scale_shape(rows, cols))
        scales = (powers + 127 if scheme.kind == "mxfp8" else 2**powers).to(scheme.scale_dtype)
        scales = swizzle(scales) if scheme.swizzled else scales
        gain = powers.new_full((1,), 0.5) if scheme.kind == "nvfp4" else None
        return QuantizedTensor(data, scales, scheme, (rows, cols), gain)

    def _size(self, real: int, least: int = 256) -> int:
        return least + real % 128 if self._small and real != 1 else real

    def _shape(self, matrix: Tensor, least_cols: int = 256) -> tuple[int, int]:
        """The rows of a column-major matrix are a stride too, so they keep their remainder."""
        rows, cols = matrix.shape
        free = self._small and matrix.stride(1) == 1
        return _ROWS if free else self._size(rows), self._size(cols, least_cols)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, **self._random)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, **self._random)

    def _gaussian(self, real: Tensor | None, shape: Sequence[int]) -> Any:
        return None if real is None else self._like(real, self._normal(*shape) + 0.5)

    def _filled(self, real: Tensor | None, value: float) -> Any:
        if real is None:
            return None
        return self._like(real, torch.full(real.shape, value, dtype=real.dtype, device="cpu"))

    def _bytes(self, real: Tensor, shape: Sequence[int]) -> Tensor:
        return self._like(real, self._integers(0, 256, *shape).to(torch.uint8).view(real.dtype))

    def _like(self, real: Tensor, values: Tensor) -> Tensor:
        """`values` with the dtype, the alignment and the kinds of strides of `real`."""
        strides, reach, real_reach = list(real.stride()), 1, 1
        for dim in sorted(range(real.dim()), key=real.stride):
            if self._small and (stride := strides[dim]) > 1:
                gap = 0 if stride == real_reach else 1 + (stride - reach - 1) % 16
                strides[dim] = reach + gap
            reach = max(reach, strides[dim] * values.shape[dim])
            real_reach = max(real_reach, real.stride(dim) * real.shape[dim])
        offset = real.data_ptr() % 16 // real.element_size()
        last = sum((size - 1) * step for size, step in zip(values.shape, strides, strict=True))
        memory = torch.empty(offset + last + 1, dtype=real.dtype, device="cpu")
        out = memory.as_strided(values.shape, strides, offset)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        out[distinct].copy_(values[distinct])
        return out


def _kind(tensor: Tensor, cols: int) -> tuple[object, ...]:
    """What decides how wide the accesses to a scale matrix may be."""
    return cols % 16, tensor.data_ptr() % 16, tensor.is_contiguous()
