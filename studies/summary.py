"""Print the tables of docs/convergence.md from the study's result files."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from convergence import HIGH_LR, LR, RUNS, read_rows, setting

HERE = Path(__file__).parent
T_95 = {3: 4.303, 4: 3.182, 5: 2.776, 8: 2.365, 16: 2.131}  # Student's t, two-sided, by seeds


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def loss_cell(losses: Sequence[float]) -> str:
    return f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"


def gap_cells(gap: Sequence[float]) -> list[str]:
    interval = T_95[len(gap)] * statistics.stdev(gap) / len(gap) ** 0.5
    return [f"{statistics.mean(gap):+.2f} ± {interval:.2f}", f"{min(gap):+.2f} to {max(gap):+.2f}"]


def gaps(names: dict[str, tuple[str, int, float]]) -> str:
    """Each run against the baseline of the same seed and rate."""
    runs = {(*setting(r), int(r["seed"])): r for r in read_rows(HERE / "convergence.csv")}
    rows = []
    for name, (variant, spikes, lr) in names.items():
        seeds = range(RUNS[variant, spikes, lr])
        losses, masters, baselines = (
            [float(runs[(*key, lr, seed)][column]) for seed in seeds]
            for *key, column in (
                (variant, spikes, "val_loss"),
                (variant, spikes, "master_val_loss"),
                ("baseline", 0, "val_loss"),
            )
        )
        gap, master_gap = (
            [100 * (loss / base - 1) for loss, base in zip(values, baselines, strict=True)]
            for values in (losses, masters)
        )
        figures = [*gap_cells(gap), f"{statistics.mean(master_gap):+.2f}"]
        figures = [""] * 3 if variant == "baseline" else figures
        rows.append([name, str(len(seeds)), loss_cell(losses), *figures])
    return table(["Run", "Seeds", "Loss", "Mean gap, %", "Range, %", "Master weights, %"], rows)


def mixture() -> str:
    losses: dict[str, list[float]] = {}
    for row in sorted(read_rows(HERE / "mixture.csv"), key=lambda row: row["seed"]):
        losses.setdefault(row["run"], []).append(float(row["val_loss"]))
    rows = []
    for name, own in losses.items():
        gap = [100 * (loss / base - 1) for loss, base in zip(own, losses["baseline"], strict=True)]
        rows.append([name, loss_cell(own), *(["", ""] if name == "baseline" else gap_cells(gap))])
    return table(["Run", "Loss", "Mean gap, %", "Range, %"], rows)


def fine_tune() -> str:
    columns = {
        "first_val_loss": "Loss before",
        "val_loss": "Loss after",
        "master_val_loss": "Master weights",
        "bf16_val_loss": "Those rounded to bf16",
    }
    runs = {row["variant"]: row for row in read_rows(HERE / "fine_tune.csv")}
    rows = [[name, *(f"{float(runs[name][c]):.4f}" for c in columns)] for name in runs]
    return table(["Run", *columns.values()], rows)


def guard(varied: str, fixed: str, value: int) -> str:
    """One of the guard's two settings, with the other held at `value`."""
    cells: dict[str, list[str]] = {}
    for row in read_rows(HERE / "guard.csv"):
        if row[fixed] == str(value):
            rate, worst = float(row["recast_rate"]), float(row["worst_error_ratio"])
            cells.setdefault(row[varied], []).extend([f"{rate:.2%}", f"{worst:.2f}×"])
    header = [f"`{varied}`", "Recast", "Worst error", "Recast, spikes", "Worst error, spikes"]
    return table(header, [[key, *figures] for key, figures in cells.items()])


def headroom() -> str:
    shown = ("1", "2", "8", "16", "64", "256", "1024")
    cells: dict[str, list[str]] = {}
    for row in read_rows(HERE / "headroom.csv"):
        if row["headroom"] in shown:
            name = f"{row['model'].rpartition('/')[2]}, {row['role']}"
            cells.setdefault(name, []).append(f"{float(row['worst_error']):.1%}")
    return table(["Headroom", *shown], [[key, *figures] for key, figures in cells.items()])


def tables() -> list[str]:
    recipes = ("delayed", "current", "rowwise", "blockwise", "mxfp8", "nvfp4", "nvfp4-85")
    calm = {name: (name, 0, LR) for name in ("baseline", "perturbed", *recipes)}
    spiked = {
        f"{kind}, {label}": (variant, level, LR)
        for level, label in enumerate(("no spikes", "spikes", "severe spikes"))
        for kind, variant in (("guarded", "delayed"), ("classic", "classic"))
    }
    fast = {name: (name, 0, HIGH_LR) for name in ("baseline", "perturbed", "delayed")}
    optimized = {name: (name, 0, LR) for name, _, _ in RUNS if "Fp8AdamW" in name}
    return [
        gaps(calm),
        gaps(fast),
        gaps(optimized),
        fine_tune(),
        mixture(),
        gaps(spiked),
        guard("history_length", "guard_window", 16),
        guard("guard_window", "history_length", 16),
        headroom(),
    ]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
