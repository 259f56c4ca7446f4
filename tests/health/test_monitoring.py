"""The monitor in plain loops: its cadence, counts, warnings and file."""

import copy
import gc
import importlib.util
import math
import pickle
import re
import warnings
from collections import Counter

import pytest
import torch
import yaml
from torch import nn
from torch.overrides import TorchFunctionMode

from fp8train import Fp8Linear, convert, fp8_state_dict, update_scales
from fp8train.health import HealthWarning, monitor, records
from fp8train.recipes import NVFP4, DelayedScaling
from tests.health.helpers import blocks, by_key, mlp, read_records, train
from tests.support import DEVICE, RECIPES, assert_same_state

pytestmark = pytest.mark.filterwarnings("error::fp8train.health.HealthWarning")


def whole_state(model):
    return {**model.state_dict(), **fp8_state_dict(model), "rng": torch.get_rng_state()}


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_is_the_same_bit_for_bit(recipe):
    plain = blocks(recipe)
    train(plain, None, 4)
    expected = whole_state(plain)
    watched = blocks(recipe)
    summaries = train(watched, monitor(watched, every=2), 4)
    assert_same_state(whole_state(watched), expected)
    assert [summary is None for summary in summaries] == [True, False, True, False]
    assert summaries[1].keys() == summaries[3].keys()
    assert all(type(value) is float and math.isfinite(value) for value in summaries[3].values())


def test_the_summary_has_the_worst_layer_of_each_operand():
    model = mlp(overrides={"2": "nvfp4"})
    watcher = monitor(model, every=4)
    summary, rows = train(model, watcher, 4)[-1], by_key(watcher)
    assert summary["fp8/weight/snr_db"] == rows["2", "weight", "rowwise"]["snr_db"] < 25
    assert summary["fp8/input/amax"] == rows["0", "input", "rowwise"]["amax"] > 2
    assert (summary["fp8/recast_rate"], summary["fp8/degraded_layers"]) == (0.25, 0)


def test_layers_that_share_an_input_each_get_its_row():
    model = blocks("delayed")
    watcher = monitor(model, every=2)
    train(model, watcher, 2)
    gate, up = (by_key(watcher)[f"0.inner.1.{n}_proj", "input", "rowwise"] for n in ("gate", "up"))
    assert {**gate, "layer": ""} == {**up, "layer": ""} and gate["casts"] == 2


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_recasts_are_counted_on_unsampled_steps_too(recipe):
    model, x = mlp(recipe), torch.randn(20, 24)
    watcher = monitor(model, every=8)
    # No history, then a jump up and one far down; the rest fit the window.
    train(model, watcher, 8, lambda step: x * {3: 4, 6: 1e-4}.get(step, 1))
    inputs = [row for key, row in by_key(watcher).items() if key[:2] == ("0", "input")]
    assert {(row["casts"], row["recasts"]) for row in inputs} == {(8, 3)}
    assert by_key(watcher)["0", "weight", "rowwise"]["recasts"] == 1


@pytest.mark.parametrize("recipe", ["current", "mxfp8", DelayedScaling(guard=False)])
def test_without_a_guard_nothing_is_recast(recipe):
    model = mlp(recipe)
    assert train(model, monitor(model, every=3), 3)[-1]["fp8/recast_rate"] == 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8", NVFP4(stochastic_rounding=False)])
def test_activation_checkpointing_changes_no_figure(recipe, reentrant):
    rows = []
    for mode in (None, reentrant):
        model = blocks(recipe, mode)
        watcher = monitor(model, every=2)
        train(model, watcher, 2, microbatches=2)
        rows.append(watcher.operands)
    assert rows[0] == rows[1] and {row["casts"] for row in rows[0]} == {4}


def test_a_weight_that_is_cast_only_in_backward_is_seen():
    model = mlp(DelayedScaling(high_precision=["forward"], recompute_weight=True))
    watcher = monitor(model, every=2)
    train(model, watcher, 2)
    row = by_key(watcher)["2", "weight", "rowwise"]
    assert row["casts"] == 2 and 30 < row["snr_db"] < 34


def test_validation_is_not_watched():
    model = mlp()
    watcher = monitor(model, every=1)
    model.eval()(torch.full((2, 24), math.nan))
    assert train(model.train(), watcher, 1)[0]["fp8/nonfinite_casts"] == 0


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names[func.__name__] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("recipe", "launches"), [("delayed", {"amax": 1, "mul": 1}), ("mxfp8", {"amax": 1})]
)
def test_between_samples_a_cast_costs_little_and_nothing_syncs(recipe, launches, tmp_path):
    layer, seen = Fp8Linear(32, 32, recipe=recipe), []
    watcher, caster = monitor(layer, every=2, out=tmp_path), layer._casters["input"]
    probe, caster.observer = caster.observer, lambda *arguments: seen.extend(arguments)
    loss = layer(torch.ones(4, 32)).sum()
    with Calls() as on_cast:
        probe(*seen)
    with Calls() as unsampled:
        assert watcher.step(loss=loss) is None
    with Calls() as sampled:
        assert watcher.step(loss=loss) is not None
    free = {"__get__", "__len__", "numel", "view"}
    assert {name: n for name, n in on_cast.names.items() if name not in free} == launches
    syncs = {"cpu", "item", "tolist", "nonzero", "numpy", "__bool__", "__float__", "__int__"}
    assert not syncs & set(unsampled.names) and syncs & set(sampled.names)


