"""The grouped GEMMs of both backends, against a loop over the groups in fp64."""

import contextlib
import json
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.doctor.gemm_checks import PAIRS
from fp8train.doctor.grouped_gemm_checks import integers, weights
from fp8train.formats import Scheme
from fp8train.formats.swizzle import swizzle
from fp8train.kernels import reference, routing, triton
from fp8train.kernels.compare import Poisoned, within
from fp8train.kernels.interface import GroupedEpilogue
from fp8train.kernels.self_check import copy_to
from fp8train.kernels.triton import runtime
from fp8train.kernels.triton.grouped_gemms import grouped_choice
from tests.grouped_support import sorted_rows
from tests.support import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

interpreted = pytest.mark.skipif(not runtime.INTERPRETED, reason="a GPU runs only its own paths")

# Two more, which mix the kinds of scales or have e5m2 on the right. The second has short chunks.
PAIRS = PAIRS | {
    "tensor by row": (Scheme("tensor"), Scheme("row", "e5m2"), 0),
    "row by tensor": (Scheme("row"), Scheme("tensor", "e5m2"), 256),
}
# Who multiplies, and what. "triton" is the GPU at hand, or else sm_90.
PATHS = [
    *(("reference", pair) for pair in PAIRS),
    *(("triton", p) for p in ("tensor by row", "row by tensor", "blockwise 128×128", "nvfp4")),
    *(("sm_89", p) for p in ("row by tensor", "blockwise 1×128")),
    ("sm_100", "nvfp4"),
    ("sm_120", "mxfp8"),
]


def run(where, function, *arguments):
    if where.startswith("sm_") and not runtime.INTERPRETED:
        pytest.skip("a GPU runs only its own paths")
    with contextlib.ExitStack() as stack:
        if where.startswith("sm_"):
            stack.enter_context(runtime.pretend(runtime.TARGETS[where]._replace(processors=2)))
        backend, device = (reference, "cpu") if where == "reference" else (triton, DEVICE)
        arguments = copy_to(arguments, torch.device(device))
        with Poisoned():
            return getattr(backend, function)(*arguments).cpu()


def spans(q):
    starts = q.groups.starts.tolist()
    return [slice(start, end) for start, end in pairwise(starts)]


def looped_matmul(a, b, cols, bias):
    x, w = a.dequantize().double(), b.dequantize().double()
    out = x.new_zeros(len(x), cols)
    for group, (rows, own) in enumerate(zip(spans(a), spans(b), strict=True)):
        matrix = w[:, own] if b.across else w[own]
        out[rows] = x[rows] @ matrix[:cols, : x.shape[1]].t() + (0 if bias is None else bias[group])
    return out


def looped_outer(a, b):
    x, y = a.dequantize().double(), b.dequantize().double()
    return torch.stack([x[:, own] @ y[:, own].t() for own in spans(a)])


