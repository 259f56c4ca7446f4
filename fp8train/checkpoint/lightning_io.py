"""Lightning's checkpoints as safetensors plus JSON."""

import re
from typing import Any, TypeVar

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

from fp8train.checkpoint import training_state, tree
from fp8train.checkpoint.files import SUFFIX, Location, PathLike

Loadable = TypeVar("Loadable", pl.LightningModule, pl.LightningDataModule)

_FP8_FILE = re.compile(r"\.fp8(-\d{5}-of-.*)?\.safetensors$")


class SafetensorsIO(CheckpointIO):
    """Handles paths that end in ".safetensors", and leaves all others to `fallback`."""

    def __init__(self, fallback: CheckpointIO) -> None:
        self.fallback = fallback

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if not str(path).endswith(SUFFIX):
            self.fallback.save_checkpoint(checkpoint, path, storage_options=storage_options)
        elif storage_options is not None:
            raise TypeError("a safetensors checkpoint takes no storage_options")
        else:
            training_state.write(checkpoint, Location.of(path))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if str(path).endswith(SUFFIX):
            return training_state.read(Location.of(path))
        return self.fallback.load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        own = str(path).endswith(SUFFIX)
        (TorchCheckpointIO() if own else self.fallback).remove_checkpoint(path)

    def teardown(self) -> None:
        self.fallback.teardown()


class SafetensorsCheckpoint(ModelCheckpoint):
    """A `ModelCheckpoint` that writes `<name>.safetensors`: the whole state, with no pickle.

    A Trainer that has it also resumes from such files. It takes `ModelCheckpoint`'s arguments.
    """

    FILE_EXTENSION = SUFFIX

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        _install(trainer.strategy)
        super().setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        try:
            rehearsal = trainer._checkpoint_connector.dump_checkpoint(self.save_weights_only)
        except Exception as error:  # a hook may need what only a training step provides
            rank_zero_warn(f"SafetensorsCheckpoint could not try a checkpoint early: {error!r}")
        else:
            tree.encode(rehearsal)

    def _find_last_checkpoints(self, trainer: pl.Trainer) -> set[str]:
        """Lightning would also take "last.fp8.safetensors" for a last checkpoint."""
        found = super()._find_last_checkpoints(trainer)
        return {path for path in found if not _FP8_FILE.search(path)}


def _install(strategy: Strategy) -> None:
    """Go beneath any wrapper, so that an asynchronous `CheckpointIO` stays asynchronous."""
    if type(strategy).load_checkpoint is not Strategy.load_checkpoint:
        raise ValueError(
            f"{type(strategy).__name__} loads checkpoints in its own format, so it cannot use "
            "SafetensorsCheckpoint; use ModelCheckpoint with it"
        )
    owner: Any = strategy
    while isinstance(getattr(owner.checkpoint_io, "_checkpoint_io", None), CheckpointIO):
        owner = owner.checkpoint_io
    inner = owner.checkpoint_io
    if isinstance(inner, SafetensorsIO):
        return
    if type(inner) is not TorchCheckpointIO:
        rank_zero_warn(
            f"SafetensorsCheckpoint writes its own files; {type(inner).__name__} handles only "
            f"paths that do not end in {SUFFIX}."
        )
    owner._checkpoint_io = SafetensorsIO(inner)


def load_from_checkpoint(
    cls: type[Loadable], path: PathLike, *, strict: bool | None = None, **hyperparameters: Any
) -> Loadable:
    """`cls.load_from_checkpoint` for a `SafetensorsCheckpoint` file. The result is on the CPU.

    Keyword arguments replace saved hyperparameters. The weights are the exact master weights.
    """
    if not (isinstance(cls, type) and issubclass(cls, pl.LightningModule | pl.LightningDataModule)):
        raise TypeError(f"cls must be a LightningModule or LightningDataModule class, got {cls!r}")
    checkpoint = _pl_migrate_checkpoint(training_state.read(Location.of(path)))
    checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(hyperparameters)
    loaded: Any = _load_state(cls, checkpoint, strict=strict, **hyperparameters)
    return loaded
