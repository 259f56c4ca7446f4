"""The input and the weights of a grouped layer, as its GEMMs need them."""

import functools
from typing import NamedTuple

from torch import Tensor

from fp8train.formats import Scheme
from fp8train.formats.grouped import GroupedTensor, Groups, gather_rows
from fp8train.kernels.grouped_ops import from_tensors, to_tensors
from fp8train.kernels.interface import Producer
from fp8train.kernels.reference.producers import produce
from fp8train.modules.function import Gemms
from fp8train.modules.operands import Matrix, Operand, Saved, Unquantized
from fp8train.scaling.grouped_caster import GroupedCaster


class StoredGroups(NamedTuple):
    """The transpose was quantized in forward."""

    scheme: Scheme
    cols: int
    across: bool

    def restore(self, saved: Saved, after: Tensor) -> Matrix:
        return from_tensors(saved, self.scheme, self.cols, self.across)


class RecastWeights(NamedTuple):
    """The transposed weights are quantized in backward, under the gains that forward used."""

    caster: GroupedCaster
    training: bool
    record: bool  # whether this is the only cast that sees the weights

    def restore(self, saved: Saved, after: Tensor) -> Matrix:
        weights, starts, owners, sources = saved
        assert weights is not None and starts is not None
        assert owners is not None and sources is not None
        routed = Groups(starts, owners, sources)
        cast = self.caster.cast_weights(
            weights, False, True, self.training, record=self.record, after=after, routed=routed
        )
        assert cast.columnwise is not None
        return cast.columnwise


def _stored(matrix: Matrix, transpose: GroupedTensor) -> Operand:
    restorer = StoredGroups(transpose.scheme, transpose.shape[1], transpose.across)
    return Operand(matrix, to_tensors(transpose), restorer)


def activation(x: Tensor, gated: bool, factors: Tensor | None) -> tuple[Tensor, Producer | None]:
    """A cast's arguments for `x`, or for SwiGLU of its halves, times `factors`."""
    x = x.detach()
    if gated:
        half = x.shape[1] // 2
        return x[:, :half], Producer("expert", (x[:, half:], factors))
    return x, None if factors is None else Producer("expert", (None, factors))


def padded_rows(x: Tensor, groups: Groups, producer: Producer | None = None) -> Tensor:
    """What a grouped cast would quantize, for a GEMM that stays in high precision."""
    return gather_rows(x if producer is None else produce(x, producer), groups.sources)


def input_operand(
    caster: GroupedCaster,
    gemms: Gemms,
    x: Tensor,
    groups: Groups,
    gated: bool,
    transposed: bool,
    training: bool,
) -> Operand:
    """`x` for the forward GEMM and, if `transposed`, quantized for the weights' gradient."""
    x, producer = activation(x, gated, None)
    rowwise, matrix, transpose = gemms.forward.quantized, None, None
    if rowwise or transposed:
        cast = caster.cast_rows(x, groups, rowwise, transposed, training, producer=producer)
        matrix, transpose = cast.rowwise, cast.columnwise
    forward = padded_rows(x, groups, producer) if matrix is None else matrix
    return Operand(forward) if transpose is None else _stored(forward, transpose)


def weight_operand(
    caster: GroupedCaster,
    gemms: Gemms,
    weights: Tensor,
    routed: Groups,
    needed: bool,
    training: bool,
    recompute: bool,
    cached: Tensor | None,
) -> Operand:
    """`[groups, out, in]` for the forward GEMM and, if `needed`, for the input's gradient.

    `cached` is the parameter, if one cast of it is to serve the whole step.
    """
    rowwise, backward = gemms.forward.quantized, needed and gemms.grad_input.quantized
    columnwise, matrix, transpose = backward and not recompute, None, None
    if rowwise or columnwise:
        if cached is None:
            cast = caster.cast_weights(weights, rowwise, columnwise, training, routed=routed)
        else:
            once = functools.partial(caster.cast_weights, routed=routed)
            cast = caster.cast_cached(cached, once, weights, rowwise, columnwise, training)
            caster.record(cast, routed)  # other experts may be idle than when it was made
        matrix, transpose = cast.rowwise, cast.columnwise
    forward = matrix if matrix is not None and rowwise else weights.detach()
    if columnwise and transpose is not None:
        return _stored(forward, transpose)
    if backward:
        restorer = RecastWeights(caster, training, not rowwise)
        return Operand(forward, (weights.detach(), *routed), restorer)
    return Operand(forward, (weights.detach(),), Unquantized()) if needed else Operand(forward)