def spoil(q, group):
    """NaN in all of a group's scales, and in its elements if their type has one."""
    own, scheme = spans(q)[group], q.scheme

    def part(matrix, rows, cols):
        size = cols if q.across else rows
        cut = slice(own.start // size, own.stop // size)
        return matrix[:, cut] if q.across else matrix[cut]

    if scheme.element != "e2m1":
        part(q.data.view(torch.uint8), 1, 1).fill_(0x7F)
    if scheme.swizzled:
        scales = q.compact_scales()
        part(scales.view(torch.uint8), 1, scheme.block_cols).fill_(0xFF)
        q.scales = swizzle(scales)
    elif scheme.kind == "block":
        part(q.scales, scheme.block_rows, 128).fill_(torch.nan)
    else:
        q.scales[own if scheme.kind == "row" and not q.across else group] = torch.nan
    if q.global_gain is not None:
        q.global_gain[group] = torch.nan


def check_matmul(where, pair, groups, depth, cols, across, dtype, spoiled=()):
    first, second, interval = PAIRS[pair]
    a, b = (
        integers(groups, depth, first, False),
        weights(integers, groups, cols, depth, second, across),
    )
    bias = torch.randint(-4, 5, (groups.number, cols)).to(dtype)
    expected = looped_matmul(a, b, cols, bias).to(dtype)
    for group in spoiled:
        spoil(a, group), spoil(b, group)
        expected[spans(a)[group]] = torch.nan
    got = run(where, "grouped_matmul", a, b, interval, GroupedEpilogue(cols, bias, dtype))
    assert got.dtype == dtype
    within(f"across={across}", got, expected, 0.0)


def check_outer(where, pair, groups, rows, cols, dtype, spoiled=()):
    first, second, interval = PAIRS[pair]
    a, b = integers(groups, rows, first, True), integers(groups, cols, second, True)
    expected = looped_outer(a, b).to(dtype)
    for group in spoiled:
        spoil(a, group), spoil(b, group)
        if groups.starts[group] < groups.starts[group + 1]:
            expected[group] = torch.nan
    got = run(where, "grouped_outer", a, b, interval, dtype)
    assert got.dtype == dtype
    within("outer", got, expected, 0.0)


@pytest.mark.parametrize(("where", "pair"), PATHS)
def test_groups_are_right_beside_ones_full_of_nan(where, pair):
    """Sizes are odd multiples of 128 once padded, so that wide tiles and long steps overhang."""
    groups, spoiled = sorted_rows([5, 1, 0, 130], spare=127).groups, (1, 2)
    check_matmul(where, pair, groups, 300, 40, True, torch.bfloat16, spoiled)
    check_matmul(where, pair, groups, 100, 35, False, torch.float32, spoiled)
    check_outer(where, pair, groups, 19, 40, torch.float32, spoiled)


@pytest.mark.parametrize("counts", [[0, 0], [0, 128, 0]], ids=str)
@pytest.mark.parametrize(
    ("where", "pair"),
    [
        ("reference", "row by tensor"),
        ("triton", "row by tensor"),
        ("sm_89", "blockwise 128×128"),
        ("sm_100", "nvfp4"),
    ],
)
def test_no_group_or_one_has_all_rows(where, pair, counts):
    groups = sorted_rows(counts, spare=1).groups
    check_matmul(where, pair, groups, 272, 16, False, torch.float16)
    check_outer(where, pair, groups, 3, 17, torch.bfloat16)


@interpreted
@settings(max_examples=6)
@given(
    where=st.sampled_from(["sm_89", "sm_90", "sm_100", "sm_120"]),
    pair=st.sampled_from(list(PAIRS)),
    counts=st.lists(st.sampled_from([0, 1, 128, 129]), min_size=1, max_size=3),
    sizes=st.tuples(st.integers(1, 200), st.integers(1, 140)),
    across=st.booleans(),
)
def test_any_sizes(where, pair, counts, sizes, across):
    groups = sorted_rows(counts, spare=1).groups
    check_matmul(where, pair, groups, *sizes, across, torch.float32)
    check_outer(where, pair, groups, *sizes, torch.float32)


def test_several_tiles_in_each_direction():
    """Nine rows of tiles are more than one band of them."""
    pair, dtype = "blockwise 128×128", torch.float32
    check_matmul("triton", pair, sorted_rows([700, 0, 300]).groups, 16, 144, True, dtype)
    check_outer("triton", pair, sorted_rows([1, 130]).groups, 130, 144, dtype)


def test_more_groups_than_the_weight_gradient_counts_at_once(monkeypatch):
    import triton.language as tl

    from fp8train.kernels.triton import gemm_outer

    if runtime.INTERPRETED:
        monkeypatch.setattr(gemm_outer, "GROUPS_AT_ONCE", tl.constexpr(2))
    counts = [130, 0, 1, 0, 300] * (1 if runtime.INTERPRETED else 60)
    check_outer("triton", "tensor fast", sorted_rows(counts).groups, 16, 16, torch.float32)


@pytest.mark.parametrize(
    ("choices", "scaled", "kernels"),
    [(1, False, ["clear_rows"]), (1, True, ["sum_places"]), (3, True, ["sum_places"])],
)
@pytest.mark.parametrize("where", ["reference", "triton", "sm_100"])
def test_rows_are_summed_at_their_places(launches, where, choices, scaled, kernels):
    first, second, interval = PAIRS["mxfp8" if where == "sm_100" else "row fast"]
    ids, cols = torch.randint(-1, 3, (11, choices)), 530 if choices > 1 else 140
    groups, places = routing.by_token(routing.from_ids(ids, 2), *ids.shape)
    a, b = integers(groups, 64, first, False), weights(integers, groups, cols, 64, second, False)
    bias = torch.randint(-4, 5, (2, cols)) / 64
    factors = 2.0 ** torch.randint(-2, 3, (groups.rows,)) if scaled else None
    terms = looped_matmul(a, b, cols, bias).bfloat16().double()
    terms *= 1 if factors is None else factors[:, None]
    expected = (terms[places] * (places >= 0)[..., None]).sum(1).bfloat16()
    epilogue = GroupedEpilogue(cols, bias, torch.bfloat16, places, groups.sources, factors)
    within("sums", run(where, "grouped_matmul", a, b, interval, epilogue), expected, 0.0)
    assert launches[1:] == kernels * (where != "reference")


@interpreted
@pytest.mark.parametrize("tile", [[256, 64, 256, 8, 2], [64, 64, 64, 4, 2]], ids=str)
def test_a_tuned_tile_spans_no_two_groups(table, tile):
    table.write_text(json.dumps({"version": 1, "tiles": {"sm_90": {"fast": {"large": tile}}}}))
    groups = sorted_rows([1, 1]).groups
    check_matmul("sm_90", "row fast", groups, 100, 16, True, torch.float32, spoiled=[1])
    check_outer("sm_90", "row fast", groups, 16, 16, torch.float32, spoiled=[1])
    q = integers(groups, 16, Scheme("row"), True)
    assert grouped_choice(q, q, 0, torch.float32).tile.n == 64


@pytest.fixture
def terms_held(monkeypatch):
    """On ones, the length of the sum that each MMA leaves in its accumulator."""
    from triton.runtime.interpreter import InterpreterBuilder

    held, dot = [], InterpreterBuilder.create_dot

    def counting(builder, x, y, accumulator, *rest):
        held.append(int(accumulator.data[0, 0]) + x.data.shape[1])
        return dot(builder, x, y, accumulator, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", counting)
    return held


@interpreted
def test_chunks_count_from_each_groups_start_and_the_tail_costs_nothing(terms_held):
    groups, scheme = sorted_rows([1, 600], spare=500).groups, Scheme("tensor")
    across, rows = integers(groups, 16, scheme, True), integers(groups, 128, scheme, False)
    across.data = torch.ones(across.data.shape).to(scheme.dtype)
    triton.grouped_outer(across, across, 256, torch.float32)
    assert terms_held == [128, 128, 256, 128, 256, 128]
    terms_held.clear()
    b = weights(integers, groups, 16, 128, scheme, False)
    triton.grouped_matmul(rows, b, 0, GroupedEpilogue(16, None, torch.float32))
    assert len(terms_held) == 6 < groups.rows // 128
