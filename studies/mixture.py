"""Train `configs/moe.yaml` with and without FP8, for three seeds. Skips runs that have a row."""

import csv
import tempfile
from pathlib import Path

from convergence import read_rows

from fp8train.demo import config, run

HERE = Path(__file__).parent
RESULTS = HERE / "mixture.csv"
SEEDS = (0, 1, 2)
RUNS = {
    "baseline": ["recipe=none"],
    "delayed": [],
    "delayed, attention only": ["exclude=*.mlp"],
    "delayed, experts only": ["exclude=*.attention"],
    "blockwise": ["recipe=blockwise"],
}


def validation_loss(name: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        overrides = [*RUNS[name], f"seed={seed}", f"out={out}", "accelerator=cpu"]
        result = run.train(config.load(str(HERE.parent / "configs" / "moe.yaml"), overrides))
    assert result is not None
    return result.trained_loss


def main() -> None:
    if not RESULTS.exists():
        RESULTS.write_text("run,seed,val_loss\n", encoding="utf-8")
    done = {(row["run"], int(row["seed"])) for row in read_rows(RESULTS)}
    for seed in SEEDS:
        for name in (name for name in RUNS if (name, seed) not in done):
            row = [name, seed, f"{validation_loss(name, seed):.6f}"]
            with RESULTS.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    main()
