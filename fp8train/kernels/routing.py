"""Laying rows out by group, on the device: every shape is known without reading a value."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8train.formats.grouped import GROUP_ROWS, Groups


class Rows(NamedTuple):
    """How the rows of one tensor relate to the padded matrix."""

    groups: Groups
    # [n, k]: the padded rows that each of its rows goes to, or -1. None if it is padded itself.
    places: Tensor | None


def from_counts(counts: Tensor, rows: int) -> Rows:
    """For rows that are sorted by group. Counts that are negative or too large are cut to fit."""
    bounds = _offsets(counts.long().clamp(0, rows)).clamp(max=rows)
    positions = torch.arange(rows, dtype=torch.int32, device=counts.device)
    groups, places = _pad(bounds, torch.searchsorted(bounds[1:], positions, right=True))
    return Rows(groups, places[:, None])


def from_ids(ids: Tensor, number: int) -> Rows:
    """For one row per id, in any order. An id outside `range(number)` has no place."""
    ids = ids.flatten()
    # A radix sort takes time in proportion to the width of its keys.
    keys = ids.long().clamp(-1, number).remainder(number + 1)
    keys, order = keys.to(torch.int16 if number < 2**15 else torch.int32).sort(stable=True)
    each = torch.arange(number + 1, dtype=keys.dtype, device=ids.device)
    groups, places = _pad(torch.searchsorted(keys, each, out_int32=True), keys.int())
    taken = order.index_select(0, groups.sources.clamp(min=0)).int()
    sources = torch.where(groups.sources < 0, -1, taken)
    places = torch.empty_like(places).scatter_(0, order, places)
    return Rows(Groups(groups.starts, groups.owners, sources), places[:, None])


def by_token(pairs: Rows, tokens: int, choices: int) -> Rows:
    """For one row per token, given `from_ids` of the tokens' `[tokens, choices]` ids."""
    (starts, owners, sources), places = pairs
    assert places is not None
    return Rows(Groups(starts, owners, sources // choices), places.view(tokens, choices))


def in_place(rows: Rows) -> Rows:
    """For the padded matrix itself."""
    starts, owners, sources = rows.groups
    own = torch.arange(sources.shape[0], dtype=torch.int32, device=sources.device)
    return Rows(Groups(starts, owners, torch.where(sources < 0, -1, own)), None)


def spread(values: Tensor, rows: Rows) -> Tensor:
    """One fp32 value per padded row, from one per place; 0 in the padding. Differentiable."""
    assert rows.places is not None
    # Those without a place all go to a first element, which is dropped.
    index = rows.places.flatten().long() + 1
    spare = values.new_zeros(rows.groups.rows + 1, dtype=torch.float32)
    return spare.scatter(0, index, values.flatten().float())[1:].clone()


def _offsets(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def _pad(bounds: Tensor, keys: Tensor) -> tuple[Groups, Tensor]:
    """The groups of sorted rows, and each row's place.

    Group `g` has the rows from `bounds[g]` to `bounds[g + 1]`. `keys` has each row's group, and
    the number of groups for a row past the last.
    """
    number, rows, device = bounds.shape[0] - 1, keys.shape[0], keys.device
    # The most that any routing needs, since only a group with a row is padded.
    runs = (rows + (GROUP_ROWS - 1) * min(number, rows)) // GROUP_ROWS
    starts = (_offsets((bounds.diff() + (GROUP_ROWS - 1)) // GROUP_ROWS) * GROUP_ROWS).int()
    shift = starts - bounds.int()
    padded = torch.arange(runs * GROUP_ROWS, dtype=torch.int32, device=device)
    tops = torch.arange(runs, dtype=torch.int32, device=device) * GROUP_ROWS
    owners = torch.searchsorted(starts[1:], tops, right=True, out_int32=True).clamp(max=number - 1)
    sources = padded.view(runs, GROUP_ROWS) - shift.index_select(0, owners)[:, None]
    sources = torch.where(sources < bounds[1:].index_select(0, owners)[:, None], sources, -1)
    places = torch.where(keys < number, padded[:rows] + shift.index_select(0, keys), -1)
    return Groups(starts, owners, sources.flatten()), places
