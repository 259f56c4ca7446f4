"""Training the demo model with Lightning, and checking the file that the run leaves."""

import contextlib
import dataclasses
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from fp8train import checkpoint
from fp8train.callback import FP8Callback
from fp8train.callback.lightning import fp8_files
from fp8train.conversion.convert import convert
from fp8train.demo import directory
from fp8train.demo.config import Config
from fp8train.demo.data import load_text
from fp8train.demo.model import continue_text, next_byte_loss
from fp8train.demo.module import LanguageModel
from fp8train.demo.optimizer import MAX_GRAD_NORM
from fp8train.kernels import backends
from fp8train.modules.base import fp8_layers

_PROMPT_BYTES = 24
_ADVICE = (
    "Checkpoint directory .* exists and is not empty",
    "Detected an existing checkpoint",
    "torch.distributed is disabled",
    ".*LeafSpec",
)


class Result(NamedTuple):
    trained_loss: float
    reloaded_loss: float
    file: Path
    sample: str


def train(config: Config, force: bool = False) -> Result | None:
    """Run the job. Ranks other than 0 return None."""
    out = directory.choose(config, force)
    text, held_out = load_text(config.data.path, config.model.context)
    torch.manual_seed(config.seed)
    module = LanguageModel(config, text, held_out)
    with _without_advice():
        trainer = _trainer(config, out, force)
        if config.recipe is not None:
            # Fail here, before other ranks are started and the directory is made.
            convert(_skeleton(config), **_conversion(config))
            backends.resolve(config.backend, trainer.strategy.root_device)
        resumed = out / directory.CHECKPOINT if config.resume else None
        trainer.fit(module, ckpt_path=resumed, weights_only=True)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if not trainer.is_global_zero:
        return None
    trained_loss = float(trainer.callback_metrics["val_loss"])
    if not math.isfinite(trained_loss):
        raise RuntimeError(
            f"training diverged: the validation loss is {trained_loss}; try a lower lr, or "
            "health_every=10 to find the layer"
        )
    with _without_advice():
        fresh = LanguageModel(config, text, held_out)
        return Result(trained_loss, *_reload(fresh, trainer, out / directory.CHECKPOINT))


def _conversion(config: Config) -> dict[str, Any]:
    names = ("recipe", "include", "exclude", "overrides", "backend", "fuse")
    return {name: getattr(config, name) for name in names}


def _skeleton(config: Config) -> nn.Module:
    with torch.device("meta"):
        return nn.ModuleDict({"model": config.model.build()})


def _trainer(config: Config, out: Path, force: bool) -> pl.Trainer:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    on_gpu = config.accelerator == "cuda" or (config.accelerator == "auto" and gpus > 0)
    if on_gpu and config.devices > gpus:
        raise RuntimeError(
            f"the config asks for {config.devices} CUDA device(s), but torch finds {gpus}; "
            "set devices= lower, or accelerator=cpu"
        )
    strategy: Any = config.strategy
    if strategy == "fsdp2":
        strategy = ModelParallelStrategy(data_parallel_size=config.ranks, tensor_parallel_size=1)
    elif config.ranks > 1:
        strategy = "ddp"
    precision: Any = config.precision
    if precision == "auto":
        precision = "bf16-mixed" if on_gpu else "32-true"
    callbacks = [
        _Start(config, out, force),
        # A log file gets ten lines, where a terminal is redrawn at each step.
        _Progress(refresh_rate=1 if sys.stdout.isatty() else max(1, config.steps // 10)),
        ModelCheckpoint(out, Path(directory.CHECKPOINT).stem, enable_version_counter=False),
    ]
    if config.recipe is not None:
        callbacks.append(FP8Callback(**_conversion(config), health_every=config.health_every))
    return pl.Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=config.devices,
        num_nodes=config.nodes,
        strategy=strategy,
        precision=precision,
        callbacks=callbacks,
        logger=directory.MetricsLog(out),
        default_root_dir=out,
        max_steps=config.steps,
        gradient_clip_val=MAX_GRAD_NORM,
        val_check_interval=config.val_every,
        check_val_every_n_epoch=None,
        log_every_n_steps=max(1, min(10, config.steps // 20)),
        num_sanity_val_steps=0,
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )


class _Progress(TQDMProgressBar):
    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(disable=True)


class _Start(pl.Callback):
    """Touches the run's directory only once the model is converted and restored."""

    def __init__(self, config: Config, out: Path, force: bool) -> None:
        self._config, self._out, self._force = config, out, force

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if (done := checkpoint["global_step"]) >= self._config.steps:
            raise ValueError(
                f"the run in {self._out} has already done {done} steps; to go on, set steps= higher"
            )
        for saved in checkpoint.get("optimizer_states", ()):  # a sharded checkpoint shows none
            coded = "correction" in saved["param_groups"][0]
            directory.check_optimizer(self._config, "fp8" if coded else "adamw")

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            directory.prepare(self._out, self._config, self._force, trainer.global_step)
        trainer.strategy.barrier()


@torch.no_grad()
def _reload(module: LanguageModel, trainer: pl.Trainer, file: Path) -> tuple[float, Path, str]:
    """Fill a new module from the run's FP8 file; the baseline has only Lightning's checkpoint."""
    config, device = module.config, trainer.strategy.root_device
    module.to(device).eval()
    if config.recipe is not None:
        file = Path(fp8_files.beside(file))
        # Converted first, so that the frozen layers take over the run's backend.
        convert(module, **_conversion(dataclasses.replace(config, fuse=False)))
        recipes = (layer.recipe for layer in fp8_layers(module).values())
        quantized = any("forward" not in recipe.high_precision for recipe in recipes)
        checkpoint.load(module, file, frozen=quantized)
    elif file.is_dir():
        from torch.distributed.checkpoint import load

        load({"state_dict": module.state_dict()}, checkpoint_id=file, no_dist=True)
    else:
        module.load_state_dict(torch.load(file, "cpu", weights_only=True)["state_dict"])
    with trainer.precision_plugin.forward_context():
        losses = [next_byte_loss(module.model, batch.to(device)) for batch in module.held_out]
        context = config.model.context
        prompt = module.held_out[0][0, :_PROMPT_BYTES].to(device)
        sample = continue_text(module.model, prompt, config.sample_bytes, context, config.seed)
    return float(torch.stack(losses).mean()), file, sample


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """Lightning's tips are for whoever writes the Trainer, which the command's user does not."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for message in _ADVICE:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        logger.setLevel(level)