class Poison(nn.Module):
    """Puts one non-finite value into forward or backward, at its third call."""

    def __init__(self, value, backward):
        super().__init__()
        self.value, self.backward, self.calls = value, backward, 0

    def forward(self, x):
        self.calls += 1
        spike = torch.zeros_like(x)
        spike[7, 5] = self.value if self.calls == 3 else 0
        if self.backward:
            x.register_hook(lambda grad: grad + spike)
        return x if self.backward else x + spike


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("layer", "operand", "value"),
    [("2", "input", -math.inf), ("0", "grad", math.inf), ("4", "weight", math.nan)],
)
def test_the_first_non_finite_value_is_traced(recipe, value, layer, operand):
    model = mlp(recipe)
    model[1] = Poison(0 if operand == "weight" else value, backward=operand == "grad")

    def batch(step):
        if operand == "weight" and step == 3:
            model[4].weight.data[3, 3] = value
        return torch.randn(20, 24)

    watcher = monitor(model, every=2)
    text = f"first non-finite value was in the {operand} of layer '{layer}', at step 3"
    with pytest.warns(HealthWarning, match=text) as caught:
        summaries = train(model, watcher, 6, batch)
    assert watcher.first_nonfinite == {"step": 3, "layers": [layer], "operand": operand}
    assert len(caught) == 1 and summaries[-1]["fp8/nonfinite_casts"] > 0


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_triton_backend_leaves_the_same_traces(recipe):
    x, rows = torch.randn(2, 16, 32, device=DEVICE), []
    x[1, 3, 3] = -math.inf
    for backend in ("reference", "triton"):
        layer = Fp8Linear(32, 16, device=DEVICE, recipe=recipe, backend=backend)
        watcher = monitor(layer, every=2)
        with pytest.warns(HealthWarning, match="input of layer '', at step 2"):
            for matrix in x:
                layer._casters["input"].cast(matrix, True, True, training=True)
                update_scales(layer)
                watcher.step()
        rows.append(watcher.operands)
    assert rows[0] == rows[1] and rows[1][0]["nonfinite"] == 1


def test_a_crash_between_samples_is_still_traced(tmp_path):
    model = mlp()
    with (
        pytest.warns(HealthWarning, match="input of layer '0', at step 3"),
        pytest.raises(FloatingPointError),
        monitor(model, every=50, out=tmp_path) as watcher,
    ):
        train(model, watcher, 2)
        model(torch.full((2, 24), math.nan))
        raise FloatingPointError
    end = read_records(tmp_path / "fp8_health.jsonl")[-1]
    assert (end["type"], end["first_nonfinite"]["step"], len(end["losses"])) == ("end", 3, 2)


def outlier_row(step):
    x = torch.randn(200, 24)
    x[0] *= 1e7
    return x


@pytest.mark.parametrize(
    ("recipe", "batch", "every", "symptom", "fix"),
    [
        ("current", outlier_row, 2, "of its non-zero values flushed to zero", '"blockwise"'),
        (
            DelayedScaling(guard=False, formats="e4m3"),
            lambda step: torch.randn(20, 24) * 4.0**step,
            2,
            "of its values clipped",
            '{"name": "delayed", "formats": "e4m3", "guard": True}',
        ),
        (
            "delayed",
            lambda step: torch.randn(20, 24) * (1e-3 if step % 8 else 1),
            20,
            "of its casts",
            '"current"',
        ),
    ],
)
def test_a_degraded_layer_warns_once_with_a_remedy(recipe, batch, every, symptom, fix):
    def run(**options):
        model = nn.ModuleDict({"fc[0]": nn.Linear(24, 8)})
        convert(model, recipe, **options)
        watcher = monitor(model, every=every)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step in range(6 * every):
                model["fc[0]"](batch(step)).sin().sum().backward()
                optimizer.step()
                watcher.step()
        return caught, watcher

    (warning,), _ = run()
    message = str(warning.message)
    assert warning.category is HealthWarning and warning.filename == __file__
    assert message.startswith("FP8 layer 'fc[0]' at step") and symptom in message
    line = re.search(r"overrides=(\{.*\})", message)[1]
    assert line == f'{{"fc[[]0]": {fix}}}' and eval(line) == yaml.safe_load(line)
    caught, watcher = run(overrides=eval(line))
    row = by_key(watcher)["fc[0]", "input", "rowwise"]
    assert row["flushed"] < 0.01 and row["clipped"] == 0
    assert not any(re.search(f"its input (has|was) .*{symptom}", str(w.message)) for w in caught)


