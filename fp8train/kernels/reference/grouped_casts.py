"""Quantizing a padded matrix, so that no scale spans two of its groups."""

import torch
from torch import Tensor

from fp8train.formats import Scheme
from fp8train.formats.grouped import GROUP_ROWS, GroupedTensor, Groups, gather_rows
from fp8train.kernels.interface import Delayed, GroupedCast, Producer, allocate_grouped
from fp8train.kernels.reference import noise, producers
from fp8train.kernels.reference.casts import cast_fp8_blocks, cast_nvfp4, guarded_gain, store
from fp8train.kernels.reference.rounding import gain_for, to_fp8


def grouped_cast(
    x: Tensor,
    groups: Groups,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    delayed: Delayed | None,
    counter: Tensor | None,
    producer: Producer | None,
) -> GroupedCast:
    out = allocate_grouped(x, groups, rowwise, columnwise, delayed)
    x = x.detach().float().contiguous()
    x = gather_rows(x if producer is None else producers.produce(x, producer), groups.sources)

    def gains_of(matrix: Tensor, scheme: Scheme) -> Tensor:
        amax = _group_amaxes(matrix.abs().nan_to_num_(0.0, 0.0), groups, by_column=False)
        if delayed is None or out.amax is None:
            return gain_for(amax, scheme.largest)
        lane = int(scheme.hadamard)
        out.amax[lane] = amax
        return guarded_gain(amax, scheme, delayed.gain[lane], delayed.window)

    copies = [q for q in (out.rowwise, out.columnwise) if q is not None]
    if copies[0].scheme.kind == "tensor":
        _cast_under(x, gains_of(x, copies[0].scheme), copies)
        return out
    for q in copies:
        scheme = q.scheme
        source = noise.rotate_columns(x) if scheme.hadamard else x
        if scheme.kind == "nvfp4":
            _cast_nvfp4(source, q, gains_of(source, scheme), counter)
        elif scheme.kind == "row" and q.across:
            amax = _group_amaxes(x.abs(), groups, by_column=True)
            _cast_under(x, gain_for(amax, scheme.largest, scheme.power_of_two), [q])
        else:
            cast_fp8_blocks(x.t().contiguous() if q.across else x, q)
    return out


def _group_amaxes(magnitudes: Tensor, groups: Groups, by_column: bool) -> Tensor:
    """`[groups]` or `[groups, cols]`. Magnitudes order as their bits do, with NaN on top."""
    runs, cols = len(groups.owners), magnitudes.shape[1]
    bits = magnitudes.view(torch.int32).view(runs, GROUP_ROWS, cols).amax(1)
    if not by_column:
        bits = torch.nn.functional.pad(bits, (0, 1)).amax(1, keepdim=True)
    owners = groups.owners.long()[:, None].expand_as(bits)
    amax = bits.new_zeros(groups.number, bits.shape[1]).scatter_reduce_(0, owners, bits, "amax")
    return (amax if by_column else amax[:, 0]).view(torch.float32)


def _cast_under(x: Tensor, gain: Tensor, copies: list[GroupedTensor]) -> None:
    """`gain` has a value, or a row of them, for each group."""
    owners = copies[0].groups.owners
    per_run = (gain[:, None] if gain.dim() == 1 else gain).index_select(0, owners)[:, None]
    runs = x.view(len(owners), GROUP_ROWS, x.shape[1])
    codes = to_fp8(runs, per_run, copies[0].scheme.dtype).view(x.shape)
    for q in copies:
        store(q, codes.t() if q.across else codes, gain.reciprocal())


def _cast_nvfp4(x: Tensor, q: GroupedTensor, gain: Tensor, counter: Tensor | None) -> None:
    assert q.global_gain is not None
    per_run = q.global_gain.copy_(gain).index_select(0, q.groups.owners)
    if q.across:
        per_block = per_run.repeat_interleave(GROUP_ROWS // q.scheme.block_cols)
        cast_nvfp4(x.t().contiguous(), q, per_block[None], counter, 1)
    else:
        cast_nvfp4(x, q, per_run.repeat_interleave(GROUP_ROWS)[:, None], counter, 0)
