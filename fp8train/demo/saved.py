"""The files of a run, and reading its model back from them. Nothing here imports Lightning."""

import dataclasses
import math
import re
import shlex
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.sources import open_source
from fp8train.checkpoint.storage.paths import INDEX, Location, parts
from fp8train.checkpoint.training import training_state
from fp8train.config_files import read_config
from fp8train.demo.config import SAVED_CONFIG, ModelConfig, load

CHECKPOINT = "last.ckpt"
FP8_FILE = "last.fp8.safetensors"
METRICS = "metrics.csv"
# Every name that a run writes to.
NAMES = re.compile(
    r"config\.yaml|metrics\.csv|last\.ckpt|fp8_health(\.rank\d+)?\.jsonl"
    r"|last\.fp8(\.safetensors(\.index\.json)?|-\d{5}-of-\d{5}(-[0-9a-f]{16})?\.safetensors)"
)
# A saved config lists every key, where a hand-written one would hardly have all of these.
SAVED_KEYS = {"out", "resume", "backend", "val_batches", "sample_bytes", "overrides", "nodes"}
# Where a checkpoint keeps the config's `model` section.
SHAPE_KEY = "model_config"


class Run(NamedTuple):
    folder: Path
    weights: Path  # the checkpoint or the FP8 file, which need not exist


def find(source: str, *, open_weights: bool) -> Run | None:
    """The run whose directory, checkpoint or FP8 file `source` is; None for any other source.

    A run is known by its saved config. With `open_weights`, so is one that has lost it.
    """
    location = Location.of(source)
    if not location.is_local:
        return None
    path = Path(location.path)
    if path.name in (CHECKPOINT, FP8_FILE, FP8_FILE + INDEX):
        run = Run(path.parent, path.with_name(path.name.removesuffix(INDEX)))
    elif path.is_dir():
        # The checkpoint gives the FP8 file's bytes, and has the master weights too.
        only_fp8 = parts(path / FP8_FILE) and not (path / CHECKPOINT).exists()
        run = Run(path, path / (FP8_FILE if only_fp8 else CHECKPOINT))
    else:
        return None
    ours = _has_saved_config(run.folder) or (open_weights and _holds_byte_model(run))
    return run if ours else None


def _has_saved_config(folder: Path) -> bool:
    try:
        return read_config(folder / SAVED_CONFIG).keys() >= SAVED_KEYS
    except (OSError, ValueError):
        return False


def _holds_byte_model(run: Run) -> bool:
    file = run.folder / FP8_FILE if parts(run.folder / FP8_FILE) else run.weights
    try:
        return "model.blocks.0.attention.qkv.1.weight" in open_source(file).entries
    except (OSError, ValueError):
        return False


def read(run: Run) -> tuple[ModelConfig, Contents]:
    """The run's shape and weights, under the names of `ByteModel`. Warns if it is unfinished."""
    if not _has_saved_config(run.folder):
        raise ValueError(
            f"{run.weights} is from `fp8train train`, but {run.folder / SAVED_CONFIG}, which gives "
            "the model's shape, is missing or damaged; put the run's own back"
        )
    config = load(str(run.folder / SAVED_CONFIG))
    contents, checkpoint = _open(run)
    contents = contents.beneath("model.")
    _check_shape(run, config.model, contents, checkpoint.get(SHAPE_KEY, {}))
    losses = _validation_losses(run.folder / METRICS)
    steps = checkpoint.get("global_step", max(losses, default=config.steps))
    if not math.isfinite(losses.get(steps, 0)):
        raise ValueError(
            f"the run in {run.folder} diverged: its validation loss after {steps} steps is "
            f"{losses[steps]}; train again with a lower lr"
        )
    if steps < config.steps:
        resume = shlex.join(["fp8train", "train", f"out={run.folder}", "resume=true"])
        warnings.warn(
            f"the run is unfinished, so this is its model after {steps} of {config.steps} steps; "
            f"if it has stopped, `{resume}` continues it",
            stacklevel=2,
        )
    return config.model, contents


def _open(run: Run) -> tuple[Contents, dict[str, Any]]:
    """The weights, and the rest of the checkpoint if they come from one."""
    if not parts(run.weights):
        if parts(run.folder / FP8_FILE) or (run.folder / CHECKPOINT).exists():
            raise FileNotFoundError(f"{run.weights} does not exist; export {run.folder} itself")
        raise FileNotFoundError(
            f"the run in {run.folder} has no {CHECKPOINT}: it saves first at a validation, so it "
            "has not come that far, or the file was removed"
        )
    if run.weights.name == FP8_FILE:
        return open_source(run.weights), {}
    file = Location.of(run.weights)
    try:
        if run.weights.is_dir():
            from fp8train.demo.sharded import read_sharded  # its imports take a second

            checkpoint = read_sharded(run.weights)
        else:
            checkpoint = training_state.read(file)
        return training_state.model_in(file, checkpoint), checkpoint
    except ValueError as error:
        if not parts(run.folder / FP8_FILE):
            raise
        raise ValueError(f"{error}. You can export {run.folder / FP8_FILE} instead") from None


def _check_shape(run: Run, shape: ModelConfig, contents: Contents, trained: dict[str, int]) -> None:
    """No tensor shows `heads`, `context` or `top_k`, so a checkpoint records them as `trained`."""
    config = run.folder / SAVED_CONFIG
    for key, value in dataclasses.asdict(shape).items():
        if trained.get(key, value) != value:
            raise ValueError(
                f"{config} has model.{key}={value}, but {run.weights.name} was trained with "
                f"{trained[key]}; change it back"
            )
    with torch.device("meta"):
        expected = {key: list(value.shape) for key, value in shape.build().state_dict().items()}
    found = {key: list(entry.shape) for key, entry in contents.entries.items()}
    for key in expected | found:
        if expected.get(key) != found.get(key):
            raise ValueError(
                f"{run.weights} does not fit {config}: tensor {key!r} is "
                f"{found.get(key, 'absent')} in the first, and {expected.get(key, 'absent')} "
                "by the second"
            )


def metric_rows(path: Path) -> list[list[str]]:
    """The header and the rows, without the half row that a killed run may have left."""
    *lines, unfinished = path.read_text("utf-8-sig", "replace").split("\n")
    return [line.split(",") for line in lines or [unfinished or "step"]]


def _validation_losses(path: Path) -> dict[int, float]:
    """By the number of steps done. An export does not need the file, so it may be gone."""
    header, *rows = metric_rows(path) if path.is_file() else [[]]
    named = (dict(zip(header, row, strict=False)) for row in rows)
    logged = (row for row in named if row.get("val_loss"))
    try:
        return {int(row["step"]) + 1: float(row["val_loss"]) for row in logged}
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}); move it away to export the run") from None
