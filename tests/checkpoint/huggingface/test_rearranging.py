"""Rearranged entries against the same function on their dequantized values."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.checkpoint.contents import Plain, Quantized
from fp8train.checkpoint.huggingface.rearranging import rearrange
from fp8train.checkpoint.quantizing import as_trained
from fp8train.recipes import resolve
from tests.checkpoint.helpers import SCHEMES
from tests.support import assert_same_bits


def interleave(x, dim):
    shape = list(x.shape)
    shape[dim : dim + 1] = [2, shape[dim] // 2]
    return x.reshape(shape).transpose(dim, dim + 1).reshape(x.shape)


STEPS = {
    "interleave": interleave,
    "transpose": lambda x, dim: x.transpose(dim, (dim + 1) % 3).contiguous(),
    "swap halves": lambda x, dim: torch.cat(x.chunk(2, dim)[::-1], dim),
    "take half": lambda x, dim: x.chunk(2, dim)[-1],
    "repeat": lambda x, dim: torch.cat([x, x], dim),
    "restack": lambda x, dim: torch.stack([one.squeeze(0) for one in x.split(1)][::-1]),
    "negate": lambda x, dim: -x,
}


def entry_of(values, recipe, transposed=False):
    plain = Plain(values.dtype, tuple(values.shape), lambda: values, lambda index: values[index])
    if recipe is None:
        return plain
    trained = as_trained(plain, resolve(recipe), None, transposed=transposed)
    return type(trained)(trained.record, trained.read)  # as in a file, with no master


def values_of(entry):
    return (entry.unquantized(torch.float32) if isinstance(entry, Quantized) else entry).read()


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    recipe=st.sampled_from([None, *SCHEMES.values()]),
    transposed=st.booleans(),
    steps=st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 2)), max_size=2),
)
def test_values_are_those_of_the_function(recipe, transposed, steps):
    def function(tensors):
        x = tensors["x"]
        for name, dim in steps:
            x = STEPS[name](x, dim)
        return {"whole": x, "last": x.split(1)[-1].squeeze(0)}

    source = entry_of(torch.randn(4, 160, 32), recipe, transposed)
    notes = []
    made = rearrange({"x": source}, function, lambda *note: notes.append(note))
    for key, expected in function({"x": values_of(source)}).items():
        assert made[key].entry.shape == expected.shape
        if not notes:
            assert_same_bits(values_of(made[key].entry), expected.contiguous())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_rows_stay_quantized_where_their_scales_allow(scheme):
    source = entry_of(torch.randn(2, 256, 32), SCHEMES[scheme])

    def function(tensors):
        x = tensors["x"]
        return {"halves": x.chunk(2, 1)[1], "mixed": interleave(x, 1)}

    made = rearrange({"x": source}, function, print)
    assert made["halves"].entry.record.scheme.kind == scheme
    assert isinstance(made["mixed"].entry, Quantized) == (scheme != "block")


def test_a_function_that_writes_in_place_is_refused():
    with pytest.raises(NotImplementedError, match="mul_ changes a tensor in place"):
        rearrange({"x": entry_of(torch.ones(2, 2, 2), None)}, lambda t: {"x": t["x"].mul_(2)}, None)
