"""Between a `GroupedTensor` of equal matrices, one below the other, and those matrices."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.grouped import GroupedTensor, even_groups
from fp8train.kernels.interface import allocate_grouped


def stack(
    matrix: Callable[[int], QuantizedTensor],
    number: int,
    scheme: Scheme,
    shape: tuple[int, int],
    device: torch.device,
) -> GroupedTensor:
    """`matrix(0)` to `matrix(number - 1)` as one tensor. Only one of them is held at a time."""
    rows, cols = shape
    like, groups = torch.empty(0, cols, device=device), even_groups(number, rows, device)
    out = allocate_grouped(like, groups, scheme, None, None).rowwise
    assert out is not None
    out.data.view(torch.uint8).zero_()
    (out.scales.view(torch.uint8) if scheme.swizzled else out.scales).zero_()
    for index in range(number):
        place, one = member(out, index, rows), matrix(index)
        place.data.copy_(one.data)
        place.scales.copy_(one.scales)
        if place.global_gain is not None and one.global_gain is not None:
            place.global_gain.copy_(one.global_gain)
    return out


def member(q: GroupedTensor, index: int, rows: int) -> QuantizedTensor:
    """A view of one matrix, which has `rows` rows without its padding."""
    data, scales, gain = _run(q, index, index + 1)
    scales = scales[:rows] if q.scheme.kind == "row" else scales
    return QuantizedTensor(data[:rows], scales, q.scheme, (rows, q.shape[1]), gain)


def members(q: GroupedTensor, start: int, stop: int) -> GroupedTensor:
    """A view of a run of matrices."""
    data, scales, gain = _run(q, start, stop)
    groups = even_groups(stop - start, q.shape[0] // q.groups.number, data.device)
    shape = (len(data), q.shape[1])
    return GroupedTensor(data, scales, q.scheme, shape, gain, groups=groups, across=False)


def _run(q: GroupedTensor, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each matrix is padded to whole tiles of scales, so it has an equal share of every tensor."""

    def share(tensor: Tensor) -> Tensor:
        size = len(tensor) // q.groups.number
        return tensor[start * size : stop * size]

    return share(q.data), share(q.scales), None if q.global_gain is None else share(q.global_gain)
