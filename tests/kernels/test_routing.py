"""The tables that lay rows out by group, against plain Python."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8train.kernels import routing


def check(rows, members, count):
    """`members` has the source rows of each group, in order."""
    starts, owners, sources = (table.tolist() for table in rows.groups)
    expected, places = [], [-1] * count
    for group, own in enumerate(members):
        assert starts[group] == len(expected)
        for row in own:
            places[row] = len(expected)
            expected.append(row)
        expected += [-1] * (-len(own) % 128)
        assert set(owners[starts[group] // 128 : len(expected) // 128]) <= {group}
    assert starts[-1] == len(expected) <= len(sources) == 128 * len(owners)
    assert sources == expected + [-1] * (len(sources) - len(expected))
    assert set(owners[len(expected) // 128 :]) <= {len(members) - 1}
    assert rows.places.flatten().tolist() == places
    assert all(t.dtype == torch.int32 and t.is_contiguous() for t in (*rows.groups, rows.places))


@given(
    st.lists(st.sampled_from([0, 1, 127, 128, 129, -5, 2**40, 2**63 - 1]), min_size=1, max_size=6),
    st.sampled_from([0, 1, 130, 700]),
)
def test_any_counts_give_tables_within_bounds(counts, count):
    members, taken = [], 0
    for size in counts:
        members.append(range(taken, taken := min(taken + max(size, 0), count)))
    check(routing.from_counts(torch.tensor(counts), count), members, count)


@given(st.integers(1, 9), st.sampled_from([0, 1, 5, 400]), st.integers(0, 99))
def test_any_ids_give_a_stable_order_without_sentinels(number, tokens, seed):
    ids = torch.randint(-2, number + 2, (tokens, 3), generator=torch.Generator().manual_seed(seed))
    ids[ids == number + 1] = 2**32  # its low bits name expert 0
    flat = ids.flatten().tolist()
    members = [[row for row, one in enumerate(flat) if one == group] for group in range(number)]
    check(routing.from_ids(ids, number), members, len(flat))
