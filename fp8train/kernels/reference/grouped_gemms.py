"""Grouped products on torch's `grouped_mm`: emulated quantized ones, and plain ones."""

import torch
from torch import Tensor

from fp8train.formats.grouped import GROUP_ROWS, GroupedTensor, Groups, gather_rows
from fp8train.formats.scheme import round_up
from fp8train.kernels.interface import GroupedEpilogue


def grouped_matmul(
    a: GroupedTensor, b: GroupedTensor, promote_every: int, epilogue: GroupedEpilogue
) -> Tensor:
    """Accumulates in fp32 whatever `promote_every` says."""
    groups, number, cols = a.groups, a.groups.number, epilogue.cols
    values = b.summed_values()
    if b.across:
        weights = values.view(cols, number, b.shape[1] // number).transpose(0, 1)
    else:
        weights = values.view(number, b.shape[0] // number, b.shape[1])
    out = multiply_rows(a.summed_values(), weights[:, :cols, : a.shape[1]], groups.starts)
    a_scales, b_scales = a.spanning_scales(), _scales_by_group(b)
    if a_scales is not None and b_scales is not None:
        out.mul_(a_scales * _by_row(b_scales[:, :cols], groups))
    return finish(out, groups, epilogue)


def grouped_outer(
    a: GroupedTensor, b: GroupedTensor, promote_every: int, out_dtype: torch.dtype
) -> Tensor:
    out = multiply_within(a.summed_values(), b.summed_values(), a.groups.starts)
    a_scales, b_scales = _scales_by_group(a), _scales_by_group(b)
    if a_scales is not None and b_scales is not None:
        out.mul_(a_scales[:, :, None] * b_scales[:, None, :])
    return out.to(out_dtype)


def sum_groups(x: Tensor, groups: Groups, factors: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    rows = gather_rows(x.float(), groups.sources)
    weights = rows.new_ones(groups.rows) if factors is None else factors
    return multiply_within(weights[None], rows.t(), groups.starts)[:, 0].to(out_dtype, copy=True)


def finish(out: Tensor, groups: Groups, epilogue: GroupedEpilogue) -> Tensor:
    """Apply the epilogue to a scaled product, whose tail may hold anything.

    The last step makes a new tensor, which torch 2.11 needs to compile an autograd function.
    """
    _, bias, out_dtype, places, _, factors = epilogue
    if bias is not None:
        out = out + _by_row(bias, groups)
    out = out.to(out_dtype)
    if places is None:
        tail = torch.arange(groups.rows, device=out.device) >= groups.starts[-1]
        return out.contiguous().masked_fill(tail[:, None], 0)
    terms = out.float() if factors is None else out * factors[:, None]
    total = terms.new_zeros(places.shape[0], out.shape[1])
    for column in places.unbind(1):
        total += gather_rows(terms, column)
    return total.to(out_dtype, copy=True)


def multiply_rows(a: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    """Each group of `a [rows, depth]` by its `weights [groups, cols, depth]`. The tail is unset."""
    if not a.numel() or not weights.numel():
        return a.new_zeros(a.shape[0], weights.shape[1])
    return _grouped_mm(a, weights, starts)


def multiply_within(a: Tensor, b: Tensor, starts: Tensor) -> Tensor:
    """`a @ b.T` over each group's columns."""
    if not a.numel() or not b.numel():
        return a.new_zeros(len(starts) - 1, a.shape[0], b.shape[0])
    return _grouped_mm(a, b, starts).masked_fill_((starts.diff() == 0)[:, None, None], 0)


def _grouped_mm(a: Tensor, b: Tensor, starts: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        out = torch.nn.functional.grouped_mm(_aligned(a), _aligned(b).mT, offs=starts[1:])
    return out.contiguous()


def _aligned(x: Tensor) -> Tensor:
    """`grouped_mm` wants matrices whose rows, or columns, start at multiples of 16 bytes."""
    step, (*outer, down, across) = 16 // x.element_size(), x.stride()
    by_rows, by_columns = across == 1 and down >= x.shape[-1], down == 1 and across >= x.shape[-2]
    strides = (*outer, max(down, across))
    if (by_rows or by_columns) and not x.data_ptr() % 16 and not any(s % step for s in strides):
        return x
    return x.new_empty(*x.shape[:-1], round_up(x.shape[-1], step))[..., : x.shape[-1]].copy_(x)


def _scales_by_group(q: GroupedTensor) -> Tensor | None:
    """The factors that follow the sum, as `[groups, rows or 1]`."""
    number = q.groups.number
    if q.scheme.kind == "row":
        return q.scales if q.across else q.scales.view(number, q.shape[0] // number)
    per_group = q.scales if q.scheme.kind == "tensor" else q.global_scale
    return None if per_group is None else per_group[:, None]


def _by_row(per_group: Tensor, groups: Groups) -> Tensor:
    return per_group.index_select(0, groups.owners.repeat_interleave(GROUP_ROWS))
