"""Small inputs that make a backend's function launch the same machine code as given real ones.

Triton compiles a kernel anew for each dtype, for each pointer's alignment to 16 bytes, and for
sizes and strides that are 1 or multiples of 16. A compiler may get any one of these wrong, so a
sample keeps them all. Its values are seeded, and it lies on the CPU.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.swizzle import swizzled_size
from fp8train.kernels import reference
from fp8train.kernels.adamw_samples import AdamWSamples
from fp8train.kernels.grouped_samples import GroupedSamples
from fp8train.kernels.interface import Delayed, Epilogue, Producer, Slot, as_matrix
from fp8train.kernels.sample_tensors import ROWS, Cases


class Samples(GroupedSamples, AdamWSamples):
    """A method named as a backend's function takes its arguments, and yields others like them."""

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
        for real, rows, exponent in ((a, ROWS if self._small else a.shape[0], 1), (b, cols, -4)):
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


def _kind(tensor: Tensor, cols: int) -> tuple[object, ...]:
    """What decides how wide the accesses to a scale matrix may be."""
    return cols % 16, tensor.data_ptr() % 16, tensor.is_contiguous()
