"""A tiny LightningModule, and a quiet Trainer for it."""

import lightning.pytorch as pl
import torch
from torch import nn

from fp8train import fp8_state_dict
from tests.support import assert_same_state

BATCHES = 4  # per epoch


def body():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))


class Steps:
    """Everything but the base class, so that both of Lightning's packages can use it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lr = 1e-2
        self.build()

    def build(self):
        self.body, self.head = body(), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, x):
        return (self(x) - x[:, :4]).float().square().mean()

    def training_step(self, x):
        return self.loss(x)

    def validation_step(self, x):
        self.log("val_loss", self.loss(x))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr, eps=1e-4)


class Model(Steps, pl.LightningModule):
    pass


def data(batch_size=8):
    rows = torch.randn(8 * BATCHES, 16, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.DataLoader(rows, batch_size)


def trainer(*callbacks, package=pl, **options):
    saves = any(hasattr(callback, "best_model_path") for callback in callbacks)
    defaults = {
        "accelerator": "cpu",
        "callbacks": list(callbacks),
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": saves,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(**{**defaults, **options})


def fit(model, *callbacks, ckpt_path=None, validation=None, **options):
    fitted = trainer(*callbacks, **options)
    fitted.fit(model, data(), validation, ckpt_path=ckpt_path)
    return fitted


def history(model, operand="body.0.input.e4m3"):
    """The amaxes of the steps so far, newest first."""
    [lane] = fp8_state_dict(model)[f"{operand}.history"]
    return lane[lane > 0].tolist()


def assert_same_training(got, expected):
    assert_same_state(got.state_dict(), expected.state_dict())
    assert_same_state(fp8_state_dict(got), fp8_state_dict(expected))
