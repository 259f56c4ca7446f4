"""The health file of a run: one JSON object per line, only ever appended to.

Each monitor writes a "start" record, a "sample" record per sampled step, and an "end" record.
"""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8train.formats.elements import LARGEST
from fp8train.health.measure import FIGURES
from fp8train.recipes.base import ROLES

VERSION = 1

Record = dict[str, Any]


def file_name(rank: int) -> str:
    return f"fp8_health.rank{rank}.jsonl" if rank else "fp8_health.jsonl"


def files_in(directory: Path) -> list[Path]:
    """Rank 0's first."""
    return [*directory.glob(file_name(0)), *sorted(directory.glob("fp8_health.rank*.jsonl"))]


def append(path: Path, record: Record) -> None:
    line = json.dumps(_plain(record), separators=(",", ":"), allow_nan=False).encode() + b"\n"
    with path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a killed run left half a line
                line = b"\n" + line
        file.write(line)


def _plain(value: Any) -> Any:
    """Floats with six digits, and null for those that JSON lacks."""
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def read(path: Path) -> Iterator[Record | None]:
    """Each line's record, or None if the line is cut off or damaged."""
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            version = record.get("version") if isinstance(record, dict) else None
            if isinstance(version, int) and version > VERSION:
                raise ValueError(
                    f"{path} has version {version}, but this fp8train reads up to {VERSION}; "
                    "upgrade fp8train"
                )
            yield record if _is_sound(record) else None


def _is_sound(record: Any) -> bool:
    try:
        if record["type"] == "start":
            names = [recipe["name"] for recipe in record["recipes"].values()]
            return _are(int, record["rank"], record["ranks"]) and _are(str, *names)
        seen = record["first_nonfinite"]
        return (
            _are(int, record["step"], record["since"] or 0)
            and all(_are(int, step) and _is_figure(loss) for step, loss in record["losses"])
            and (seen is None or _is_sighting(seen))
            and (record["type"] == "end" or all(map(_is_row, record["operands"])))
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        return False


def _is_sighting(seen: Any) -> bool:
    return (
        _are(int, seen["step"], seen["order"])
        and _are(str, seen["operand"], *seen["layers"])
        and _is_expert(seen.get("expert"))
    )


def _is_row(row: Any) -> bool:
    return (
        _are(str, row["layer"], row["copy"])
        and row["operand"] in ROLES
        and row["element"] in LARGEST
        and _are(int, row["casts"], row["recasts"])
        and all(_is_figure(row[name]) for name in FIGURES)
        and _is_expert(row.get("expert"))
        and _is_expert(row.get("recast_expert"))
    )


def _is_expert(value: Any) -> bool:
    return value is None or _are(int, value)


def _are(kind: type, *values: Any) -> bool:
    return all(type(value) is kind for value in values)


def _is_figure(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and abs(value) < 1e300)
