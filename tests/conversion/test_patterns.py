"""The index of names matches as plain `fnmatch` would, without trying every pair."""

import fnmatch
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.conversion.patterns import Matcher

NAMES = ["a", "b.0.a", "b.0.b", "b.1.a", "b.10.ab.a", "ab.a.b", "[a].b"]
PIECES = ["a", "b", "0", "1", ".", ".", "*", "?", "[0-1]", "[.]", "[!a]", "[[]", "]", "[", "[].]"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join))
def test_a_pattern_covers_what_lies_beneath_its_matches(pattern):
    def covers(parts):
        above = (".".join(parts[: end + 1]) for end in range(len(parts)))
        return any(fnmatch.fnmatchcase(name, pattern) for name in above)

    if expected := {name for name in NAMES if covers(name.split("."))}:
        assert Matcher(NAMES).narrowest("exclude", [pattern]).keys() == expected
    else:
        with pytest.raises(ValueError, match="matches no linear layer"):
            Matcher(NAMES).narrowest("exclude", [pattern])


@pytest.mark.parametrize("form", ["layers.{}.up", "layers.{}.*", "*.{}.u?"])
def test_a_long_list_takes_a_few_comparisons_for_each_pattern(form):
    names = [f"layers.{number}.up" for number in range(300)]
    with mock.patch.object(fnmatch, "fnmatchcase", wraps=fnmatch.fnmatchcase) as compare:
        found = Matcher(names).narrowest("exclude", map(form.format, range(300)))
    assert list(found) == names and compare.call_count <= 2 * len(names)
