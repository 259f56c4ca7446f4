"""Filling in the page, and writing it."""

import os
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from fp8train.health import diagnosis
from fp8train.health.report.runs import Run, load_runs

_LEAST_ROWS = 5  # of the table of worst layers, which also lists every degraded one


def write_report(run_dirs: Sequence[Path], out: Path) -> list[Run]:
    """Write one self-contained page about the runs, and return them."""
    from fp8train.health.report import figures

    runs = load_runs(run_dirs)
    plots = {"losses": figures.losses(runs)} if any(run.curves for run in runs) else {}
    for index, run in enumerate(runs):
        if run.cells:
            plots[f"heat-{index}"] = figures.heat_map(run)
            plots[f"range-{index}"] = figures.ranges(run)
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(source).render(
        runs=[_section(run) for run in runs],
        plots={key: figure.to_plotly_json() for key, figure in plots.items()},
        plotly=figures.get_plotlyjs(),
    )
    _replace(out.resolve() if out.is_symlink() else out, page)
    return runs


def _section(run: Run) -> dict[str, Any]:
    ranking = run.ranking()
    degraded = [layer for layer in ranking if run.worst[layer][0].degraded]
    # The weights of an experts module share one recipe, and the last of their patterns wins.
    by_urgency = sorted(degraded, key=lambda layer: run.worst[layer][0].metric != "recasts")
    better = {
        layer: diagnosis.better_recipe(run.recipes.get(layer, {}), run.worst[layer][0].metric)
        for layer in by_urgency
    }
    overrides = {layer: recipe for layer, recipe in better.items() if recipe is not None}
    excluded = [layer for layer in degraded if layer not in overrides]
    fixes = [diagnosis.overrides_line(overrides)] if overrides else []
    fixes += [diagnosis.exclude_line(excluded)] if excluded else []

    nonfinite = None
    if (seen := run.first_nonfinite) is not None:
        where = f" Rank {seen['rank']} met it first." if run.ranks > 1 else ""
        nonfinite = diagnosis.trace(seen) + where
    recipes = Counter(recipe["name"] for recipe in run.recipes.values())
    return {
        "name": run.name,
        "recipes": ", ".join(f"{name} ({count})" for name, count in recipes.items()),
        "losses": {label: curve[max(curve)] for label, curve in run.curves.items()},
        "last_step": max([*map(max, run.curves.values())] or run.columns, default=""),
        "samples": run.samples,
        "ranks": run.ranks,
        "layers": len(ranking),
        "degraded": len(degraded),
        "nonfinite": nonfinite,
        "notes": run.notes,
        "worst": [_row(run, layer) for layer in ranking[: max(len(degraded), _LEAST_ROWS)]],
        "fixes": fixes,
    }


def _row(run: Run, layer: str) -> dict[str, Any]:
    finding, step = run.worst[layer]
    better = diagnosis.better_recipe(run.recipes.get(layer, {}), finding.metric)
    lines = [] if better is None else [diagnosis.overrides_line({layer: better})]
    if finding.metric != "recasts":
        lines.append(diagnosis.exclude_line([layer]))
    return {"layer": layer or "(the model)", "finding": finding, "step": step, "lines": lines}


def _replace(out: Path, page: str) -> None:
    """A reader of `out` sees the old page or the new one, never a part."""
    if out.is_dir():
        raise ValueError(f"{out} is a directory; name the page's file, such as report.html")
    if out.is_file() and out.stat().st_size:
        with out.open("rb") as file:
            if b"<title>FP8 report: " not in file.read(1024):
                raise FileExistsError(
                    f"{out} exists and is not an FP8 report; choose another --out"
                )
    out.parent.mkdir(parents=True, exist_ok=True)
    temporary = out.with_name(f".{out.name}.{os.getpid()}.tmp")
    try:
        temporary.write_text(page, "utf-8", errors="replace")
        temporary.replace(out)
    finally:
        temporary.unlink(missing_ok=True)
