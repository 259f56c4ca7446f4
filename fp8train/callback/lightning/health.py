"""Feeding the health monitor from a Trainer, and its summaries to the Trainer's loggers."""

from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from fp8train.health import monitor


class HealthLog:
    def __init__(self, trainer: pl.Trainer, every: int) -> None:
        directory = trainer.log_dir  # a collective: every rank asks
        local = directory is not None and "://" not in directory
        self._monitor = monitor(
            trainer.lightning_module, every=every, out=directory if local else None
        )
        self._step = trainer.global_step
        self._loss: Tensor | None = None

    def end_batch(self, trainer: pl.Trainer, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:
            # Lightning has already divided it by the number of accumulated batches.
            self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        if trainer.global_step == self._step:
            return
        self._step, loss, self._loss = trainer.global_step, self._loss, None
        if summary := self._monitor.step(self._step, loss):
            # The step under which Lightning logs this batch's own metrics.
            logged_step = trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in trainer.loggers:
                logger.log_metrics(summary, logged_step)

    def close(self) -> None:
        self._monitor.close()
