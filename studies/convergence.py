"""Train the demo model under each recipe, with and without spikes. See docs/convergence.md.

    python studies/convergence.py [--results FILE] [--traces DIR]

Each finished run adds a row to the results, and a run that has a row is not repeated.
"""

import argparse
import contextlib
import csv
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fp8train
from fp8train.demo.data import TrainingBatches, load_text, validation_batches
from fp8train.demo.model import ByteModel, next_byte_loss
from fp8train.demo.optimizer import MAX_GRAD_NORM, adamw_with_schedule
from fp8train.recipes.names import RECIPES

MODEL = {"width": 128, "depth": 2, "heads": 4, "hidden": 256}
CONTEXT, BATCH_SIZE, STEPS = 64, 8, 800
# The high rate is that of `fp8train train`. There paired runs drift apart, and take more seeds.
LR, HIGH_LR = 6e-4, 2e-3
SPIKE_PERIOD = 50
# By level: the factors of an activation spike and of a gradient spike.
SPIKES = {1: (2.0**10, 2.0**16), 2: (2.0**16, 2.0**28)}


class Variant(NamedTuple):
    recipe: str | dict | None = None
    exclude: list[str] | None = None
    optimizer: str = "adamw"
    dtype: torch.dtype = torch.float32


VARIANTS = {
    "baseline": Variant(),
    "perturbed": Variant(),  # from weights rounded once to bf16: the noise floor
    "classic": Variant({"name": "delayed", "guard": False}),
    **{name: Variant(name) for name in RECIPES},
    # As in the published recipe, 15% of the weights, in the last block, stay in high precision.
    "nvfp4-85": Variant("nvfp4", ["blocks.1.attention.o_proj", "blocks.1.mlp.down_proj"]),
    "Fp8AdamW": Variant(optimizer="fp8"),
    "delayed + Fp8AdamW": Variant("delayed", optimizer="fp8"),
    "delayed + Fp8AdamW + bf16": Variant("delayed", optimizer="fp8", dtype=torch.bfloat16),
}
# The number of seeds of each (variant, spike level, learning rate), the most important first.
RUNS = {
    ("baseline", 0, LR): 5,
    ("delayed", 0, LR): 5,
    ("baseline", 0, HIGH_LR): 16,
    ("delayed", 0, HIGH_LR): 16,
    ("perturbed", 0, HIGH_LR): 16,
    ("delayed", 1, LR): 3,
    ("delayed", 2, LR): 3,
    ("nvfp4", 0, LR): 3,
    ("nvfp4-85", 0, LR): 3,
    ("Fp8AdamW", 0, LR): 5,
    ("delayed + Fp8AdamW", 0, LR): 5,
    ("delayed + Fp8AdamW + bf16", 0, LR): 5,
    ("current", 0, LR): 4,
    ("rowwise", 0, LR): 4,
    ("blockwise", 0, LR): 4,
    ("mxfp8", 0, LR): 4,
    ("perturbed", 0, LR): 3,
    ("classic", 0, LR): 3,
    ("classic", 1, LR): 3,
    ("classic", 2, LR): 3,
}


@contextlib.contextmanager
def activation_spike(model: ByteModel, size: float) -> Iterator[None]:
    """Enlarge the first sequence on its way into each linear layer, and shrink it on the way out.

    The factor is a power of two, so a high-precision model computes the same bits as without it.
    """

    def scaled(x: Tensor, factor: float) -> Tensor:
        return torch.cat([x[:1] * factor, x[1:]])

    with contextlib.ExitStack() as hooks:
        for layer in model.blocks.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, x: scaled(x[0], size))
                )
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, x, y: scaled(y, 1 / size))
                )
        yield


def backward(model: ByteModel, windows: Tensor, step: int, spikes: int) -> None:
    """With `spikes`, each period has an activation spike and, half a period later, a gradient's."""
    phase = (step + 1) % SPIKE_PERIOD if spikes else None
    due = phase == SPIKE_PERIOD // 5
    with activation_spike(model, SPIKES[spikes][0]) if due else contextlib.nullcontext():
        loss = next_byte_loss(model, windows)
    factor = SPIKES[spikes][1] if phase == SPIKE_PERIOD // 5 + SPIKE_PERIOD // 2 else 1.0
    (loss * factor).backward()
    for parameter in model.parameters():
        parameter.grad.div_(factor)


@torch.no_grad()
def validate(model: ByteModel, batches: list[Tensor]) -> float:
    model.eval()
    return sum(next_byte_loss(model, windows).item() for windows in batches) / len(batches)


def train(variant: str, spikes: int, lr: float, seed: int, steps: int = STEPS) -> tuple[dict, dict]:
    """One run's row of results, and its trace: each operand's amax by step, and the weights."""
    started = time.process_time()
    text, held_out = load_text(None, CONTEXT)
    torch.manual_seed(seed)
    recipe, exclude, kind, dtype = VARIANTS[variant]
    model = ByteModel(**MODEL).to(dtype)
    if variant == "perturbed":
        model.bfloat16().float()
    if recipe is not None:
        fp8train.convert(model, recipe, exclude=exclude, backend="reference")
    optimizer, schedule = adamw_with_schedule(model, lr, steps, kind)
    amaxes: dict[str, list[float]] = {}
    for step, windows in enumerate(TrainingBatches(text, CONTEXT, BATCH_SIZE, steps, seed)):
        backward(model, windows, step, spikes)
        if variant == "delayed":
            for key, value in fp8train.fp8_state_dict(model).items():
                if key.endswith(".pending"):
                    amaxes.setdefault(key.removesuffix(".pending"), []).append(value.item())
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    batches = validation_batches(held_out, CONTEXT, BATCH_SIZE, most=min(steps, 64))
    loss = validate(model, batches)
    fp8train.revert(model)
    row = {
        "variant": variant,
        "spikes": spikes,
        "lr": lr,
        "seed": seed,
        "steps": steps,
        "val_loss": f"{loss:.5f}",
        "master_val_loss": f"{validate(model, batches):.5f}",
        "cpu_seconds": round(time.process_time() - started),
    }
    return row, {"amaxes": amaxes, "weights": model.state_dict()}


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def append_row(path: Path, row: dict) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)


def setting(row: dict[str, str]) -> tuple[str, int, float]:
    return row["variant"], int(row["spikes"]), float(row["lr"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".csv"))
    parser.add_argument("--traces", type=Path, default=Path("runs/study"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.traces.mkdir(parents=True, exist_ok=True)
    done = {(*setting(row), int(row["seed"])) for row in read_rows(args.results)}
    for (variant, spikes, lr), seeds in RUNS.items():
        for seed in range(seeds):
            if (variant, spikes, lr, seed) in done:
                continue
            row, trace = train(variant, spikes, lr, seed)
            if trace["amaxes"] and lr == LR:
                torch.save(trace, args.traces / f"spikes{spikes}-seed{seed}.pt")
            append_row(args.results, row)
            print(row, flush=True)


if __name__ == "__main__":
    main()
