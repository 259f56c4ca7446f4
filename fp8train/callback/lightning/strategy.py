"""The moments that Lightning gives callbacks no hook for, taken from the Trainer's strategy.

A `CheckpointIO` would not do: it runs on rank 0 alone, while the FP8 file of a sharded model needs
every rank, and sharded strategies bypass it. Leaving it alone also lets any of them be used.
"""

import functools
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl

from fp8train.callback.lightning import fp8_files


class StrategyHooks:
    """Stands in front of three methods of one strategy, and stays for `trainer.save_checkpoint`."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._before_setup: Callable[[pl.Trainer], None] | None = None
        self._save_fp8 = False
        for name in ("setup", "save_checkpoint", "remove_checkpoint"):
            self._intercept(trainer.strategy, name)

    @classmethod
    def of(cls, trainer: pl.Trainer) -> "StrategyHooks":
        attributes = vars(trainer.strategy)
        if "_fp8_hooks" not in attributes:
            attributes["_fp8_hooks"] = cls(trainer)
        return attributes["_fp8_hooks"]

    def arm(self, before_setup: Callable[[pl.Trainer], None], save_fp8: bool) -> None:
        """Call `before_setup` once: after `configure_model`, before wrapping and optimizers."""
        self._before_setup, self._save_fp8 = before_setup, save_fp8

    def _intercept(self, owner: object, name: str) -> None:
        setattr(owner, name, functools.partial(getattr(self, name), getattr(owner, name)))

    def setup(self, original: Callable[..., None], trainer: pl.Trainer) -> None:
        self._trainer = trainer
        before, self._before_setup = self._before_setup, None
        if before is not None:
            before(trainer)
        for callback in trainer.checkpoint_callbacks:
            links = getattr(callback, "save_last", None) == "link"
            if links and "_link_checkpoint" not in vars(callback):
                vars(callback)["_link_checkpoint"] = functools.partial(
                    _link_checkpoint,
                    callback._link_checkpoint,  # type: ignore[attr-defined]
                )
        original(trainer)

    def save_checkpoint(
        self,
        original: Callable[..., None],
        checkpoint: dict[str, Any],
        filepath: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # Under weight averaging a checkpoint's model is the average, not the live one.
        averaged = checkpoint["state_dict"] if "current_model_state" in checkpoint else None
        original(checkpoint, filepath, *args, **kwargs)
        if self._save_fp8:
            fp8_files.write(self._trainer, filepath, averaged)

    def remove_checkpoint(self, original: Callable[..., None], filepath: Any) -> None:
        original(filepath)
        if self._save_fp8 and self._trainer.is_global_zero:
            fp8_files.remove(filepath)


def _link_checkpoint(
    original: Callable[..., None], trainer: pl.Trainer, filepath: str, linkpath: str
) -> None:
    """`ModelCheckpoint(save_last="link")` goes round the strategy."""
    if trainer.is_global_zero:
        fp8_files.link(filepath, linkpath)
    original(trainer, filepath, linkpath)
