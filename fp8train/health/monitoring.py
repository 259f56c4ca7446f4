"""Watching every cast of a model, step by step."""

import math
import numbers
import operator
import os
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8train.conversion.options import check_count
from fp8train.dtensors import is_dtensor
from fp8train.health import diagnosis, records
from fp8train.health.grouped_journal import GroupedJournal
from fp8train.health.journal import to_host
from fp8train.health.observers import attach_probes, detach_probes
from fp8train.modules.base import fp8_weights
from fp8train.recipes.base import ROLES

_LAYERS_PER_WARNING = 5


class HealthWarning(UserWarning):
    """A `Monitor` found a degraded layer or a non-finite value, or could not record a sample.

    Example:
        To stop a run at the first such finding:

        >>> import warnings
        >>> from fp8train.health import HealthWarning
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", HealthWarning)  # then train within this block
    """


def monitor(
    model: nn.Module, *, every: int = 50, out: str | os.PathLike[str] | None = None
) -> "Monitor":
    """Watch what each cast of a converted model loses.

    No collective is ever called: each rank watches its own tensors, and writes a file of its own.

    Args:
        model: A model with FP8 layers. Layers in eval mode are not watched.
        every: One step in this many is measured in full, which syncs with the host. The other
            steps only count recasts and non-finite values.
        out: A local run directory. Samples are appended to its `fp8_health.jsonl`, which
            `fp8train report` reads.

    Returns:
        A `Monitor`. Call its `step()` after each optimizer step.

    Raises:
        TypeError: `model` is not a module, or `out` is not a path.
        ValueError: The model has no FP8 layer or is already monitored, `every` is not a positive
            integer, or `out` is a URL.

    Example:
        >>> import torch
        >>> from fp8train import Fp8Linear, health
        >>> layer = Fp8Linear(64, 64)
        >>> optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        >>> with health.monitor(layer, every=1) as monitor:
        ...     loss = layer(torch.randn(32, 64)).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     summary = monitor.step(loss=loss)
        >>> summary["fp8/input/snr_db"] > 21
        True
    """
    return Monitor(model, every=every, out=out)


