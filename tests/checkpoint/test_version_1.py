"""Files that the first release wrote. They are never written again, and must open for ever.

Those of the five schemes are opened in test_native.py.
"""

import argparse
import collections
import datetime
import math
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf
from torch import nn

from fp8train import FP8Callback, checkpoint, fp8_state_dict
from fp8train.checkpoint.storage.paths import Location
from fp8train.checkpoint.training import training_state
from fp8train.recipes import DelayedScaling
from tests.support import assert_close, assert_same_bits

FIXTURES = Path(__file__).parent / "version_1"
WEIGHT = torch.arange(6 * 40.0).view(6, 40).sin()


def sharded_model():
    model = nn.ModuleDict({"a": nn.Linear(40, 6, False), "b": nn.Linear(40, 6, False)})
    model.a.weight.data, model.b.weight.data = WEIGHT.clone(), -WEIGHT
    return model


def test_a_sharded_file():
    loaded = checkpoint.load_dequantized(FIXTURES / "sharded" / "m.safetensors")
    for key, value in sharded_model().state_dict().items():
        assert_close(loaded[key], value, "rowwise")


def values():
    """One of each tag."""
    return [
        *(torch.arange(3), torch.eye(2).to_sparse(), np.arange(2.0), np.float32(3), -math.inf),
        *({1: "$"}, collections.OrderedDict(a=1), collections.defaultdict(list, a=[1])),
        *(collections.Counter("aab"), argparse.Namespace(a=1), AttributeDict(a=1)),
        *(OmegaConf.create({"a": 1}), OmegaConf.create([1]), (1,), {1}, frozenset({1})),
        *(torch.Size([2]), collections.deque([1], 2), range(1, 7, 2), 1 + 2j, b"\xff"),
        *(datetime.timedelta(1, 2, 3), Path("a"), torch.device("cpu"), torch.bfloat16),
        *(nn.GELU, pl.trainer.states.TrainerFn.FITTING),
    ]


def test_every_kind_of_value_in_a_training_file():
    loaded = training_state.read(Location.of(FIXTURES / "values.safetensors"))["values"]
    assert [(type(v), repr(v)) for v in loaded] == [(type(v), repr(v)) for v in values()]


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(40, 6, False)
        self.layer.weight.data = WEIGHT.clone()

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def fit(module, epochs, resume=None, folder=None, peak=7.0):
    saver = checkpoint.SafetensorsCheckpoint(folder, save_top_k=0)
    callbacks = [FP8Callback(DelayedScaling(history_length=4), save_fp8=False), saver]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet)
    data = torch.utils.data.DataLoader(torch.full((2, 40), peak), batch_size=2)
    trainer.fit(module, data, ckpt_path=resume)
    return trainer


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_a_training_file_resumes_and_loads(tmp_path):
    file = FIXTURES / "training.safetensors"
    assert_same_bits(checkpoint.load_from_checkpoint(Regression, file).layer.weight, WEIGHT)
    assert fit(module := Regression(), 3, file, tmp_path, peak=1.0).global_step == 3
    assert fp8_state_dict(module)["layer.input.e4m3.history"].tolist() == [[1, 7, 7, 0]]
    checkpoint.load(layer := nn.Linear(40, 6, False), file, frozen=True, static_inputs=True)
    assert_close(layer(100 * torch.eye(40)), 14 * WEIGHT.t(), "delayed")


def test_a_tensor_that_is_named_after_a_path_with_a_stray_byte():
    state = training_state.read(Location.of(FIXTURES / "stray_byte.safetensors"))
    assert state == {"best_k_models": {"/runs/caf\udce9/a.ckpt": torch.tensor(0.5)}}
