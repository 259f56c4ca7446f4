"""Train `configs/moe.yaml` with and without FP8, for three seeds. Skips runs that have a row."""

import csv
import tempfile
from pathlib import Path

from convergence import SEEDS, read_rows

from fp8train.demo import config, run

HERE = Path(__file__).parent
RESULTS = HERE / "mixture.csv"
RECIPES = ("none", "delayed")


def validation_loss(recipe: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        overrides = [f"recipe={recipe}", f"seed={seed}", f"out={out}", "accelerator=cpu"]
        result = run.train(config.load(str(HERE.parent / "configs" / "moe.yaml"), overrides))
    assert result is not None
    return result.trained_loss


def main() -> None:
    if not RESULTS.exists():
        RESULTS.write_text("recipe,seed,val_loss\n", encoding="utf-8")
    done = {(row["recipe"], int(row["seed"])) for row in read_rows(RESULTS)}
    for seed in SEEDS:
        for recipe in (recipe for recipe in RECIPES if (recipe, seed) not in done):
            row = [recipe, seed, f"{validation_loss(recipe, seed):.6f}"]
            with RESULTS.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    main()
