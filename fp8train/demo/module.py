"""The demo model as a LightningModule."""

import dataclasses
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from fp8train.demo.config import Config
from fp8train.demo.data import TrainingBatches, validation_batches
from fp8train.demo.model import next_byte_loss
from fp8train.demo.optimizer import adamw_with_schedule
from fp8train.demo.saved import SHAPE_KEY


class LanguageModel(pl.LightningModule):
    def __init__(self, config: Config, text: Tensor, held_out: Tensor) -> None:
        super().__init__()
        self.config, self.text, shape = config, text, config.model
        self.model = shape.build()
        # Cut as the ranks will see them, since a tensor-wide scale depends on the whole batch.
        self.held_out = [
            batch[rank :: config.ranks]
            for batch in validation_batches(
                held_out, shape.context, config.batch_size, config.val_batches
            )
            for rank in range(config.ranks)
        ]

    def configure_model(self) -> None:
        if self.config.strategy == "fsdp2":
            from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

            assert self.device_mesh is not None
            dtype = torch.bfloat16 if self.trainer.precision == "bf16-mixed" else None
            policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            for part in (*self.model.blocks, self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"], mp_policy=policy)
        if self.config.compile:
            for block in self.model.blocks:
                block.compile()

    def configure_optimizers(self) -> Any:
        config = self.config
        optimizer, schedule = adamw_with_schedule(
            self, config.lr, config.steps, config.optimizer, config.backend
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[SHAPE_KEY] = dataclasses.asdict(self.config.model)

    def train_dataloader(self) -> TrainingBatches:
        config = self.config
        shape = (config.model.context, config.batch_size, config.steps)
        return TrainingBatches(self.text, *shape, config.seed, self.global_rank, config.ranks)

    def val_dataloader(self) -> Any:
        # A tensor iterates over its first dimension, where a list would mean several loaders.
        return torch.stack(self.held_out[self.global_rank :: self.config.ranks])

    def training_step(self, windows: Tensor) -> Tensor:
        # The step that Lightning logs under falls one behind when a finished run is extended.
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = self.global_step
        loss = next_byte_loss(self.model, windows)
        self.log("train_loss", loss, prog_bar=True)
        if self.global_step + 1 == self.config.steps:
            self.trainer.should_stop = True  # validates and saves, whatever `val_every` is
        return loss

    def validation_step(self, windows: Tensor) -> None:
        loss = next_byte_loss(self.model, windows)
        self.log("val_loss", loss, prog_bar=True, sync_dist=True, batch_size=len(windows))
