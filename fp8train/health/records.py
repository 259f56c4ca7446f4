"""The health file of a run: one JSON object per line, only ever appended to."""

import json
import math
import os
from pathlib import Path
from typing import Any

VERSION = 1
PATTERN = "fp8_health*.jsonl"


def file_name(rank: int) -> str:
    return f"fp8_health.rank{rank}.jsonl" if rank else "fp8_health.jsonl"


def append(path: Path, record: dict[str, Any]) -> None:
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