class Monitor:
    """Watches a model's casts. `monitor` makes one, and describes the arguments and errors.

    As a context manager, it closes on exit.

    Attributes:
        operands: The last sample: one dict per `layer`, `operand` and `copy`, with the keys
            `element`, `amax`, `scale`, `smallest`, `largest`, `clipped`, `flushed`, `snr_db`,
            `casts`, `recasts` and `nonfinite`. A row of experts has the figures of the worst,
            whose number is `expert`, and the recasts of `recast_expert`.
        first_nonfinite: None, or a dict with the `step`, `layers` and `operand` of the first inf
            or NaN that a cast met, and its `expert` if it has one. It is set at the next sample,
            or on closing.

    Example:
        >>> import torch
        >>> from fp8train import Fp8Linear, health
        >>> layer = Fp8Linear(64, 64)
        >>> with health.monitor(layer, every=1) as monitor:
        ...     layer(torch.randn(32, 64)).square().mean().backward()
        ...     summary = monitor.step()
        >>> sorted({row["operand"] for row in monitor.operands}), monitor.first_nonfinite
        (['grad', 'input', 'weight'], None)
    """

    def __init__(
        self, model: nn.Module, *, every: int = 50, out: str | os.PathLike[str] | None = None
    ) -> None:
        check_count("every", every, least=1)
        weights = fp8_weights(model)
        layers = {name: weight.module for name, weight in weights.items()}
        if not layers:
            raise ValueError("the model has no Fp8Linear; call convert(model) first")
        for name, weight in weights.items():
            if any(weight.caster(role).observer is not None for role in ROLES):
                raise ValueError(f"layer {name!r} is already monitored; close that monitor first")

        self.operands: list[dict[str, Any]] = []
        self.first_nonfinite: dict[str, Any] | None = None
        self._every, self._calls, self._step = every, 0, 0
        self._since: int | None = None  # the first step after the last sample
        self._losses: list[tuple[int, Tensor]] = []
        self._warned: set[str] = set()
        self._examiner = diagnosis.Examiner()
        self._layers = layers
        self._recipes = {name: diagnosis.describe(layer.recipe) for name, layer in layers.items()}
        self._path = None if out is None else self._start_file(out)
        self._journal = GroupedJournal()
        self._journal.sampling = every == 1
        self._tracks = attach_probes(weights, self._journal)
        self._detach = weakref.finalize(self, detach_probes, list(layers.values()), self._journal)

    def _start_file(self, out: str | os.PathLike[str]) -> Path:
        if not isinstance(out, str | os.PathLike):
            raise TypeError(f"out must be the path of a run directory, got {out!r}")
        if "://" in os.fspath(out):
            raise ValueError(f"out must be a local directory, got {out!r}")
        distributed = dist.is_available() and dist.is_initialized()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        path = Path(out).absolute() / records.file_name(rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        start = {"type": "start", "version": records.VERSION, "rank": rank, "ranks": ranks}
        records.append(path, {**start, "every": self._every, "recipes": self._recipes})
        return path

    @torch._disable_dynamo
    def step(
        self, step: int | None = None, loss: Tensor | float | None = None
    ) -> dict[str, float] | None:
        """End a step, and issue a `HealthWarning` for whatever a sample shows to be newly wrong.

        Args:
            step: The number to record the step under. By default, one more than the last, from 1.
            loss: The step's loss, for the report: a number, or a tensor with one element.

        Returns:
            None, without a host sync, unless the step was sampled. Then a summary: the worst
            `fp8/<operand>/amax`, `clipped`, `flushed` and `snr_db` over all layers, with
            `fp8/recast_rate`, `fp8/nonfinite_casts` and `fp8/degraded_layers`.

        Raises:
            TypeError: `step` is not an integer, or `loss` is not one number.
            RuntimeError: The monitor is closed.
        """
        if not self._detach.alive:
            raise RuntimeError("this monitor is closed; make a new one with monitor(model)")
        try:
            label = self._step + 1 if step is None else operator.index(step)
        except TypeError:
            raise TypeError(
                f"step must be an integer, got {step!r}; a loss goes in loss="
            ) from None
        if loss is not None:
            value = _as_vector(loss)
            if self._path is not None:
                self._losses.append((label, value))
        journal, self._step = self._journal, label
        self._since = label if self._since is None else self._since
        self._calls += 1
        journal.end_step(label)
        sampled, journal.sampling = journal.sampling, (self._calls + 1) % self._every == 0
        return self._sample() if sampled else None

    def close(self) -> None:
        """Stop watching, and report what has happened since the last sample. Safe to repeat."""
        if self._detach.alive:
            self._detach()
            self._journal.end_step(self._step + 1)  # the casts of a step that was cut short
            self._sample(closing=True)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sample(self, closing: bool = False) -> dict[str, float]:
        seen = self._journal.read()
        sighting = None
        if seen is not None:
            where: dict[str, Any] = {"layers": seen.track.layers, "operand": seen.track.operand}
            where |= {} if seen.expert is None else {"expert": seen.expert}
            sighting = {"step": seen.step, "order": seen.order, **where}
        figures = [(track, track.figures()) for track in self._tracks if track.casts]
        for track in self._tracks:
            track.clear()
        rows = [{"layer": name, **own[0]} for track, own in figures for name in track.layers]
        values = to_host([loss for _, loss in self._losses])
        losses = [(at, float(value)) for (at, _), value in zip(self._losses, values, strict=True)]
        self._losses = []

        record = {
            "type": "end" if closing else "sample",
            "since": self._since,
            "step": self._step,
            "losses": losses,
            "first_nonfinite": sighting,
        }
        self._since = None
        messages = self._write(record if closing else {**record, "operands": rows})
        if sighting is not None and self.first_nonfinite is None:
            self.first_nonfinite = {key: value for key, value in sighting.items() if key != "order"}
            messages.append(diagnosis.trace(sighting))
        summary = {}
        if not closing:
            self.operands = rows
            degraded = _degraded(
                [(self._examiner.examine(r, self._step), r["layer"]) for r in rows]
            )
            messages += self._news_of(degraded) + self._news_of_conversion()
            summary = _summary([own for _, own in figures], len(degraded))
        for message in messages:
            warnings.warn(message, HealthWarning, stacklevel=3 if closing else 5)
        return summary

    def _write(self, record: dict[str, Any]) -> list[str]:
        """Append the record. A failure becomes a message, so that a full disk ends no run."""
        if self._path is not None:
            try:
                records.append(self._path, record)
            except OSError as error:
                return [f"A sample could not be written to {self._path}: {error.strerror}."]
        return []

    def _news_of(self, degraded: dict[str, diagnosis.Finding]) -> list[str]:
        new = [name for name in degraded if name not in self._warned]
        self._warned.update(new)
        lines = [
            f"FP8 layer {name!r} at step {self._step}: its {degraded[name].text}. "
            + diagnosis.remedy(name, self._recipes[name], degraded[name])
            for name in new[:_LAYERS_PER_WARNING]
        ]
        if rest := new[_LAYERS_PER_WARNING:]:
            named = (f"{name!r}{diagnosis.aside(degraded[name].expert)}" for name in rest)
            lines.append(f"Also degraded: {', '.join(named)}.")
        return ["\n".join(lines)] if lines else []

    def _news_of_conversion(self) -> list[str]:
        """A message for layers that were converted again: their new casters are not watched."""
        lost = [
            name
            for name, layer in self._layers.items()
            if any(caster.observer is None for caster in getattr(layer, "_casters", {}).values())
        ]
        for name in lost:
            del self._layers[name]
        advice = "were converted again and are no longer watched; call monitor after convert"
        return [f"Layers {', '.join(map(repr, lost))} {advice}."] if lost else []


def _as_vector(loss: Tensor | float) -> Tensor:
    if isinstance(loss, numbers.Real):
        return torch.tensor([float(loss)], dtype=torch.float32, device="cpu")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss must be a number or a tensor with one element, got {got}")
    local: Any = loss.detach()
    local = local.to_local() if is_dtensor(local) else local
    return local.to(torch.float32, copy=True).view(1)


def _degraded(findings: list[tuple[diagnosis.Finding, str]]) -> dict[str, diagnosis.Finding]:
    """Each degraded layer's worst finding, the worst layer first."""
    worst: dict[str, diagnosis.Finding] = {}
    for finding, name in sorted(findings, key=lambda pair: -pair[0].severity):
        if finding.degraded:
            worst.setdefault(name, finding)
    return worst


def _summary(figures: list[list[dict[str, Any]]], degraded: int) -> dict[str, float]:
    """The worst of each figure over all layers and experts. Every sample has the same keys."""
    summary, rows = {}, [row for own in figures for row in own]
    for role in ROLES:
        for metric, worst in (("amax", max), ("clipped", max), ("flushed", max), ("snr_db", min)):
            values = [r[metric] for r in rows if r["operand"] == role and r[metric] is not None]
            summary[f"fp8/{role}/{metric}"] = worst(values, default=math.nan)
    casts, recasts, nonfinite = (
        sum(own[0][key] for own in figures) for key in ("casts", "recasts", "nonfinite")
    )
    summary["fp8/recast_rate"] = recasts / max(casts, 1)
    summary["fp8/nonfinite_casts"] = float(nonfinite)
    summary["fp8/degraded_layers"] = float(degraded)
    return summary
