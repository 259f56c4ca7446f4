"""When an operand counts as degraded, and the change of recipe that answers it."""

import dataclasses
import glob
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fp8train.recipes import Recipe

Row = Mapping[str, Any]  # one quantized copy at one sample, as the health file has it

# About 10 dB below what each element type gives on Gaussian data.
SNR_LIMIT = {"e4m3": 21.0, "e5m2": 15.0, "e2m1": 8.0}
# Four bits flush small values by design.
FLUSHED_LIMIT = {"e4m3": 0.25, "e5m2": 0.25, "e2m1": 0.75}
CLIPPED_LIMIT = 0.001
RECAST_LIMIT = 0.5
RECAST_SPAN = 100  # a spike causes recasts until it leaves the history, which is no fault

# For a recipe that loses too much, one with finer scales or wider elements on the same GPUs.
_FINER = {"delayed": "blockwise", "current": "blockwise", "rowwise": "blockwise", "nvfp4": "mxfp8"}

# A remedy for a stale scale puts these back to their defaults.
_DELAY_FIELDS = ("margin", "history_length", "amax_rule", "guard", "guard_window")


class Finding(NamedTuple):
    """An operand's figure that is nearest to its limit, or furthest past it."""

    severity: float  # 1 at the limit
    metric: str
    text: str
    expert: int | None = None

    @property
    def degraded(self) -> bool:
        return self.severity > 1


class Examiner:
    """Judges the rows of one rank, sample after sample."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str, str], tuple[int, int, Counter[int | None]]] = {}

    def examine(self, row: Row, step: int) -> Finding:
        """The recast rate is judged over spans of `RECAST_SPAN` steps, from the first sample on.

        Each expert has a rate of its own, so recasts that move from one to another do not add up.
        """
        key = (row["layer"], row["operand"], row["copy"])
        since, casts, recasts = self._tallies.get(key, (step, 0, Counter()))
        casts += row["casts"]
        recasts[row.get("recast_expert")] += row["recasts"]
        ripe = step - since >= RECAST_SPAN
        self._tallies[key] = (step, 0, Counter()) if ripe else (since, casts, recasts)
        worst = worst_figure(row)._replace(expert=row.get("expert"))
        ((expert, count),) = recasts.most_common(1)
        # Recasts cost time and no accuracy, so they come up only when nothing else is wrong.
        if ripe and not worst.degraded and (rate := count / max(casts, 1)) > RECAST_LIMIT:
            text = f"was recast by the guard in {rate:.0%} of its casts, which costs time"
            worst = Finding(rate / RECAST_LIMIT, "recasts", text, expert)
        subject = row["operand"] + aside(worst.expert, row["copy"])
        return worst._replace(text=f"{subject} {worst.text}")


def aside(expert: int | None, copy: str = "rowwise") -> str:
    """What follows an operand's name, such as " (expert 3, columnwise copy)"; may be empty."""
    parts = [] if expert is None else [f"expert {expert}"]
    parts += [] if copy == "rowwise" else ["columnwise copy"]
    return f" ({', '.join(parts)})" if parts else ""


def worst_figure(row: Row) -> Finding:
    """Of those that measure accuracy. The text has no subject yet."""
    findings = [Finding(0.0, "", "held only zeros")]
    element = row["element"]
    if (snr := row.get("snr_db")) is not None:
        text = f"has a signal-to-noise ratio of {snr:.1f} dB (limit {SNR_LIMIT[element]:g})"
        findings.append(Finding(10 ** ((SNR_LIMIT[element] - snr) / 10), "snr_db", text))
    for metric, limit, values in (
        ("clipped", CLIPPED_LIMIT, "values clipped"),
        ("flushed", FLUSHED_LIMIT[element], "non-zero values flushed to zero"),
    ):
        if share := row.get(metric):
            text = f"has {share:.2%} of its {values} (limit {limit * 100:g}%)"
            findings.append(Finding(share / limit, metric, text))
    return max(findings)


def describe(recipe: Recipe) -> dict[str, Any]:
    """The recipe's name, and the fields that differ from its defaults."""
    fields, values = dataclasses.fields(recipe), recipe.to_dict()
    changed = [field.name for field in fields if getattr(recipe, field.name) != field.default]
    return {key: values[key] for key in ("name", *changed)}


def better_recipe(recipe: Mapping[str, Any], metric: str) -> str | dict[str, Any] | None:
    """What to try for a layer whose `metric` is past its limit; None if only exclusion is left.

    `recipe` is what `describe` gave. GEMMs that it keeps in high precision stay there.
    """
    name = recipe.get("name", "")
    same = {key: value for key, value in recipe.items() if key not in _DELAY_FIELDS}
    kept = {key: value for key, value in recipe.items() if key == "high_precision"}
    if metric == "recasts" and name == "nvfp4":
        better = {**same, "global_scaling": "current"}
    elif metric == "recasts":
        better = {"name": "current", **kept}
    elif recipe.get("guard") is False and recipe.get("global_scaling") != "current":
        better = {**same, "guard": True}
    elif name in _FINER:
        better = {"name": _FINER[name], **kept}
    else:
        return None
    return better if len(better) > 1 else better["name"]


def exclude_line(layers: Iterable[str]) -> str:
    return f"exclude={_literal([glob.escape(layer) for layer in layers])}"


def overrides_line(recipes: Mapping[str, Any]) -> str:
    return f"overrides={_literal({glob.escape(layer): value for layer, value in recipes.items()})}"


def _literal(value: Any) -> str:
    """Spelled so that Python and YAML both read it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    return str(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


def remedy(layer: str, recipe: Mapping[str, Any], finding: Finding) -> str:
    better = better_recipe(recipe, finding.metric)
    if better is None:
        return f"Keep it in high precision with {exclude_line([layer])}."
    advice = f"Try {overrides_line({layer: better})}"
    return f"{advice}." if finding.metric == "recasts" else f"{advice}, or {exclude_line([layer])}."


def trace(sighting: Mapping[str, Any]) -> str:
    """Where the first non-finite value was met, and where to look for its cause."""
    layers = ", ".join(map(repr, sighting["layers"])) + aside(sighting.get("expert"))
    cause = {
        "input": "It arose in the data, or after the FP8 layer that ran before.",
        "weight": "It came from the loaded weights or from the optimizer's last step.",
        "grad": "It arose in the loss, or in backward on the way to this layer. Under a "
        "GradScaler, an overflow now and then is expected.",
    }.get(sighting["operand"], "")
    return (
        f"The first non-finite value was in the {sighting['operand']} of layer {layers}, "
        f"at step {sighting['step']}. {cause}"
    )
