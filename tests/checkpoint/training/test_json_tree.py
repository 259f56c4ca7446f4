import argparse
import collections
import copy
import datetime
import enum
import json
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import DictConfig, OmegaConf

from fp8train.checkpoint.training import json_tree


class Colour(enum.Enum):
    RED = 1


def round_trip(value):
    encoded, tensors = json_tree.encode(value)
    return json_tree.decode(json.loads(json.dumps(encoded, allow_nan=False)), tensors.__getitem__)


_KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.just("$") | st.binary()
_VALUES = st.recursive(
    _KEYS | st.floats(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_KEYS, inner),
    max_leaves=12,
)


@given(_VALUES)
def test_nested_values_keep_their_types_and_order(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        *(-math.inf, -0.0, 1j, {3}, range(1, 9, 2), {(1, "a"): 2}, {"$": "tensor", "value": "x"}),
        *(collections.Counter({10: 2}), collections.deque([1], 4), argparse.Namespace(a=(1,))),
        *(collections.defaultdict(list, a=[1]), datetime.timedelta(1, 2, 3), Path("a/b")),
        *(np.float64(0.1), np.int32(3), np.bool_(True), np.arange(6, dtype="uint32")[::-2]),
        *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2]), torch.eye(2).to_sparse()),
        *(OmegaConf.create({"a": [1], "b": "${a}", "c": "???"}), OmegaConf.create([1])),
        *(DictConfig, torch.optim.AdamW, torch.nn.GELU, Colour.RED),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_checkpoints_hold(value):
    back = round_trip({"key": value})["key"]
    assert (type(back), repr(back)) == (type(value), repr(value))


def test_a_state_dict_keeps_its_metadata_and_ties():
    model = torch.nn.Sequential(norm := torch.nn.BatchNorm1d(2), norm)
    back = round_trip({"0/a": torch.ones(1), "0": {"a": torch.zeros(1)}, "s": model.state_dict()})
    assert back["s"]._metadata == model.state_dict()._metadata
    assert back["s"]["0.weight"] is back["s"]["1.weight"]
    assert (back["0/a"].item(), back["0"]["a"].item()) == (1, 0)


def test_other_classes_are_neither_saved_nor_loaded():
    with pytest.raises(TypeError, match=r"checkpoint\['a'\]\[1\]\[7\] is the class Popen"):
        json_tree.encode({"a": (0, {7: subprocess.Popen})})
    with pytest.raises(ValueError, match=r"names the class subprocess\.Popen"):
        json_tree.decode({"$": "class", "value": ["subprocess", "Popen"]}, None)


def test_a_config_keeps_its_references_to_its_parents():
    node = {"dim": 8, "root": "${dim}", "up": "${...dim}", "own": "${.dim}", "list": ["${dim}"]}
    root = OmegaConf.create({"dim": 64, "models": [node], "plain": {"a": 1}})
    changed = copy.deepcopy(root.models[0])
    changed.dim = 4
    back = round_trip([root.models[0], root.models[0]["list"], changed])
    assert [OmegaConf.to_container(each, resolve=True) for each in back] == [
        {"dim": 8, "root": 64, "up": 64, "own": 8, "list": [64]},
        [64],
        {"dim": 4, "root": 64, "up": 64, "own": 4, "list": [64]},
    ]
    assert OmegaConf.to_container(back[0]) == node
    assert json_tree.encode(root.plain)[0] == {"$": "dict_config", "value": {"a": 1}}


def test_a_config_that_needs_no_parent_is_stored_without_one():
    root = OmegaConf.create({"token": "secret", "model": {"a": 1, "b": "${.a}"}})
    assert "secret" not in str(json_tree.encode(root.model)) and round_trip(root.model).b == 1
