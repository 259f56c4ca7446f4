"""Applying a function that splits, joins and renames tensors to entries, without reading them.

The function runs once, on meta tensors. Its steps are then replayed on row numbers, which shows
where each row goes. So quantized rows keep their bytes, and one expert is read without the others.
Results that are not made of whole rows are computed in high precision, when they are read.
"""

import bisect
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8train.checkpoint import rows
from fp8train.checkpoint.contents import Entry, Layer, Plain, Quantized, Stack
from fp8train.checkpoint.huggingface.tracing import Call, Traced, replay
from fp8train.checkpoint.notes import Notes

_MOVES = {"cat", "chunk", "clone", "contiguous", "split", "squeeze", "stack", "transpose"}


class Made(NamedTuple):
    entry: Entry
    sources: frozenset[str]
    only_renamed: bool


class _NotRows(Exception):
    """A result is not made of its sources' whole rows."""


def rearrange(
    entries: Mapping[str, Entry],
    function: Callable[[dict[str, Any]], Mapping[str, Any]],
    note: Notes | None,
) -> dict[str, Made]:
    """The entries that `function` makes. Without a `note`, those it changes are dequantized."""
    metas = {k: Traced.source(k, _plain(v).dtype, v.shape) for k, v in entries.items()}
    results, made, groups = function(metas), {}, defaultdict(dict)  # type: ignore[var-annotated]
    for key, result in results.items():
        if result.call is None:
            made[key] = Made(entries[next(iter(result.sources))], result.sources, True)
        else:
            groups[result.sources][key] = result
    # Consecutive results often come from one matrix, or from one computation.
    latest = functools.lru_cache(1)(lambda read: read())
    for keys, group in groups.items():
        sources = {key: entries[key] if note else _plain(entries[key]) for key in sorted(keys)}
        try:
            built = _by_rows(group, sources, latest, note)
        except _NotRows:
            built = _computed(group, sources, latest)
        made |= {key: Made(entry, keys, False) for key, entry in zip(group, built, strict=True)}
    return {key: made[key] for key in results}


def _plain(entry: Entry, master: bool = False) -> Any:
    quantized = isinstance(entry, Quantized)
    return entry.unquantized(torch.float32, master=master) if quantized else entry  # type: ignore


def _computed(
    group: Mapping[str, Traced], sources: Mapping[str, Entry], latest: Any
) -> list[Entry]:
    def compute() -> list[Tensor]:
        return replay(list(group.values()), lambda key: _plain(sources[key], master=True).read())

    def read(place: int) -> Tensor:
        return latest(compute)[place].contiguous()

    return [
        Plain(result.dtype, tuple(result.shape), functools.partial(read, place))
        for place, result in enumerate(group.values())
    ]


def _by_rows(
    group: Mapping[str, Traced], sources: Mapping[str, Entry], latest: Any, note: Notes | None
) -> list[Entry]:
    """Row `r`, counted through all the sources, stands as the two columns `2r` and `2r + 1`."""
    matrices: list[rows.Matrix] = []
    numbers, starts = {}, [0]
    for key, entry in sources.items():
        own, first = _matrices(entry), starts[-1]
        height = _size(own[0])[0]
        matrices += own
        starts += [first + height * (index + 1) for index in range(len(own))]
        pairs = torch.arange(2 * first, 2 * starts[-1], device="cpu")
        pairs = pairs.view(*entry.shape[:-2], height, 2)
        numbers[key] = pairs.mT if getattr(getattr(entry, "record", 0), "transposed", 0) else pairs
    try:
        results = replay(list(group.values()), numbers.__getitem__, _move_numbers)
    except (IndexError, RuntimeError):  # such as a cut through the columns
        raise _NotRows from None

    def matrix_of(key: str, pairs: Tensor, cols: int) -> rows.Matrix:
        pieces = [_piece(matrices[at], index, cols, latest) for at, index in _runs(pairs, starts)]
        if note and len(pieces) > 1 and (shared := rows.share_global_gain(dict(enumerate(pieces)))):
            note("requantized under one global scale, since the model joins its parts", key)
            pieces = [shared.get(place, piece) for place, piece in enumerate(pieces)]
        return rows.join(pieces)

    built: list[Entry] = []
    for (key, meta), pairs in zip(group.items(), results, strict=True):
        if pairs.dim() not in (2, 3):
            raise _NotRows
        transposed = pairs.shape[-1] != 2 or (pairs.shape[-2] == 2 and not _is_rows(pairs))
        *leading, height, cols = (meta.mT if transposed else meta).shape
        pairs = pairs.mT if transposed else pairs
        if pairs.shape != (*leading, height, 2):
            raise _NotRows
        if leading:
            built.append(rows.stack([matrix_of(key, one, cols) for one in pairs], transposed))
        else:
            built.append(rows.stored(matrix_of(key, pairs, cols), transposed))
    return built


