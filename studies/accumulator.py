"""What Hopper's short FP8 accumulator adds to the error of the backward GEMMs.

    python studies/accumulator.py [--pretrained NAME] [--tokens N]

Runs a pretrained model on real text, casts the operands of some linear layers as the delayed recipe
does, and multiplies a sample of their rows in a model of the accumulator: it is not the hardware.
Writes accumulator.csv, one row per layer and GEMM, and prints the median and worst of each column.
All figures are relative errors in the Frobenius norm:

    cast      the exact product of the FP8 operands, against that of the bf16 operands
    bf16      that FP8 product rounded to bf16, against itself
    every_N   the accumulator's product, promoted to fp32 every N terms, against the exact one
    never     the same with no promotion
"""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

from fp8train.recipes import DelayedScaling
from fp8train.scaling.caster import Caster
from fp8train.scaling.stepping import advance

TERMS_PER_INSTRUCTION = 32
FRACTION_BITS = 13
INTERVALS = {f"every_{n}": n for n in (128, 256, 512, 1024, 2048, 4096)} | {"never": None}
DEPTHS = 5  # blocks, evenly spaced from the first to the last
CONTEXT = 512
SAMPLE = 96  # rows, and columns, of each product


def last_place(largest: Tensor) -> Tensor:
    """The value of the last bit that is kept beside an fp32 number of this size."""
    leading_bit = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)
    return (leading_bit * 2.0**-FRACTION_BITS).clamp(min=torch.finfo(torch.float32).tiny)


def multiply_add(partial: Tensor, products: Tensor) -> Tensor:
    """One instruction: add `products[..., :]` to `partial`.

    All addends are aligned to the largest and truncated, and so is their sum. The products of FP8
    values and the sum of the aligned addends are exact in fp32.
    """
    place = last_place(torch.maximum(partial.abs(), products.abs().amax(-1)))
    places = (products / place[..., None]).trunc_().sum(-1) + (partial / place).trunc_()
    total = places * place
    place = last_place(total)
    return (total / place).trunc_() * place


def accumulate(a: Tensor, b: Tensor, promote_every: int | None) -> Tensor:
    """`a @ b.T` for FP8 values held in fp32. Each run of terms starts from 0 and joins in fp32."""
    result, length = torch.zeros(len(a), len(b)), promote_every or a.shape[1]
    for a_run, b_run in zip(a.split(length, 1), b.split(length, 1), strict=True):
        partial = torch.zeros_like(result)
        steps = (run.split(TERMS_PER_INSTRUCTION, 1) for run in (a_run, b_run))
        for a_step, b_step in zip(*steps, strict=True):
            partial = multiply_add(partial, a_step[:, None] * b_step)
        result += partial
    return result


def delayed_cast(x: Tensor, role: str) -> tuple[Tensor, float]:
    """The codes and the scale of the delayed recipe, after a step that had the same amax."""
    caster = Caster(DelayedScaling(), role, "reference", x.device)
    caster.cast(x.abs().max().view(1, 1), True, False, True)
    advance([caster])
    q = caster.cast(x, True, False, True).rowwise
    assert q is not None
    return q.data[:, : x.shape[1]].float(), q.scales.item()


def relative_error(got: Tensor, expected: Tensor) -> float:
    return ((got.double() - expected).norm() / expected.norm()).item()


def measure(grad: Tensor, other: Tensor, role: str) -> dict[str, float]:
    """The errors of `grad @ other.T`. Whole tensors are cast, and a sample is multiplied."""
    generator = torch.Generator().manual_seed(0)
    rows, cols = (torch.randperm(len(x), generator=generator)[:SAMPLE] for x in (grad, other))
    (a, a_scale), (b, b_scale) = delayed_cast(grad, "grad"), delayed_cast(other, role)
    a, b, scale = a[rows], b[cols], a_scale * b_scale
    exact = a.double() @ b.double().T
    return {
        "cast": relative_error(exact * scale, grad[rows].double() @ other[cols].double().T),
        "bf16": relative_error((exact * scale).bfloat16(), exact * scale),
        **{name: relative_error(accumulate(a, b, n), exact) for name, n in INTERVALS.items()},
    }


def operands(name: str, tokens: int) -> dict[str, dict[str, Tensor]]:
    """The bf16 input, weight and output gradient of each linear layer of the chosen blocks."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    model.enable_input_require_grads()
    text = "\n".join(topics[key] for key in sorted(topics))
    windows = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    windows = windows.unfold(0, CONTEXT, CONTEXT)
    if not 0 < tokens <= windows.numel() or tokens % CONTEXT:
        raise ValueError(f"tokens must be a multiple of {CONTEXT}, up to {windows.numel()}")
    parts: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def watch(name: str, layer: nn.Linear) -> None:
        def keep(role: str, x: Tensor) -> None:
            parts[name][role].append(x.detach().flatten(0, -2).bfloat16())

        def hook(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            keep("input", inputs[0])
            output.register_hook(lambda grad: keep("grad", grad))

        keep("weight", layer.weight)
        layer.register_forward_hook(hook)

    blocks = model.model.layers
    for depth in torch.linspace(0, len(blocks) - 1, DEPTHS).round().int().unique().tolist():
        for layer_name, layer in blocks[depth].named_modules(prefix=str(depth)):
            if isinstance(layer, nn.Linear):
                watch(layer_name, layer)
    count = tokens // CONTEXT
    for window in windows[:: len(windows) // count][:count]:
        model(window[None], labels=window[None], use_cache=False).loss.backward()
    return {
        layer: {role: torch.cat(tensors) for role, tensors in roles.items()}
        for layer, roles in parts.items()
    }


def summary(rows: list[dict]) -> str:
    """A Markdown table of the median and worst error over layers, in percent."""
    columns = ["cast", "bf16", *INTERVALS]
    lines = [["GEMM", "Layer", *columns], ["---"] * (len(columns) + 2)]
    for gemm in dict.fromkeys(row["gemm"] for row in rows):
        errors = [[float(row[key]) for row in rows if row["gemm"] == gemm] for key in columns]
        for label, pick in (("median", statistics.median), ("worst", max)):
            lines.append([gemm, label, *(f"{pick(column):.3%}" for column in errors)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()
    rows = []
    for layer, tensors in operands(args.pretrained, args.tokens).items():
        for gemm, grad, role in (
            ("grad_input", tensors["grad"], "weight"),
            ("grad_weight", tensors["grad"].T, "input"),
        ):
            errors = measure(grad, tensors[role].T, role)
            where = {"model": args.pretrained, "layer": layer, "gemm": gemm, "terms": grad.shape[1]}
            rows.append(where | {key: f"{error:.6f}" for key, error in errors.items()})
    with Path(__file__).with_suffix(".csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(summary(rows))


if __name__ == "__main__":
    main()
