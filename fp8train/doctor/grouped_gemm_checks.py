"""The grouped GEMMs against fp64 on the same operands, one group at a time."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from fp8train.doctor.cast_checks import repeats
from fp8train.doctor.gemm_checks import PAIRS
from fp8train.formats import Scheme
from fp8train.formats.grouped import GROUP_ROWS, GroupedTensor, Groups, even_groups
from fp8train.kernels import backends, reference, routing
from fp8train.kernels.bounds import PROMOTION_DEPTH, error_bound
from fp8train.kernels.compare import Poisoned, same_bits, within
from fp8train.kernels.interface import GroupedEpilogue
from fp8train.kernels.samples import Samples
from fp8train.kernels.self_check import copy_to

# Makes a padded matrix, or with `across` its transpose, from its groups, columns and scheme.
Maker = Callable[[Groups, int, Scheme, bool], GroupedTensor]


def gaussian(groups: Groups, cols: int, scheme: Scheme, across: bool) -> GroupedTensor:
    """Values whose size differs from row to row, and so from group to group."""
    rows = max(int(groups.sources.max()) + 1, 1)
    x = (torch.randn(rows, cols) * 2.0 ** torch.randint(-3, 4, (rows, 1))).to(groups.starts.device)
    rowwise, columnwise = (None, scheme) if across else (scheme, None)
    cast = reference.grouped_cast(x, groups, rowwise, columnwise, None, None, None)
    q = cast.columnwise if across else cast.rowwise
    assert q is not None
    return q


def integers(groups: Groups, cols: int, scheme: Scheme, across: bool) -> GroupedTensor:
    """Elements of -1, 0 or 1 under power-of-two scales, which any accumulator sums exactly.

    Padded rows hold values too, since a GEMM cannot tell them from others.
    """
    shape = (cols, groups.rows) if across else (groups.rows, cols)
    q, number = Samples().integer_matrix(*shape, scheme), groups.number
    per_group = 2.0 ** (torch.arange(number) % 5 - int(torch.randint(5, ())))
    scales, gain = q.scales, None if q.global_gain is None else per_group
    if scheme.kind == "tensor":
        scales = per_group
    elif scheme.kind == "row" and across:
        scales = 2.0 ** torch.randint(-3, 3, (number, cols))
    elif not scheme.swizzled:
        scales = scales * 2.0 ** torch.randint(2, scales.shape)
    made = GroupedTensor(q.data, scales, scheme, shape, gain, groups=groups, across=across)
    return copy_to(made, groups.starts.device)


def weights(
    make: Maker, groups: Groups, cols: int, depth: int, scheme: Scheme, across: bool
) -> GroupedTensor:
    """A `[cols, depth]` matrix for each of `groups`, in either layout."""
    height, width = (depth, cols) if across else (cols, depth)
    return make(even_groups(groups.number, height, groups.starts.device), width, scheme, across)


def each_group(q: GroupedTensor) -> Iterator[Tensor]:
    """Each group's dequantized values, with its padding."""
    values, starts = q.dequantize(), q.groups.starts.tolist()
    for start, end in pairwise(starts):
        yield values[:, start:end] if q.across else values[start:end]


def matmul_bound(
    a: GroupedTensor, b: GroupedTensor, interval: int, epilogue: GroupedEpilogue
) -> tuple[Tensor, Tensor]:
    """`error_bound` for the padded product. Its tail must be zeros."""
    cols, bias, dtype, *_ = epilogue
    mode = _mode(a, interval)
    parts = [
        error_bound(
            x, w[:cols, : a.shape[1]], None if bias is None else bias[at], mode, dtype, interval
        )
        for at, (x, w) in enumerate(zip(each_group(a), each_group(b), strict=True))
    ]
    tail = parts[0][0].new_zeros(a.shape[0] - int(a.groups.starts[-1]), cols)
    exact, allowed = (torch.cat([*side, tail]) for side in zip(*parts, strict=True))
    return exact, allowed


