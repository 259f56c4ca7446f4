"""An input or a weight as the GEMMs need it: one matrix for forward, its transpose for backward."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.kernels.interface import Producer
from fp8train.modules.caster import Caster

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
        return saved[0].t()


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
