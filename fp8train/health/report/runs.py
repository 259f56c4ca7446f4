"""Reading run directories, whole or half-written, into what the page draws."""

import csv
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fp8train.health import records
from fp8train.health.diagnosis import Examiner, Finding, Row
from fp8train.health.records import Record
from fp8train.health.report import trainer_log

MAX_COLUMNS = 200  # more samples than this share columns
_METRICS = "metrics.csv"


@dataclass(slots=True)
class Cell:
    """An operand in one column: the worst of its copies, ranks and samples."""

    snr_db: float | None = None
    clipped: float | None = None
    flushed: float | None = None
    casts: int = 0
    recasts: int = 0
    # Of the rowwise copy whose amax came nearest to its largest value, or went furthest past it.
    amax: float | None = None
    smallest: float | None = None
    largest: float | None = None

    @property
    def recast_rate(self) -> float | None:
        return self.recasts / self.casts if self.casts else None

    def add(self, row: Row) -> None:
        for name, worst in (("snr_db", min), ("clipped", max), ("flushed", max)):
            values = [value for value in (getattr(self, name), row[name]) if value is not None]
            setattr(self, name, worst(values, default=None))
        self.casts += row["casts"]
        self.recasts += row["recasts"]
        if not (row["amax"] and row["largest"]) or (row["copy"] != "rowwise" and self.amax):
            return
        if not (self.amax and self.largest) or (
            row["amax"] / row["largest"] > self.amax / self.largest
        ):
            self.amax, self.smallest, self.largest = row["amax"], row["smallest"], row["largest"]


@dataclass
class Run:
    name: str
    curves: dict[str, dict[int, float]] = field(default_factory=dict)  # NaN where not finite
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)
    samples: int = 0
    ranks: int = 0
    columns: list[int] = field(default_factory=list)  # the last step of each
    # By layer, then by operand and column.
    cells: dict[str, dict[tuple[str, int], Cell]] = field(default_factory=dict)
    worst: dict[str, tuple[Finding, int]] = field(default_factory=dict)  # with its step
    first_nonfinite: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)

    def ranking(self) -> list[str]:
        """The layers, worst first."""
        return sorted(self.worst, key=lambda layer: -self.worst[layer][0].severity)


def load_runs(paths: Sequence[Path]) -> list[Run]:
    """A directory that is no run itself stands for the runs beneath it."""
    directories = list(dict.fromkeys(run for path in paths for run in _find_runs(path)))
    root = Path(os.path.commonpath([directory.parent for directory in directories]))
    runs = [_load(directory, str(directory.relative_to(root))) for directory in directories]
    if not any(run.curves or run.cells or run.first_nonfinite for run in runs):
        raise ValueError(
            f"{', '.join(map(str, paths))}: no loss and no health sample can be read yet; "
            "wait until the run has logged a step"
        )
    return runs


def _find_runs(path: Path) -> list[Path]:
    if not path.is_dir():
        why = "is a file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {why}; pass the directory of a run")
    directory = Path(os.path.abspath(path))
    own = _nearest(directory, lambda one: (one / _METRICS).is_file() or records.files_in(one))
    if own == {directory}:
        return [directory]
    # A Trainer's log must not hide health samples in a folder beneath it.
    if runs := own | _nearest(directory, trainer_log.files_in):
        return sorted(runs)
    raise ValueError(
        f"{path} holds no {_METRICS} and no {records.file_name(0)}; pass the `out` directory of "
        "`fp8train train` or of health.monitor, or a Trainer's `output_dir`"
    )


def _nearest(directory: Path, is_run: Callable[[Path], object]) -> set[Path]:
    for pattern in ("*", "*/*", "*/*/*", "*/*/*/*"):
        if runs := set(filter(is_run, {found.parent for found in directory.glob(pattern)})):
            return runs
    return set()


def _load(directory: Path, name: str) -> Run:
    run = Run(name)
    if (directory / _METRICS).is_file():
        _read_metrics(run, directory / _METRICS)
    else:
        run.curves = trainer_log.losses(directory, run.notes)
    _read_health(run, records.files_in(directory))
    if not run.curves:
        run.notes.append("No loss was logged.")
    for label, curve in run.curves.items():
        if steps := [step for step, loss in curve.items() if math.isnan(loss)]:
            run.notes.append(f"{label} is not finite at {len(steps)} steps, first at {min(steps)}.")
    return run


