"""What a grouped cast lost, group by group. Nothing syncs, and nothing loops over groups.

A run of 128 padded rows lies in one group, so runs are measured and then pooled.
"""

import dataclasses
import math

import torch
from torch import Tensor

from fp8train.formats.elements import decode
from fp8train.formats.grouped import GROUP_ROWS, GroupedTensor, Groups, gather_rows
from fp8train.formats.scheme import HADAMARD_SIZE
from fp8train.formats.swizzle import tile_counts
from fp8train.health.measure import as_marks, chunk_rows, is_mark, sums_of
from fp8train.kernels.interface import Producer
from fp8train.kernels.reference.noise import rotate_columns
from fp8train.kernels.reference.producers import produce


def add_by_group(per_run: Tensor, groups: Groups) -> Tensor:
    return per_run.new_zeros(groups.number).index_add_(0, groups.owners, per_run)


def rows_by_group(groups: Groups) -> Tensor:
    """Each group's rows, without padding."""
    return add_by_group((groups.sources >= 0).view(-1, GROUP_ROWS).sum(1), groups)


def nonfinite_by_group(q: GroupedTensor) -> Tensor:
    """Whether each group of the cast held inf or NaN."""
    marked = q.data if q.scheme.kind == "tensor" else _scale_matrix(q)
    if marked is None:
        return is_mark(q.scales.amax(1))
    peaks = _split_runs(as_marks(marked), q).amax((0, 2) if q.across else (1, 2))
    return add_by_group(is_mark(peaks).int(), q.groups) > 0


@torch.no_grad()
def measure_groups(x: Tensor, producer: Producer | None, q: GroupedTensor) -> Tensor:
    """`Sums` for each group of `q`, which was cast from `x` through `producer`."""
    runs, step = len(q.groups.owners), chunk_rows(x.shape[1]) // GROUP_ROWS
    parts = [
        _measure_runs(x, producer, _some_runs(q, first, min(step, runs - first)))
        for first in range(0, runs, step)
    ]
    return pool(torch.cat(parts), q.groups.owners, q.groups.number)


def pool(sums: Tensor, owners: Tensor, number: int) -> Tensor:
    """Rows of `Sums` as one row for each of `number` owners."""
    index = owners.long()

    def extreme(values: Tensor, which: str, start: float) -> Tensor:
        return values.new_full((number,), start).scatter_reduce_(0, index, values, which)

    amax = extreme(sums[:, 0], "amax", 0.0)
    to_unit = (sums[:, 0] / amax[index].clamp(min=torch.finfo(torch.float32).tiny)).square()
    terms = torch.cat([sums[:, 1:3] * to_unit[:, None], sums[:, 3:7]], dim=1)
    totals = terms.new_zeros(number, terms.shape[1]).index_add_(0, index, terms)
    least, greatest = extreme(sums[:, 7], "amin", math.inf), extreme(sums[:, 8], "amax", 0.0)
    return torch.column_stack([amax, totals, least, greatest])


def _measure_runs(x: Tensor, producer: Producer | None, q: GroupedTensor) -> Tensor:
    scheme, (_, owners, sources) = q.scheme, q.groups

    def gathered(tensor: Tensor) -> Tensor:
        return gather_rows(tensor if tensor.dim() == 2 else tensor[:, None], sources)

    def by_run(matrix: Tensor) -> Tensor:
        return (matrix.t() if q.across else matrix).unflatten(0, (-1, GROUP_ROWS))

    source, real = gathered(x).float(), sources >= 0
    if producer is not None:
        up, factors = (None if tensor is None else gathered(tensor) for tensor in producer.tensors)
        factors = None if factors is None else factors[:, 0]
        source = produce(source, Producer("expert", (up, factors)))
    if scheme.hadamard:  # it spreads a group's last rows over all of their 16
        source = rotate_columns(source)
        real = real[::HADAMARD_SIZE].repeat_interleave(HADAMARD_SIZE)
    return sums_of(
        source.unflatten(0, (-1, GROUP_ROWS)),
        by_run(decode(q.data, scheme.element)[:, : q.shape[1]]),
        by_run(q.dequantize()),
        scheme,
        q.scales[owners] if scheme.kind == "tensor" else None,
        None if q.global_gain is None else q.global_gain[owners][:, None, None],
        real.view(-1, GROUP_ROWS, 1),
    )


def _some_runs(q: GroupedTensor, first: int, count: int) -> GroupedTensor:
    """That part of `q`. Its `starts`, and the scales that span runs, stay those of the whole."""
    axis, height = int(q.across), count * GROUP_ROWS

    def cut(matrix: Tensor) -> Tensor:
        return _split_runs(matrix, q).narrow(axis, first, count).flatten(axis, axis + 1)

    scales = q.scales
    if (matrix := _scale_matrix(q)) is not None:
        scales = cut(matrix).flatten() if q.scheme.swizzled else cut(matrix)
    starts, owners, sources = q.groups
    groups = Groups(
        starts, owners.narrow(0, first, count), sources.narrow(0, first * GROUP_ROWS, height)
    )
    shape = (q.shape[0], height) if q.across else (height, q.shape[1])
    return dataclasses.replace(q, data=cut(q.data), scales=scales, shape=shape, groups=groups)


def _scale_matrix(q: GroupedTensor) -> Tensor | None:
    """The scales, with their runs along the axis that the data has them; None if they span runs."""
    if q.scheme.kind == "tensor" or (q.scheme.kind == "row" and q.across):
        return None
    if q.scheme.swizzled:
        return q.scales.view(tile_counts(*q.shape)[0], -1)
    return q.scales


def _split_runs(matrix: Tensor, q: GroupedTensor) -> Tensor:
    return matrix.unflatten(int(q.across), (len(q.groups.owners), -1))
