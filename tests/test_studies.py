"""The study runs outside the tests. These check its method, and that the manual quotes it."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

from fp8train import Fp8Linear, fp8_state_dict, update_scales
from fp8train.recipes import DelayedScaling
from tests.support import assert_same_state

ROOT = Path(__file__).parents[1]


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "studies")
    return importlib.import_module


def test_spikes_reach_the_casts_but_leave_the_baseline_unchanged(study, monkeypatch):
    convergence = study("convergence")
    monkeypatch.setattr(convergence, "MODEL", {"width": 16, "depth": 1, "heads": 2, "hidden": 16})
    monkeypatch.setattr(convergence, "SPIKE_PERIOD", 5)  # spikes at steps 0 and 2

    def trace(variant, level):
        return convergence.train(variant, level, lr=1e-4, seed=0, steps=4)[1]

    for level in convergence.SPIKES:
        assert_same_state(trace("baseline", level)["weights"], trace("baseline", 0)["weights"])
    amaxes = trace("delayed", 1)["amaxes"]
    inputs, grads = (amaxes[f"blocks.0.mlp.down_proj.{key}"] for key in ("input.e4m3", "grad.e5m2"))
    assert inputs[0] > 100 * max(inputs[1:]) and grads[2] > 10_000 * grads[3]


def test_the_replay_predicts_the_librarys_gains(study):
    amaxes = np.exp(np.random.default_rng(0).normal(0, 2, 30))
    layer, rooms = Fp8Linear(1, 1, recipe=DelayedScaling(history_length=4, margin=2)), []
    for amax in amaxes:
        gain = fp8_state_dict(layer)["input.e4m3.gain"].item()
        rooms.append(448 / (gain * amax) if gain else 0)
        layer(torch.full((1, 1), amax))
        update_scales(layer)
    assert study("guard").headroom(amaxes, 4, margin=2) == pytest.approx(rooms, rel=1e-5)


def test_the_manual_quotes_the_results(study):
    page = (ROOT / "docs" / "convergence.md").read_text(encoding="utf-8")
    for table in study("summary").tables():
        assert table.count("\n") > 2 and table in page


@pytest.mark.parametrize(
    ("products", "promote_every", "expected"),
    [
        # Beside 2**13 the last place is 1. Beside 2**14 it is 2, and truncation is towards 0.
        ([2**13] + [1] * 31, None, 2**13 + 31),
        ([2**14] + [1] * 31, None, 2**14),
        ([2**14] + [-3] * 31, None, 2**14 - 62),
        # The addends fit, but their sum of 2**14 + 3 loses its last bit.
        ([2**13, 2**13, 3], None, 2**14 + 2),
        # Small terms survive if an instruction sums them before the large one comes.
        ([1] * 32 + [2**14], None, 2**14 + 32),
        # The running sum swallows later terms, until a promotion starts it again.
        ([2**14] + [1] * 255, None, 2**14),
        ([2**14] + [1] * 255, 128, 2**14 + 128),
        ([2**14] + [1] * 255, 32, 2**14 + 224),
        ([0] * 64, None, 0),
    ],
)
def test_the_accumulator_gives_values_worked_by_hand(study, products, promote_every, expected):
    a, b = torch.tensor([products], dtype=torch.float32), torch.ones(2, len(products))
    b[1] = -0.5
    result = study("accumulator").accumulate(a, b, promote_every)
    assert result.tolist() == [[expected, -expected / 2]]


def test_the_accumulator_study_casts_with_the_delayed_recipes_margin(study):
    x = torch.tensor([[2.0, -1.0, 0.51]])
    codes, scale = study("accumulator").delayed_cast(x, "input")
    assert codes.tolist() == [[224, -112, 56]] and scale == pytest.approx(2 / 224)
    assert study("accumulator").delayed_cast(x, "grad")[0].max() == 57344 / 2