def _runs(pairs: Tensor, starts: list[int]) -> Iterator[tuple[int, slice | Tensor]]:
    """For each run of rows from one matrix, its place in `starts`, and the rows within it."""
    first, odd = divmod(int(pairs[0, 0]), 2)
    stop = first + len(pairs)
    if not odd and torch.equal(pairs.flatten(), torch.arange(2 * first, 2 * stop, device="cpu")):
        for at in range(bisect.bisect(starts, first) - 1, bisect.bisect_left(starts, stop)):
            yield at, slice(max(first - starts[at], 0), min(stop, starts[at + 1]) - starts[at])
        return
    if not _is_rows(pairs):
        raise _NotRows
    index = pairs[:, 0] // 2
    owners = torch.bucketize(index, torch.tensor(starts, device="cpu"), right=True) - 1
    owners, counts = owners.unique_consecutive(return_counts=True)
    for at, run in zip(owners.tolist(), index.split(counts.tolist()), strict=True):
        begin, in_order = int(run[0]) - starts[at], bool((run.diff() == 1).all())
        yield at, slice(begin, begin + len(run)) if in_order else run - starts[at]


def _matrices(entry: Entry) -> Sequence[rows.Matrix]:
    if isinstance(entry, Stack):
        return [entry.member(index) for index in range(entry.record.groups)]
    if 0 in entry.shape:
        raise _NotRows
    if isinstance(entry, Plain) and (part := entry.part) is not None:
        reads = (functools.partial(part, index) for index in range(entry.shape[0]))
        return [Plain(entry.dtype, entry.shape[1:], read) for read in reads]
    if len(entry.shape) != 2:
        raise _NotRows
    return [entry]  # type: ignore[list-item]


def _size(matrix: rows.Matrix) -> tuple[int, ...]:
    return matrix.record.shape if isinstance(matrix, Layer) else matrix.shape


def _is_rows(pairs: Tensor) -> bool:
    if pairs.dim() < 2 or pairs.shape[-1] != 2:
        return False
    return bool(((pairs[..., 0] % 2 == 0) & (pairs[..., 1] == pairs[..., 0] + 1)).all())


def _move_numbers(call: Call, args: Any, kwargs: Any) -> Any:
    name = call.function.__name__
    if name in _MOVES:
        return call.function(*args, **kwargs)
    same_columns = name in ("view", "reshape") and call.shape[-1] == call.arguments[0][0].shape[-1]
    if same_columns and _is_rows(args[0]):
        return args[0].reshape(*call.shape[:-1], 2)
    raise _NotRows


def _piece(matrix: Any, index: slice | Tensor, cols: int, latest: Any) -> rows.Matrix:
    height, width = _size(matrix)
    if width != cols:
        raise _NotRows
    if isinstance(index, slice) and index == slice(0, height):
        return matrix
    return rows.take(
        dataclasses.replace(matrix, read=functools.partial(latest, matrix.read)), index
    )