def _read_metrics(run: Run, path: Path) -> None:
    """Every column with "loss" in its name. A later row replaces an earlier one of its step."""
    *lines, unfinished = path.read_text("utf-8-sig", errors="replace").split("\n")
    damaged = 0
    if unfinished.strip():
        damaged += 1  # its last number may lack digits
    try:
        for row in csv.DictReader(lines):
            try:
                step = int(row["step"])
                losses = {k: float(v) for k, v in row.items() if k and v and "loss" in k.lower()}
            except (KeyError, TypeError, ValueError):
                damaged += 1
                continue
            for label, loss in losses.items():
                run.curves.setdefault(label, {})[step] = loss if math.isfinite(loss) else math.nan
    except csv.Error as error:
        run.notes.append(f"{path.name} could not be read to its end: {error}.")
    _note_damage(run, path, damaged)


def _note_damage(run: Run, path: Path, count: int) -> None:
    if count:
        lines = "1 line is" if count == 1 else f"{count} lines are"
        run.notes.append(f"{path.name}: {lines} cut off or damaged, and left out.")


class _HealthFile:
    """One rank's file. A resumed run replaces whatever was written from its first step on."""

    def __init__(self, path: Path) -> None:
        self.path, self.damaged = path, 0
        self.start: Record = {"rank": 0, "ranks": 0, "recipes": {}}
        self._attempts: list[int | None] = []  # the monitor that wrote each line
        firsts: list[float] = [math.inf]
        sampled = []
        for record in records.read(path):
            if record is None:
                self.damaged += 1
            elif record["type"] == "start":
                self.start = {**record, "recipes": {**self.start["recipes"], **record["recipes"]}}
                firsts.append(math.inf)
            else:
                if record["since"] is not None:
                    firsts[-1] = min(firsts[-1], record["since"])
                if record["type"] != "end":
                    sampled.append((len(firsts) - 1, record["step"]))
            self._attempts.append(None if record is None else len(firsts) - 1)
        self._ends = [min(firsts[i + 1 :], default=math.inf) for i in range(len(firsts))]
        self.steps = {step for attempt, step in sampled if step < self._ends[attempt]}

    def __iter__(self) -> Iterator[tuple[Record, float]]:
        """Each record with the step from which it is void, but none that a live run has added."""
        for attempt, record in zip(self._attempts, records.read(self.path), strict=False):
            if attempt is not None and record is not None and record["type"] != "start":
                yield record, self._ends[attempt]


def _read_health(run: Run, paths: Sequence[Path]) -> None:
    files = [_HealthFile(path) for path in paths]
    ranks = files[0].start["ranks"] if files else 0
    if ranks and (stale := [file for file in files if file.start["rank"] >= ranks]):
        files = [file for file in files if file not in stale]
        names = ", ".join(file.path.name for file in stale)
        run.notes.append(f"Left out, as from an earlier run with more ranks: {names}.")
    if len(files) < ranks:
        run.notes.append(f"Only {len(files)} of {ranks} ranks have a health file here.")

    steps = sorted(set().union(*(file.steps for file in files)))
    width = max(math.ceil(len(steps) / MAX_COLUMNS), 1)
    column_of = {step: index // width for index, step in enumerate(steps)}
    run.columns = list({column: step for step, column in column_of.items()}.values())
    run.samples, run.ranks = len(steps), len(files)
    if width > 1:
        run.notes.append(f"Each column shows the worst of {width} samples.")
    if not steps:
        run.notes.append(
            "No step has been sampled yet."
            if files
            else "No FP8 health was recorded: set health_every, or call health.monitor with out."
        )

    losses: dict[int, list[float]] = defaultdict(list)
    sightings = []
    for file in files:
        _note_damage(run, file.path, file.damaged)
        run.recipes.update(file.start["recipes"])
        examiner = Examiner()
        for record, end in file:
            for step, loss in record["losses"]:
                if step < end:
                    losses[step].append(math.nan if loss is None else loss)
            if (seen := record["first_nonfinite"]) and seen["step"] < end:
                sightings.append({**seen, "rank": file.start["rank"]})
            if record["type"] != "end" and (step := record["step"]) < end:
                for row in record["operands"]:
                    _add(run, row, examiner.examine(row, step), step, column_of[step])
    run.first_nonfinite = min(
        sightings, key=lambda s: (s["step"], s["operand"] != "weight", s["order"]), default=None
    )
    if losses and all(map(is_validation, run.curves)):
        mean = {step: sum(values) / len(values) for step, values in losses.items()}
        run.curves = {"loss": mean, **run.curves}


def _add(run: Run, row: Row, finding: Finding, step: int, column: int) -> None:
    layer = row["layer"]
    run.cells.setdefault(layer, defaultdict(Cell))[row["operand"], column].add(row)
    if layer not in run.worst or finding.severity > run.worst[layer][0].severity:
        run.worst[layer] = finding, step


def is_validation(label: str) -> bool:
    return any(word in label.lower() for word in ("val", "test"))
