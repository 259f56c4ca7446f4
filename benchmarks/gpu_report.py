"""Everything worth knowing from a new GPU, in nine minutes and with no network: `make gpu`.

It runs doctor, tuning, the benchmarks and a short training run. Each stage has its share of the
time, and what it leaves goes to the later ones. Results are written as they come, so a run that
is cut short keeps them.
"""

import argparse
import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from fp8train.doctor.runner import OUT_OF_TIME, write_json

ROOT = Path(__file__).resolve().parent.parent
SHARES = {"doctor": 3, "tune": 5, "bench": 6, "train": 4}
# The config's layers and batch. Fewer blocks and steps keep its start and its checkpoint short.
SHORT_RUN = ("steps=40", "val_every=40", "val_batches=1", "model.depth=4", "sample_bytes=0")
# What a command needs beyond its own time limit, to start and to end.
MARGIN_SECONDS = 12


def run_command(words: list[str], seconds: float, log: Path, environment: dict[str, str]) -> str:
    """Run `fp8train` with these words, and say how it ended."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "fp8train", *words],
            stdout=file,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        return "cut short"
    finally:
        # Its workers too, which would hold the GPU through the next stage.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_stage(name: str, seconds: float, out: Path, train_arguments: list[str]) -> str:
    # The tuned table is one of the results, and the later stages run on it.
    environment = {**os.environ, "FP8TRAIN_TILES": str(out / "tiles.json")}
    log, results = out / f"{name}.log", out / f"{name}.json"
    if name == "train":
        return run_training(train_arguments, seconds, out, environment)
    command = ["bench", "--tune", "--only", "large"] if name == "tune" else [name]
    limits = ["--json", str(results), "--seconds", f"{max(1, seconds - MARGIN_SECONDS):.0f}"]
    status = run_command([*command, *limits], seconds, log, environment)
    return "cut short" if status == "failed" and only_lacked_time(results) else status


def only_lacked_time(results: Path) -> bool:
    """The commands count what they did not reach as failed."""
    record = json.loads(results.read_text("utf-8")) if results.exists() else {}
    errors = [one["detail"] for one in record.get("findings", ()) if one["status"] == "FAILED"]
    errors += [row["error"] for row in record.get("rows", ()) if "error" in row]
    return bool(errors) and all(error.endswith(OUT_OF_TIME) for error in errors)


def run_training(
    arguments: list[str], seconds: float, out: Path, environment: dict[str, str]
) -> str:
    run = out / "train"
    words = [
        "train",
        str(ROOT / "configs" / "gpu.yaml"),
        *SHORT_RUN,
        *arguments,
        f"out={run}",
        "--force",
    ]
    try:
        return run_command(words, seconds, out / "train.log", environment)
    finally:
        lines = (
            (run / "metrics.csv").read_text().splitlines() if (run / "metrics.csv").exists() else []
        )
        rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(lines)]
        write_json(out / "train.json", {"command": words, "metrics": rows})
        for checkpoint in run.glob("last.*"):  # gigabytes
            checkpoint.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument(
        "train", nargs="*", metavar="KEY=VALUE", help="settings of the training run"
    )
    parser.add_argument("--seconds", type=float, default=525, help="time limit (default: 525)")
    args = parser.parse_intermixed_args()
    out, deadline = args.out.resolve(), time.monotonic() + args.seconds
    out.mkdir(parents=True, exist_ok=True)
    for earlier in (*(f"{name}.json" for name in SHARES), "train/metrics.csv"):
        (out / earlier).unlink(missing_ok=True)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: sys.exit(1))  # so that the stage is ended and saved

    stages: dict[str, dict[str, Any]] = {name: {"status": "not reached"} for name in SHARES}
    for index, (name, share) in enumerate(SHARES.items()):
        began = time.monotonic()
        seconds = (deadline - began) * share / sum(list(SHARES.values())[index:])
        stages[name] = {"status": "cut short"}
        write_json(out / "stages.json", stages)
        status = run_stage(name, seconds, out, args.train)
        stages[name] = {"status": status, "seconds": round(time.monotonic() - began, 1)}
        write_json(out / "stages.json", stages)
        print(
            f"{name}: {status} after {stages[name]['seconds']} s; see {out / name}.log", flush=True
        )
    return int(any(stage["status"] != "ok" for stage in stages.values()))


if __name__ == "__main__":
    sys.exit(main())
