"""A run's directory: choosing it, and touching only the files that a run wrote there."""

import dataclasses
import itertools
import re
import shutil
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.loggers.logger import rank_zero_experiment

from fp8train.callback.lightning import fp8_files
from fp8train.checkpoint.storage.paths import Location, staged
from fp8train.config_files import read_config, to_yaml
from fp8train.demo.config import SAVED_CONFIG, Config
from fp8train.demo.saved import CHECKPOINT, METRICS, NAMES, SAVED_KEYS, metric_rows

_COLUMNS = re.compile(r"epoch|step|train_loss|val_loss|fp8/.*")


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
    earlier = _earlier_files(out, config.resume, force)
    if config.resume and out / SAVED_CONFIG in earlier and (out / CHECKPOINT).is_dir():
        check_optimizer(config, read_config(out / SAVED_CONFIG).get("optimizer", "adamw"))
    return out


def check_optimizer(config: Config, saved: str) -> None:
    if config.optimizer != saved:
        raise ValueError(f"the run has the state of optimizer={saved}, so it must resume with that")


def prepare(out: Path, config: Config, force: bool, step: int) -> None:
    """Make `out` ready for a run that starts at `step`, and save the run's settings there."""
    # Checked again, since another run may have taken the directory while this one started.
    earlier = _earlier_files(out, config.resume, force)
    if not config.resume:
        # The config goes last: it is what marks the other files as a run's.
        for path in sorted(earlier, key=lambda path: path.name == SAVED_CONFIG):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    else:
        if out / METRICS in earlier:
            _rewind_metrics(out / METRICS, step)
        if config.recipe is None:  # no later save would replace the FP8 file
            fp8_files.remove(out / CHECKPOINT)
        if (saved := out / SAVED_CONFIG) in earlier and not _is_ours(saved, resume=False):
            copies = (out / f"config.edited-{number}.yaml" for number in itertools.count(1))
            shutil.copyfile(saved, next(path for path in copies if not path.exists()))
    if not config.resume:
        (out / SAVED_CONFIG).touch(exist_ok=False)  # of two runs that got this far, one fails
    _replace(out / SAVED_CONFIG, dataclasses.replace(config, out=None, resume=False).to_yaml())


def _replace(path: Path, text: str) -> None:
    """In one step, so that a full disk leaves the old file."""
    with staged(Location.of(path.parent), replaces=()) as put:
        put(path.name, [text.encode()])


def _earlier_files(out: Path, resume: bool, force: bool) -> list[Path]:
    """The files that a run would replace. Raises unless it may replace them all."""
    # Looked up by name too, for a file system on which Config.yaml is config.yaml.
    named = [out / name for name in (SAVED_CONFIG, METRICS, CHECKPOINT) if (out / name).exists()]
    found = sorted({*named, *(path for path in out.glob("*") if NAMES.fullmatch(path.name))})
    # The files are a run's if a saved config lies beside them. With `resume`, loading the
    # checkpoint proves it, before anything is written.
    marked = resume or out / SAVED_CONFIG in found
    for path in found:
        if not (marked and _is_ours(path, resume)):
            raise FileExistsError(
                f"{path} is not as `fp8train train` wrote it, so not even --force replaces it; "
                "move it away, or give another out="
            )
    if found and not (resume or force):
        raise FileExistsError(
            f"out={out} already holds a run; give another directory, resume=true to "
            "continue it, or --force to replace it"
        )
    return found


def _is_ours(path: Path, resume: bool) -> bool:
    if path.is_symlink() or (path.is_dir() and path.name != CHECKPOINT):
        return False
    if path.name == METRICS:
        header = metric_rows(path)[0]
        return "step" in header and all(map(_COLUMNS.fullmatch, header))
    if path.name == SAVED_CONFIG:
        try:
            values = read_config(path)
        except ValueError:
            return False
        # Editing the saved config is one way to change a run that is resumed.
        unedited = path.read_text("utf-8", "replace") == to_yaml(values)
        return values.keys() >= SAVED_KEYS and (resume or unedited)
    return True


def _rewind_metrics(path: Path, step: int) -> None:
    """Drop the rows from `step` on, which the run will log again, and any repeated ones."""
    header, *rows = metric_rows(path)
    at = header.index("step")
    # A row repeats another if it has the same step and fills the same columns.
    latest = {
        (int(row[at]), *map(bool, row)): row
        for row in rows
        if len(row) == len(header) and row[at].isdecimal() and int(row[at]) < step
    }
    _replace(path, "".join(f"{','.join(row)}\r\n" for row in (header, *latest.values())))


class _ContinuingWriter(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """Do nothing, where Lightning's method would delete an existing `metrics.csv`."""

    def save(self) -> None:
        path = Path(self.metrics_file_path)
        if not self.metrics_keys and path.exists():
            self.metrics_keys = metric_rows(path)[0]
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
