"""A run's directory: choosing it, and keeping what an earlier run left there."""

import csv
import itertools
import shutil
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.loggers.logger import rank_zero_experiment

from fp8train.callback import fp8_files
from fp8train.demo.config import Config

CHECKPOINT = "last.ckpt"
_RESULTS = (CHECKPOINT, "last.fp8.safetensors*", "metrics.csv", "fp8_health*.jsonl")


def choose(config: Config, force: bool) -> Path:
    """Writes nothing, so that all ranks, which start at different times, choose alike."""
    if config.out is None:
        name = config.recipe["name"] if config.recipe else "none"
        paths = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
        return next(path for path in paths if not path.exists())
    if "://" in config.out:
        raise ValueError(f"out must be a local directory, got {config.out!r}")
    out = Path(config.out).expanduser()
    nearest = next(path for path in (out, *out.parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"out must be a directory, but {str(nearest)!r} is a file")
    if config.resume:
        if force:
            raise ValueError("--force would delete the run that resume=true continues; drop one")
        if not (out / CHECKPOINT).exists():
            raise FileNotFoundError(f"cannot resume: there is no {out / CHECKPOINT}")
    elif _results(out) and not force:
        raise FileExistsError(
            f"out={config.out} already holds a run; give another directory, resume=true to "
            "continue it, or --force to replace it"
        )
    return out


def clear(out: Path) -> None:
    """Delete an earlier run's results, and nothing else."""
    fp8_files.remove(out / CHECKPOINT)
    for path in _results(out):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _results(out: Path) -> list[Path]:
    return [path for pattern in _RESULTS for path in out.glob(pattern)]


class _ContinuingWriter(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """Lightning's deletes the file."""

    def save(self) -> None:
        path = Path(self.metrics_file_path)
        if not self.metrics_keys and path.exists():
            with path.open(newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])
        super().save()


class MetricsLog(CSVLogger):
    """Writes `metrics.csv` straight into `out`, after the rows of a run that is being resumed."""

    def __init__(self, out: Path) -> None:
        # Each row is written at once, so that a run that is killed keeps its losses.
        super().__init__(out, name="", version="", flush_logs_every_n_steps=1)

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._experiment is None:
            self._experiment = _ContinuingWriter(self.log_dir)
        return self._experiment
