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
