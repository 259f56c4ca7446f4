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

from fp8train.checkpoint.storage.paths import SUFFIX, Location, PathLike
from fp8train.checkpoint.training import json_tree, training_state

Loadable = TypeVar("Loadable", pl.LightningModule, pl.LightningDataModule)

_FP8_FILE = re.compile(r"\.fp8(-\d{5}-of-.*)?\.safetensors$")


class SafetensorsIO(CheckpointIO):
    """Handles paths that end in ".safetensors", and leaves all others to `fallback`."""

    def __init__(self, fallback: CheckpointIO) -> None:
        self.fallback = fallback
        self.last_paths: set[str] = set()  # each may be a link to another of the run's checkpoints

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if not str(path).endswith(SUFFIX):
            self.fallback.save_checkpoint(checkpoint, path, storage_options=storage_options)
        elif storage_options is not None:
            raise TypeError("a safetensors checkpoint takes no storage_options")
        else:
            file = Location.of(path)
            training_state.write(checkpoint, file.as_alias() if path in self.last_paths else file)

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

    A Trainer that has it also resumes from such files.

    Args:
        *args, **kwargs: Those of `ModelCheckpoint`.

    Raises:
        ValueError: At setup, if the strategy has a checkpoint format of its own.
        TypeError: When training starts, if a value in the checkpoint would need pickle.

    Example:
        saver = checkpoint.SafetensorsCheckpoint("run", save_last=True)
        pl.Trainer(callbacks=[FP8Callback(), saver]).fit(module, data, ckpt_path="last")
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
            json_tree.encode(rehearsal)

    def _save_checkpoint(self, trainer: pl.Trainer, filepath: str) -> None:
        if filepath == self.last_model_path:
            _install(trainer.strategy).last_paths.add(filepath)
        super()._save_checkpoint(trainer, filepath)

    def _find_last_checkpoints(self, trainer: pl.Trainer) -> set[str]:
        """Lightning would also take "last.fp8.safetensors" for a last checkpoint."""
        found = super()._find_last_checkpoints(trainer)
        return {path for path in found if not _FP8_FILE.search(path)}


def _install(strategy: Strategy) -> SafetensorsIO:
    """Install our IO once, beneath any wrapper, so that `AsyncCheckpointIO` stays asynchronous."""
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
        return inner
    if type(inner) is not TorchCheckpointIO:
        rank_zero_warn(
            f"SafetensorsCheckpoint writes its own files; {type(inner).__name__} handles only "
            f"paths that do not end in {SUFFIX}."
        )
    owner._checkpoint_io = SafetensorsIO(inner)
    return owner._checkpoint_io


def load_from_checkpoint(
    cls: type[Loadable], path: PathLike, *, strict: bool | None = None, **hyperparameters: Any
) -> Loadable:
    """`cls.load_from_checkpoint` for a file that `SafetensorsCheckpoint` wrote.

    Args:
        cls: A LightningModule or LightningDataModule class.
        path: A local path or an fsspec URL.
        strict: Whether the keys must match exactly. By default, the module's `strict_loading`.
        **hyperparameters: Values that replace the saved ones.

    Returns:
        The plain module on the CPU, with the exact master weights.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: The file is damaged, or holds no training state.

    Example:
        module = checkpoint.load_from_checkpoint(MyModule, "run/last.safetensors", rate=1e-4)
    """
    if not (isinstance(cls, type) and issubclass(cls, pl.LightningModule | pl.LightningDataModule)):
        raise TypeError(f"cls must be a LightningModule or LightningDataModule class, got {cls!r}")
    checkpoint = _pl_migrate_checkpoint(training_state.read(Location.of(path)))
    checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(hyperparameters)
    loaded: Any = _load_state(cls, checkpoint, strict=strict, **hyperparameters)
    return loaded
