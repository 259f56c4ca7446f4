"""What the guard's window and the history length cost. See docs/convergence.md.

    python studies/guard.py [--traces DIR] [--pretrained NAME]

Replays the amax traces that convergence.py recorded, and writes guard.csv (recast rate and error
for each setting) and headroom.csv (the error of one cast, by how far below the format's largest
value its tensor peaks). A pretrained model adds the heavy tails that the demo model lacks.
"""

import argparse
import csv
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from convergence import BATCH_SIZE, CONTEXT, MODEL
from torch import Tensor, nn

from fp8train.demo.data import load_text, validation_batches
from fp8train.demo.model import ByteModel, next_byte_loss
from fp8train.recipes import DelayedScaling

HISTORY_LENGTHS = (1, 4, 16, 64, 256, 1024)
WINDOWS = (4, 8, 16, 32, 64, 256, 1024, 4096)
OCTAVES = range(13)  # headroom from 1 to 4096
DTYPES = {"input": torch.float8_e4m3fn, "weight": torch.float8_e4m3fn, "grad": torch.float8_e5m2}


def headroom(amaxes: np.ndarray, history_length: int, margin: int) -> np.ndarray:
    """At each step, the format's largest value over the tensor's peak under the frozen gain."""
    padded = np.concatenate([np.zeros(history_length), amaxes[:-1]])
    remembered = np.lib.stride_tricks.sliding_window_view(padded, history_length).max(axis=1)
    return 2**margin * remembered / amaxes


def is_recast(room: np.ndarray, window: float) -> np.ndarray:
    return (room < 1) | (room > window)


def error_curve(x: Tensor, dtype: torch.dtype) -> np.ndarray:
    """The mean relative error of a row, for each octave of headroom.

    By rows, because the error of the whole tensor hides behind its outliers.
    """
    rows = x.detach().flatten(0, -2).float()
    rows = rows[rows.norm(dim=1) > 0]
    largest = torch.finfo(dtype).max
    errors = []
    for octave in OCTAVES:
        scaled = (rows * (largest / 2**octave / rows.abs().max())).clamp(-largest, largest)
        error = (scaled.to(dtype).float() - scaled).norm(dim=1) / scaled.norm(dim=1)
        errors.append(error.mean().item())
    return np.array(errors)


def error_curves(model: nn.Module, loss: Callable[[], Tensor]) -> dict[str, np.ndarray]:
    """For the three operands of each linear layer but the head, by `<layer>.<role>`."""
    curves = {}

    def watch(name: str, layer: nn.Linear) -> None:
        def keep(role: str, x: Tensor) -> None:
            curves[f"{name}.{role}"] = error_curve(x[:512], DTYPES[role])

        def hook(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            keep("input", inputs[0])
            keep("weight", layer.weight)
            output.register_hook(lambda grad: keep("grad", grad))

        layer.register_forward_hook(hook)

    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name != "lm_head":
            watch(name, layer)
    loss().backward()
    return curves


def demo_curves(weights: dict[str, Tensor]) -> dict[str, np.ndarray]:
    model = ByteModel(**MODEL)
    model.load_state_dict(weights)
    [windows] = validation_batches(load_text(None, CONTEXT)[1], CONTEXT, BATCH_SIZE, most=1)
    return error_curves(model, lambda: next_byte_loss(model, windows))


def pretrained_curves(name: str) -> dict[str, np.ndarray]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = bytes(load_text(None, CONTEXT)[1].tolist()).decode(errors="ignore")
    tokens = AutoTokenizer.from_pretrained(name)(text[:4000], return_tensors="pt").input_ids
    return error_curves(model, lambda: model(tokens[:, :256], labels=tokens[:, :256]).loss)


def replay(traces: list[dict], curves: list[dict], history_length: int, window: int) -> dict:
    """Over all casts of the traces. A recast tensor has no headroom."""
    recasts, errors = [], []
    for trace, curve in zip(traces, curves, strict=True):
        for operand, amaxes in trace["amaxes"].items():
            room = headroom(np.array(amaxes), history_length, DelayedScaling().margin)
            recasts.append(recast := is_recast(room, window))
            by_octave = curve[operand.rpartition(".")[0]]  # without the element type
            octaves = np.log2(np.where(recast, 1.0, room))
            errors.append(np.interp(octaves, OCTAVES, by_octave) / by_octave[0])
    return {
        "recast_rate": f"{np.mean(recasts):.5f}",
        "mean_error_ratio": f"{np.mean(errors):.4f}",
        "worst_error_ratio": f"{np.max(errors):.4f}",
    }


def summarize_curves(model: str, curves: list[dict[str, np.ndarray]]) -> list[dict]:
    rows = []
    for role in DTYPES:
        errors = np.stack([c for one in curves for key, c in one.items() if key.endswith(role)])
        for octave in OCTAVES:
            at = errors[:, octave]
            figures = {
                "median_error": f"{np.median(at):.4f}",
                "worst_error": f"{at.max():.4f}",
                "tensors": len(at),
                "above_10_percent": (at > 0.1).sum(),
            }
            rows.append({"model": model, "role": role, "headroom": 2**octave, **figures})
    return rows


def write(name: str, rows: list[dict]) -> None:
    with Path(__file__).with_name(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--traces", type=Path, default=Path("runs/study"))
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    settings, errors = [], []
    for level in (0, 1):
        paths = sorted(args.traces.glob(f"spikes{level}-*.pt"))
        if not paths:
            parser.error(
                f"{args.traces} has no traces of spike level {level}; run convergence.py first"
            )
        traces = [torch.load(path, weights_only=True) for path in paths]
        curves = [demo_curves(trace["weights"]) for trace in traces]
        for length, window in itertools.product(HISTORY_LENGTHS, WINDOWS):
            setting = {"spikes": level, "history_length": length, "guard_window": window}
            settings.append({**setting, **replay(traces, curves, length, window)})
        if level == 0:
            errors += summarize_curves("demo", curves)
    write("guard.csv", settings)
    errors += summarize_curves(args.pretrained, [pretrained_curves(args.pretrained)])
    write("headroom.csv", errors)


if __name__ == "__main__":
    main()
