"""Whole models under `torch.save`: the first release's open, and new ones name no inner path."""

import copy
import io
import pickle
import pickletools
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fp8train
from fp8train.recipes import DelayedScaling
from tests.layer_support import train
from tests.support import assert_same_bits, assert_same_state
from tests.version_1.models import MODELS, frozen

FOLDER = Path(__file__).with_name("version_1")


def everything(model):
    return {**model.state_dict(), **fp8train.fp8_state_dict(model)}


def our_names(value):
    operations = pickletools.genops(pickle.dumps(value, protocol=2))
    names = (argument for operation, argument, _ in operations if operation.name == "GLOBAL")
    return {name for name in names if name.startswith("fp8train")}


@pytest.mark.parametrize("name", MODELS)
def test_a_released_model_opens_whole_and_trains_as_a_new_one(name):
    model, weights, scales = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    assert_same_state(everything(model), {**weights, **scales})
    expected = MODELS[name]()
    expected.load_state_dict(weights)
    fp8train.load_fp8_state_dict(expected, scales)
    # Only the lines on attention differ, which that release could not convert, and a newer note.
    old, new = (str(getattr(one, "report", "")).splitlines() for one in (model, expected))
    new = [line for line in new if not line.startswith("Weights, gradients and optimizer state")]
    old, new = ([line.split() for line in x if "self_attn" not in line] for x in (old, new))
    assert old[1:] == new[1:]
    if name == "converted":
        assert model.report.fp8_share == expected.report.fp8_share
        assert model.report.skipped.keys() == expected.report.skipped.keys()
    for one in (model, expected):
        train(one, range(2), width=16)
    assert_same_state(everything(model), everything(expected))
    x = torch.randn(2, 3, 16)
    with torch.no_grad():
        assert_same_bits(model.eval()(x), expected.eval()(x))
    assert our_names(model) == {"fp8train _unpickle"}


@pytest.mark.parametrize("name", ["converted", "fused", "conv1d"])
def test_a_released_model_reverts_to_one_with_no_trace_of_fp8(name):
    model = torch.load(FOLDER / f"{name}.pt", weights_only=False)[0][:3]
    fp8train.revert(model)
    assert our_names(model) == set()


def test_a_released_callback_keeps_its_options():
    callback = torch.load(FOLDER / "callback.pt", weights_only=False)
    assert vars(callback._options) == vars(fp8train.FP8Callback("rowwise", exclude="0")._options)
    assert isinstance(callback, fp8train.FP8Callback) and callback._health_every == 3
    assert our_names(callback) == {"fp8train _unpickle", "fp8train.callback FP8Callback"}
    assert vars(copy.deepcopy(callback)._options) == vars(callback._options)


def test_weights_only_loads_a_model_once_the_names_in_it_are_allowed(tmp_path):
    model = torch.load(FOLDER / "delayed.pt", weights_only=False)
    torch.save(model, tmp_path / "new.pt")
    for file in (FOLDER / "delayed.pt", tmp_path / "new.pt"):
        with pytest.raises(pickle.UnpicklingError):
            torch.load(file)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        with torch.serialization.safe_globals(list(map(pkgutil.resolve_name, names))):
            assert_same_state(everything(torch.load(file)), everything(model))


@pytest.mark.parametrize("name", MODELS)
def test_a_new_pickle_names_one_function_of_ours_and_goes_on_exactly(name):
    train(model := MODELS[name](), [0], width=16)
    assert our_names(model) == {"fp8train _unpickle"}
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for one in (model, loaded):
        train(one, [1], width=16)
    assert_same_state(everything(loaded), everything(model))


def test_pickles_open_in_a_process_that_has_imported_nothing(tmp_path):
    fp8train.convert(model := MODELS["converted"]())  # its attention too
    torch.save(frozen(lambda: model), tmp_path / "new.pt")
    program = """
import sys, torch
new, (old, *_) = (torch.load(path, weights_only=False) for path in sys.argv[1:])
assert new(torch.ones(2, 16)).shape == old(torch.ones(2, 16)).shape == (2, 16)
assert "lightning" not in sys.modules
"""
    command = [sys.executable, "-c", program, tmp_path / "new.pt", FOLDER / "frozen.pt"]
    subprocess.run(command, check=True, cwd=FOLDER.parents[1])


class Own(DelayedScaling):
    pass


@pytest.mark.parametrize("recipe", [Own(margin=2), DelayedScaling(amax_rule=torch.sum)])
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_users_recipe_or_rule_survives(recipe, clone):
    assert clone(fp8train.Fp8Linear(4, 4, recipe=recipe)).recipe == recipe


def test_a_pickle_from_a_later_release_says_so():
    with pytest.raises(ValueError, match="holds a Fp9Linear, from a later release; upgrade"):
        pickle.loads(pickle.dumps(fp8train.Fp8Linear(4, 4)).replace(b"Fp8Linear", b"Fp9Linear"))
