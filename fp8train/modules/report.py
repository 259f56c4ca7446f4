"""What a conversion did, in a form that prints."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from fp8train.modules import estimate
from fp8train.modules.linear import Fp8Linear, plain_name
from fp8train.modules.selection import Choice, features
from fp8train.recipes.base import GEMMS


@dataclass(frozen=True)
class Row:
    name: str
    shape: tuple[int, int]  # (in_features, out_features)
    recipe: str | None  # None if it stays in high precision
    reason: str = ""
    estimated_gain: float | None = None


@dataclass(frozen=True)
class ConversionReport:
    """`converted` maps layer names to recipe names, and `skipped` maps the rest to reasons.

    `fp8_share` is the part of the weights' matmul work that is quantized, if every layer sees
    every token. Attention's own products are not counted.
    """

    _rows: Sequence[Row]
    fp8_share: float
    notes: Sequence[str]

    @property
    def converted(self) -> dict[str, str]:
        return {row.name: row.recipe for row in self._rows if row.recipe is not None}

    @property
    def skipped(self) -> dict[str, str]:
        return {row.name: row.reason for row in self._rows if row.recipe is None}

    def __str__(self) -> str:
        # Repeated blocks fold into one line each.
        folded: dict[tuple[str, ...], list[str]] = {}
        for row in self._rows:
            outcome = row.recipe or f"skipped: {row.reason}"
            if (gain := row.estimated_gain) is not None:
                outcome += f", estimated {gain:.2f}x" + (" (slower than bf16)" if gain < 1 else "")
            key = (_fold(row.name), f"{row.shape[0]} -> {row.shape[1]}", outcome)
            folded.setdefault(key, []).append(row.name or "(the model)")
        lines = [
            (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", *rest)
            for (pattern, *rest), names in folded.items()
        ]
        first, second = (max(len(line[column]) for line in lines) for column in (0, 1))
        title = (
            f"fp8train: {len(self.converted)} of {len(self._rows)} linear layers converted, "
            f"{self.fp8_share:.1%} of their matmul work"
        )
        table = (f"  {name:<{first}}  {shape:>{second}}  {text}" for name, shape, text in lines)
        return "\n".join([title, *table, *self.notes])

    __repr__ = __str__


def build_report(
    model: nn.Module,
    choices: Sequence[Choice],
    groups: Sequence[Sequence[str]],
    fusions: Sequence[tuple[str, str]],
    tokens: int | None,
) -> ConversionReport:
    layers = {c.name: c.module for c in choices if isinstance(c.module, Fp8Linear)}
    gpu = estimate.gpu_for(next(iter(layers.values()))._device())
    rows, quantized = [], 0.0
    for choice in choices:
        shape, layer = features(choice.module), layers.get(choice.name)
        if layer is None:
            rows.append(Row(choice.name, shape, None, choice.reason))
            continue
        gain = None if tokens is None else estimate.gain(layer, tokens, gpu)
        rows.append(Row(choice.name, shape, layer.recipe.name, estimated_gain=gain))
        quantized += shape[0] * shape[1] * (1 - len(layer.recipe.high_precision) / len(GEMMS))
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            shape = (module.embed_dim, module.embed_dim + module.kdim + module.vdim)
            name = ".".join(filter(None, (plain_name(name), "in_proj")))
            rows.append(Row(name, shape, None, "a bare parameter of MultiheadAttention"))

    notes = _recipe_notes(list(layers.values()), gpu)
    if groups:
        notes.append(f"{len(groups)} groups of layers cast and save their shared input once.")
    for (name, outcome), count in Counter((_fold(n), text) for n, text in fusions).items():
        notes.append(f"{name or '(the model)'}{f' ({count})' if count > 1 else ''}: {outcome}.")
    if tokens is not None:
        notes.append(
            f"Gains are estimates, not measurements: forward plus backward against bf16, in eager "
            f"mode at {tokens} tokens, from the published rates of the {gpu.name}. "
            "`fp8train bench --shape M,K,N` measures one."
        )
    total = sum(row.shape[0] * row.shape[1] for row in rows)
    return ConversionReport(rows, quantized / max(total, 1), notes)


def _fold(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _recipe_notes(layers: Sequence[Fp8Linear], gpu: estimate.Gpu) -> list[str]:
    notes = []
    previews = {layer.recipe.name for layer in layers if layer.recipe.scheme("input").swizzled}
    if previews and not gpu.block_scales:
        notes.append(
            f"Without sm_100 or sm_120, {' and '.join(sorted(previews))} values are multiplied in "
            "high precision: this previews the numerics and is no faster."
        )
    saved = sum(
        layer.out_features * layer.recipe.scheme("weight").row_bytes(layer.in_features)
        for layer in layers
        if layer._gemms.grad_input.quantized and not layer._recomputes_weight()
    )
    if saved:
        notes.append(
            f"Quantized weights kept for backward take {saved / 1e6:.1f} MB; "
            "the recipe field recompute_weight=True frees them."
        )
    return notes
