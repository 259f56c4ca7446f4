import csv
import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fp8train import FP8Callback
from fp8train.health import HealthWarning
from fp8train.recipes import DelayedScaling
from tests.callback.lightning.support import Model, assert_same_training, data, fit, trainer


def test_summaries_reach_every_logger_and_training_does_not_change(tmp_path):
    loggers = [CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "board")]
    options = {"max_epochs": 2, "accumulate_grad_batches": 2}
    model = Model()
    fit(model, FP8Callback(health_every=2), logger=loggers, log_every_n_steps=1, **options)
    fit(unwatched := Model(), FP8Callback(), **options)
    assert_same_training(model, unwatched)

    folder = Path(loggers[0].log_dir)
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == [1, 3]  # Lightning counts from 0
    # E4M3 rounds to within 1 part in 16, and typically 1 in 40.
    assert all(24 < float(row["fp8/weight/snr_db"]) < 36 for row in rows)
    events = EventAccumulator(loggers[1].log_dir).Reload().Scalars("fp8/weight/snr_db")
    assert [(event.step, event.value) for event in events] == [
        (int(row["step"]), pytest.approx(float(row["fp8/weight/snr_db"]))) for row in rows
    ]
    records = map(json.loads, (folder / "fp8_health.jsonl").read_text().splitlines())
    [first, _] = (record for record in records if record["type"] == "sample")
    assert first["step"] == 2
    whole_step = Model().loss(data().dataset[:16]).item()
    assert first["losses"][0] == [1, pytest.approx(whole_step, rel=0.05)]


def test_off_by_default(tmp_path):
    fit(Model(), FP8Callback())
    assert not list(tmp_path.iterdir())


class Grows(Model):
    def training_step(self, x):
        return self.loss(x * 30.0**self.global_step)


def test_a_layer_that_degrades_is_named_once():
    callback = FP8Callback(DelayedScaling(guard=False), health_every=1, exclude="body.2")
    with pytest.warns(HealthWarning, match="FP8 layer 'body.0'") as caught:
        fit(Grows(), callback)
    assert [warning.category for warning in caught].count(HealthWarning) == 1


class Fails(Model):
    def training_step(self, x):
        loss = self.loss(x * (torch.inf if self.global_step == 2 else 1))
        if not loss.isfinite():
            raise FloatingPointError
        return loss


def test_a_crash_still_traces_the_first_non_finite_value():
    callback = FP8Callback(health_every=100)
    with pytest.warns(HealthWarning, match=r"body\.0"), pytest.raises(FloatingPointError):
        trainer(callback).fit(model := Fails(), data())
    fit(model, callback, max_steps=1)  # the monitor has let go of the layers
