"""An input or a weight as the GEMMs need it: one matrix for forward, its transpose for backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.kernels import dispatch, layout
from fp8train.kernels.interface import Producer, allocate
from fp8train.scaling.caster import Caster

Matrix = QuantizedTensor | Tensor  # a plain tensor feeds a GEMM that stays in high precision
Saved = Sequence[Tensor | None]


class Restorer(Protocol):
    """Rebuilds the transpose in backward. It holds no activation: autograd saves those.

    `after` is the gradient. Work that depends on it stays in backward under a compiler.
    """

    def restore(self, saved: Saved, after: Tensor) -> Matrix: ...


class Operand(NamedTuple):
    matrix: Matrix
    saved: Saved = ()
    restorer: Restorer | None = None  # None if no gradient needs the transpose


class Prequantized(Tensor):
    """A weight that reaches its module already quantized, as sharding may deliver it."""

    codes: Tensor
    scales: Tensor
    global_gain: Tensor | None


class Stored(NamedTuple):
    """The transpose was quantized in forward."""

    scheme: Scheme
    shape: tuple[int, int]

    def restore(self, saved: Saved, after: Tensor) -> Matrix:
        data, scales, global_gain = saved
        assert data is not None and scales is not None
        return QuantizedTensor(data, scales, self.scheme, self.shape, global_gain)


class Unquantized:
    """The backward GEMM stays in high precision."""

    def restore(self, saved: Saved, after: Tensor) -> Matrix:
        assert saved[0] is not None
        return saved[0].mT


class Recast(NamedTuple):
    """The transpose is quantized in backward, under the gains that forward used."""

    caster: Caster
    training: bool
    record: bool  # whether this is the only cast that sees the matrix
    producer: str | None = None

    def restore(self, saved: Saved, after: Tensor) -> Matrix:
        x, *rest = saved
        assert x is not None
        producer = None if self.producer is None else Producer(self.producer, tuple(rest))
        cast = self.caster.cast(
            x, False, True, self.training, record=self.record, producer=producer, after=after
        )
        assert cast.columnwise is not None
        return cast.columnwise


def stored(matrix: Matrix, transpose: QuantizedTensor) -> Operand:
    saved = (transpose.data, transpose.scales, transpose.global_gain)
    return Operand(matrix, saved, Stored(transpose.scheme, transpose.shape))


def unwrap(weight: Prequantized, scheme: Scheme) -> QuantizedTensor:
    gain = weight.global_gain if scheme.kind == "nvfp4" else None
    shape = weight.shape[0], weight.shape[1]
    return QuantizedTensor(weight.codes, weight.scales, scheme, shape, gain)


def prequantized(weight: Prequantized, scheme: Scheme, backend: str, needed: bool) -> Operand:
    """What is saved is the weight's own memory, which sharding frees and refills for backward."""
    q = unwrap(weight, scheme)
    if not needed:
        return Operand(q)
    return Operand(q, (q.data, q.scales, q.global_gain), Transposed(scheme, q.shape, backend))


class Transposed(NamedTuple):
    """The transpose is made in backward from the same codes, so nothing is rounded twice."""

    scheme: Scheme
    shape: tuple[int, int]
    backend: str

    def restore(self, saved: Saved, after: Tensor | None = None) -> Matrix:
        data, scales, gain = saved
        assert data is not None and scales is not None
        q = QuantizedTensor(data, scales, self.scheme, self.shape, gain)
        return transpose(q, self.backend, after)


def transpose(q: QuantizedTensor, backend: str, after: Tensor | None) -> QuantizedTensor:
    """`layout.transpose`, traceable. Given a gradient as `after`, compilers keep it in backward."""
    if not dispatch.is_traced(q.data):
        return layout.transpose(q, backend)
    rows, cols = q.shape
    parts = torch.ops.fp8train.transposed(q.data, q.scales, q.scheme.key, cols, backend, after)
    return QuantizedTensor(parts[0], parts[1], q.scheme, (cols, rows), q.global_gain)


@torch.library.custom_op("fp8train::transposed", mutates_args=())
def _transpose(
    data: Tensor, scales: Tensor, scheme: str, cols: int, backend: str, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    q = QuantizedTensor(data, scales, Scheme.from_key(scheme), (data.shape[0], cols))
    out = layout.transpose(q, backend)
    return out.data, out.scales


@_transpose.register_fake
def _(data: Tensor, scales: Tensor, scheme: str, cols: int, *rest: Any) -> tuple[Tensor, Tensor]:
    out = allocate(Scheme.from_key(scheme), cols, data.shape[0], data)
    return out.data, out.scales