def outer_bound(
    a: GroupedTensor, b: GroupedTensor, interval: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    pairs = zip(each_group(a), each_group(b), strict=True)
    parts = [error_bound(x, y, None, _mode(a, interval), dtype, interval) for x, y in pairs]
    exact, allowed = map(torch.stack, zip(*parts, strict=True))
    return exact, allowed


def _mode(a: GroupedTensor, interval: int) -> str:
    return ("promoted" if interval else "fast") if a.data.is_cuda else "fp32"


def _cases(device: torch.device) -> list[tuple[list[int], int, int, torch.dtype, Maker, bool]]:
    """The groups' sizes, K, N, the output's dtype, the values, and whether the weights lie across.

    The worst-case bound is wide on a GPU. On integers, one wrong element cannot hide.
    """
    few, many = [3, 0, 1], [0, 4100, 1, 0, 128, *range(900, 1300, 37), 0]
    if device.type != "cuda":
        return [
            (few, 40, 48, torch.bfloat16, gaussian, False),
            (few, 40, 50, torch.float32, integers, True),
        ]
    shapes = [
        (many, 1040, 2064, torch.bfloat16),
        (few, 40, 50, torch.float32),
        (many, 768, 1536, torch.float32),
    ]
    makers = (gaussian, integers)
    return [(*s, make, across) for s in shapes for make in makers for across in (False, True)]


def grouped_gemm(device: torch.device, pair: str) -> None:
    """Ragged rows, with the weights in both layouts, and a ragged reduction."""
    backend, (first, second, interval) = backends.resolve("triton", device), PAIRS[pair]
    longer = interval if interval > PROMOTION_DEPTH else 0  # or a sum would be one short chunk
    for counts, width, cols, dtype, make, across in _cases(device):
        what = f"{pair} {[len(counts), width, cols]} to {dtype}, on {make.__name__}"
        groups, depth = _sorted(counts, device), width + longer
        bias = torch.randint(-4, 5, (len(counts), cols)).to(device, dtype)
        epilogue = GroupedEpilogue(cols, bias if dtype == torch.bfloat16 else None, dtype)
        a, b = make(groups, depth, first, False), weights(make, groups, cols, depth, second, across)
        name, exactly = f"{'across' if across else 'stacked'} {what}", make is integers
        _compare(name, backend.grouped_matmul, matmul_bound, (a, b, interval, epilogue), exactly)

        groups = _sorted([counts[0] + longer, *counts[1:]], device)
        a, b = make(groups, width, first, True), make(groups, cols, second, True)
        outer = (a, b, interval, dtype)
        _compare(f"outer {what}", backend.grouped_outer, outer_bound, outer, exactly)


def _sorted(counts: list[int], device: torch.device) -> Groups:
    return routing.from_counts(torch.tensor(counts, device=device), sum(counts)).groups


def _compare(
    what: str,
    multiply: Callable[..., Tensor],
    bound: Callable[..., tuple[Tensor, Tensor]],
    arguments: tuple,
    exactly: bool,
) -> None:
    with Poisoned():
        got, *others = [multiply(*arguments) for _ in range(repeats(arguments[0].data.device))]
    exact, allowed = bound(*arguments)
    within(what, got, *((exact.to(got.dtype), 0.0) if exactly else (exact, allowed)))
    for again in others:
        same_bits(f"{what}, repeated", again, got)


def places(device: torch.device) -> None:
    """Rows that go straight to their places, and sums of several, against the reference."""
    backend, (first, second, interval) = backends.resolve("triton", device), PAIRS["row fast"]
    tokens, cols = (4099, 2064) if device.type == "cuda" else (13, 144)
    for choices, dtype in ((1, torch.float32), (3, torch.bfloat16)):
        ids = torch.randint(4, (tokens, choices)).to(device)  # 3 is no group's
        groups, slots = routing.by_token(routing.from_ids(ids, 3), tokens, choices)
        a = integers(groups, GROUP_ROWS, first, False)
        b = weights(integers, groups, cols, GROUP_ROWS, second, False)
        bias = torch.randint(-4, 5, (3, cols)).to(device, dtype)
        factors = torch.rand(groups.rows).to(device) if choices == 3 else None
        arguments = (
            a,
            b,
            interval,
            GroupedEpilogue(cols, bias, dtype, slots, groups.sources, factors),
        )
        with Poisoned():
            got = backend.grouped_matmul(*arguments)
        expected = reference.grouped_matmul(*copy_to(arguments, torch.device("cpu")))
        within(f"{choices} places to {dtype}", got, expected, 0.0)
