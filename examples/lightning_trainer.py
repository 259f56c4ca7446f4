"""FP8 with Lightning's Trainer: one callback, and an FP8 file beside each checkpoint."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from fp8train import FP8Callback


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU())
        self.head = nn.Linear(256, 64)  # a head stays in high precision

    def training_step(self, x):
        loss = nn.functional.mse_loss(self.head(self.body(x)), x.roll(1, dims=1).tanh())
        if self.global_step % 33 == 0:
            self.print(f"step {self.global_step}: loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        max_epochs=1,
        callbacks=[FP8Callback(health_every=50)],
        enable_progress_bar=False,
    )
    trainer.fit(Regressor(), DataLoader(torch.randn(12_800, 64), batch_size=128))
    print("The checkpoint and its FP8 file are in", trainer.checkpoint_callback.dirpath)
