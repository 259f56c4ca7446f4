"""`Fp8AdamW` under both callbacks, in one process."""

import functools

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from fp8train import FP8Callback
from fp8train.checkpoint import SafetensorsCheckpoint
from fp8train.optim import Fp8AdamW
from tests.callback.huggingface import support as huggingface
from tests.callback.lightning import support as lightning
from tests.optim.support import assert_same_run


class Model(lightning.Model):
    def build(self):
        self.body = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16))
        self.head = nn.Linear(16, 4)

    def configure_optimizers(self):
        return Fp8AdamW(self.parameters(), self.lr)


@pytest.mark.parametrize(
    ("saver", "precision"), [(ModelCheckpoint, "bf16-mixed"), (SafetensorsCheckpoint, "bf16-true")]
)
def test_lightning_resumes_exactly(saver, precision, tmp_path):
    fit = functools.partial(lightning.fit, precision=precision, gradient_clip_val=0.1)
    whole = fit(Model(), FP8Callback(), max_epochs=2)
    fit(Model(), FP8Callback(), saver(tmp_path, save_last=True))
    resumed = fit(
        Model(), FP8Callback(), saver(tmp_path, save_last=True), ckpt_path="last", max_epochs=2
    )
    assert len(lightning.history(resumed.model)) == 2 * lightning.BATCHES
    assert "exp_avg_codes" in resumed.optimizers[0].state[resumed.model.body[0].weight]
    assert_same_run(*resumed.optimizers, *whole.optimizers)


def test_the_hugging_face_trainer_resumes_exactly(tmp_path):
    def trained(name, **options):
        model = huggingface.llama(intermediate_size=128).to(torch.bfloat16)
        extra = {"optimizer_cls_and_kwargs": (Fp8AdamW, {"lr": 1e-2})}
        return huggingface.trained(tmp_path / name, None, model, extra=extra, **options)

    whole, resumed = trained("a"), trained("b", resume=tmp_path / "a" / "checkpoint-2")
    assert huggingface.steps_in_history(resumed.model) == 4
    assert "correction" in resumed.optimizer.state[resumed.model.model.layers[0].mlp.up_proj.weight]
    assert_same_run(resumed.optimizer, whole.optimizer)