def test_the_recasts_after_one_spike_raise_no_warning():
    layer, x = Fp8Linear(24, 8), torch.randn(4, 24)
    watcher = monitor(layer, every=20)
    train(layer, watcher, 20, lambda step: x * (50 if step == 5 else 1))
    assert by_key(watcher)["", "input", "rowwise"]["recasts"] > 10


def test_layers_that_degrade_together_share_one_warning():
    model = nn.ModuleList(Fp8Linear(24, 8, recipe="mxfp8") for _ in range(7))
    watcher, x = monitor(model, every=1), torch.randn(20, 24)
    x[:, 0] = 1e9
    for layer in model:
        layer(x)
    with pytest.warns(HealthWarning) as caught:
        assert watcher.step()["fp8/degraded_layers"] == 7
    lines = str(caught[0].message).splitlines()
    assert len(caught) == 1 and len(lines) == 6 and lines[-1].startswith("Also degraded: ")
    assert lines[0].endswith('Keep it in high precision with exclude=["0"].')


def test_the_file_has_every_sample_and_every_loss(tmp_path):
    model = mlp(overrides={"4": {"name": "delayed", "margin": 2}})
    with monitor(model, every=2, out=tmp_path / "new" / "run") as watcher:
        for step, loss in ((10, 0.5), (11, torch.tensor(0.25)), (None, math.inf)):
            model(torch.randn(4, 24))
            watcher.step(step, loss)
    start, sample, end = read_records(tmp_path / "new" / "run" / "fp8_health.jsonl")
    assert start["recipes"]["4"] == {"name": "delayed", "margin": 2} and start["version"] == 1
    assert (sample["step"], sample["losses"]) == (11, [[10, 0.5], [11, 0.25]])
    assert len(sample["operands"]) == 6
    for written, row in zip(sample["operands"], watcher.operands, strict=True):
        assert written == {k: float(f"{v:.6g}") if type(v) is float else v for k, v in row.items()}
    assert end["losses"] == [[12, None]]


def test_a_failed_write_warns_and_training_goes_on(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    model = mlp()
    watcher = monitor(model, every=1, out=tmp_path)
    monkeypatch.setattr(records, "append", full_disk)
    with pytest.warns(HealthWarning, match="could not be written to .*: No space left"):
        assert train(model, watcher, 1)[0]["fp8/input/snr_db"] > 30


def observers(model):
    return {caster.observer for layer in model[::2] for caster in layer._casters.values()}


def test_closing_dropping_or_copying_leaves_no_observer():
    model = mlp()
    watcher = monitor(model)
    assert observers(copy.deepcopy(model)) == observers(pickle.loads(pickle.dumps(model))) == {None}
    watcher.close()
    watcher.close()
    assert observers(model) == {None}
    with pytest.raises(RuntimeError, match="this monitor is closed"):
        watcher.step()
    monitor(model)
    gc.collect(0)
    assert observers(model) == {None}


def test_converting_again_is_not_silent():
    model = mlp()
    watcher = monitor(model, every=1)
    convert(model, overrides={"2": "mxfp8"})
    with pytest.warns(HealthWarning, match="'2' were converted again") as caught:
        train(model, watcher, 2)
    assert len(caught) == 1


def test_bad_arguments(tmp_path):
    model = mlp()
    (tmp_path / "file").touch()
    for error, text, arguments in (
        (TypeError, "must be an nn.Module", {"model": "model"}),
        (ValueError, r"call convert\(model\) first", {"model": nn.Linear(2, 2)}),
        (ValueError, "every must be an integer of 1 or more, got 0", {"every": 0}),
        (ValueError, "every must be an integer of 1 or more, got True", {"every": True}),
        (ValueError, "out must be a local directory", {"out": "memory://run"}),
        (TypeError, "out must be the path", {"out": 3}),
        (OSError, "file", {"out": tmp_path / "file"}),
    ):
        with pytest.raises(error, match=text):
            monitor(**{"model": model, **arguments})
    watcher = monitor(model)
    with pytest.raises(ValueError, match="'0' is already monitored"):
        monitor(model)
    with pytest.raises(TypeError, match="a loss goes in loss="):
        watcher.step(torch.tensor(0.5))
    with pytest.raises(TypeError, match=r"one element, got shape \[2\]"):
        watcher.step(loss=torch.ones(2))
