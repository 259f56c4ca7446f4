"""What a conversion did, in a form that prints."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fp8train.conversion import estimate, saved_size
from fp8train.conversion.architectures import other_matmuls, token_share
from fp8train.conversion.converters import weights_of
from fp8train.conversion.selection import EXCLUDED, Choice
from fp8train.conversion.state_size import is_sharded, state_size
from fp8train.distributed import fsdp
from fp8train.dtensors import world_size
from fp8train.kernels import backends, gpus, tiles
from fp8train.kernels.choice import usual_family
from fp8train.modules.base import Fp8Module, Weight
from fp8train.pickling import pickled_as
from fp8train.recipes.base import GEMMS
from fp8train.scaling.scaled_module import join, named_modules

_WORTH_HALVING = 0.9  # bf16 weights are suggested if they would leave less than this share


@pickled_as("ReportRow")
@dataclass(frozen=True)
class Row:
    name: str
    shape: str
    recipe: str | None  # None if it stays in high precision
    reason: str = ""
    estimated_gain: float | None = None


@pickled_as("ConversionReport")
@dataclass(frozen=True)
class ConversionReport:
    """What `convert` did. It prints as a table, in which repeated blocks share a line.

    Attributes:
        fp8_share: The part of the weights' matmul work that is quantized, if every weight but a
            routed expert's is used once per token. Attention's own products are not counted.
        notes: The lines under the table.
    """

    _rows: Sequence[Row]
    _linear_layers: int
    fp8_share: float
    notes: Sequence[str]

    @property
    def converted(self) -> dict[str, str]:
        """The recipe's name, by the name of each FP8 layer."""
        return {row.name: row.recipe for row in self._rows if row.recipe is not None}

    @property
    def skipped(self) -> dict[str, str]:
        """The reason, by the name of each other weight matmul, linear layer or not."""
        return {row.name: row.reason for row in self._rows if row.recipe is None}

    def __str__(self) -> str:
        # Repeated blocks fold into one line each.
        folded: dict[tuple[str, ...], list[str]] = {}
        for row in self._rows:
            outcome = row.recipe or f"skipped: {row.reason}"
            if (ratio := row.estimated_gain) is not None:
                outcome += f", estimated {ratio:.2f}x" + " (slower than bf16)" * (ratio < 1)
            key = (_fold(row.name), row.shape, outcome)
            folded.setdefault(key, []).append(row.name or "(the model)")
        lines = [
            (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", *rest)
            for (pattern, *rest), names in folded.items()
        ]
        first, second = (max(len(line[column]) for line in lines) for column in (0, 1))
        title = (
            f"fp8train: {len(self.converted)} of {self._linear_layers} linear layers converted, "
            f"{self.fp8_share:.1%} of the weights' matmul work"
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
    modules = named_modules(model, nn.Module)
    layers = [choice.module for choice in choices if isinstance(choice.module, Fp8Module)]
    found = gpus.find(layers[0]._device())
    gpu = estimate.rates_of(found)
    rows, quantized, total = [], 0.0, 0.0
    for choice, weight in ((c, weight) for c in choices for weight in weights_of(c.module)):
        name, (*leading, outputs, inputs) = join(choice.name, weight.name), weight.shape
        shape = "".join(f"{number} x " for number in leading) + f"{inputs} -> {outputs}"
        share = token_share(choice.name, modules, *leading)
        total += (work := math.prod(weight.shape) * share)
        if choice.recipe is None:
            rows.append(Row(name, shape, None, choice.reason))
            continue
        speedup = None if tokens is None else estimate.speedup(weight, tokens, gpu, share)
        rows.append(Row(name, shape, choice.recipe.name, estimated_gain=speedup))
        quantized += work * (1 - len(choice.recipe.high_precision) / len(GEMMS))
    linear_layers = len(rows)
    for name, sizes, kind in other_matmuls(modules, {choice.name for choice in choices}):
        rows.append(Row(name, str(list(sizes)), None, kind))
        total += math.prod(sizes) * token_share(name, modules)

    weights = [weight for layer in layers for weight in layer._weights()]
    notes = _recipe_notes(weights, gpu) + _state_notes(model) + _saved_notes(model, weights, tokens)
    notes += _gather_notes(weights) + _tuning_notes(layers, found)
    if idle := [
        c.name for c in choices if c.overridden and c.recipe is None and c.reason != EXCLUDED
    ]:
        notes.append(
            f"overrides matches {_count(idle, 'skipped layer')}, such as {idle[0]!r}; "
            "only include converts a layer that is skipped by default."
        )
    if overruled := [choice.overruled for choice in choices if choice.overruled]:
        notes.append(
            f"A layer's experts or projections convert as one, so "
            f"{_count(overruled, 'weight')}, such as {overruled[0]!r}, followed the other weight."
        )
    if groups:
        notes.append(
            f"Layers fed the same tensor cast and save it once: {_count(groups, 'group')}."
        )
    for (name, outcome), count in Counter((_fold(n), text) for n, text in fusions).items():
        notes.append(f"{name or '(the model)'}{f' ({count})' if count > 1 else ''}: {outcome}.")
    if tokens is not None:
        notes.append(
            f"Speed-ups are estimates, not measurements: forward plus backward against bf16, in "
            f"eager mode at {tokens} tokens, from the published rates of the {gpu.name}. "
            "`fp8train bench --shape M,K,N` measures one."
        )
    return ConversionReport(rows, linear_layers, quantized / total if total else 0.0, notes)


def _count(things: Sequence[object], noun: str) -> str:
    return f"{len(things)} {noun}{'' if len(things) == 1 else 's'}"


def _fold(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _recipe_notes(weights: Sequence[Weight], gpu: estimate.Gpu) -> list[str]:
    notes = []
    previews = {w.module.recipe.name for w in weights if w.caster("input").rowwise.swizzled}
    if previews and not gpu.block_scales:
        notes.append(
            f"Without sm_100 or sm_120, {' and '.join(sorted(previews))} values are multiplied in "
            "high precision: this previews the numerics and is no faster."
        )
    if any(len(weight.shape) > 2 and weight.module.backend == "cublas" for weight in weights):
        notes.append("Backend 'cublas' has no grouped GEMMs, so on a GPU experts run on Triton's.")
    return notes


def _state_notes(model: nn.Module) -> list[str]:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return []
    size, halved = state_size(model), state_size(model, torch.bfloat16)
    where = ""
    if world_size() > 1:
        # Both callbacks may convert a model that their trainer then shards.
        where = " on this rank" if is_sharded(model) else " before any sharding"
    note = (
        f"Weights, gradients and optimizer state take {_bytes(size.adamw)}{where} with torch's "
        f"AdamW, and {_bytes(size.fp8_adamw)} with fp8train.optim.Fp8AdamW"
    )
    if halved.fp8_adamw < _WORTH_HALVING * size.fp8_adamw:
        note += f" ({_bytes(halved.fp8_adamw)} with bf16 weights)"
    return [f"{note}."]


def _saved_notes(model: nn.Module, weights: Sequence[Weight], tokens: int | None) -> list[str]:
    if not (kept := sum(map(saved_size.kept_weight_bytes, weights))):
        return []
    notes = [
        f"Quantized weights kept for backward take {_bytes(kept)}; "
        "the recipe field recompute_weight=True frees them, as FSDP does by default."
    ]
    trains = any(parameter.requires_grad for parameter in model.parameters())
    if trains and (tokens or 0) < (least := saved_size.break_even(model)):
        if math.isinf(least):
            when = "at any batch size"
        else:
            when = f"below about {float(f'{max(least, 1):.2g}'):,.0f} tokens per forward pass"
            when += "" if tokens is None else f", and so at {tokens:,}"
        notes.append(
            f"Warning: {when}, they outweigh what FP8 spares in activations, and a step can need "
            "more memory than without FP8. Use recompute_weight=True, unless FSDP or activation "
            "checkpointing will be set up."
        )
    return notes


def _bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 0.1):.1f} MB"


def _tuning_notes(layers: Sequence[Fp8Module], gpu: gpus.Gpu | None) -> list[str]:
    if gpu is None or gpu.arch < backends.LEAST_ARCH:
        return []
    used = {
        usual_family(layer.recipe.scheme("input"), gemm.promote_every, gpu.arch)
        for layer in layers
        for gemm in layer._gemms
        if gemm.quantized and gemm.backend in ("auto", "triton")
    }
    try:
        table = tiles.families(gpu.arch)
    except (ValueError, OSError) as error:
        return [f"No GEMM will run: {error}."]
    untimed = sorted(name for name in used if _model(table[name]["large"].gpu) != _model(gpu.name))
    if not untimed:
        return []
    return [
        f"The table of GEMMs ({', '.join(untimed)}) was never timed against cuBLAS on the "
        f"{gpu.name}, so they may be slower than they could be. Run `fp8train bench --tune` once."
    ]


def _model(gpu: str) -> str:
    """CUDA names a slice of a GPU by adding to the whole one's name."""
    return gpu.split(" MIG ")[0]


def _gather_notes(weights: Sequence[Weight]) -> list[str]:
    outcomes = defaultdict(list)
    for weight in weights:
        layer, status = weight.module, fsdp.status(weight) or fsdp.recipe_obstacle(weight)
        if not isinstance(status, str):
            outcomes["gathers {} in FP8"].append(weight)
        elif layer.recipe.fp8_all_gather and not status:
            outcomes["will gather {} in FP8, from attach() on, if their shards allow"].append(
                weight
            )
        elif layer.recipe.fp8_all_gather or layer._sharding.is_sharded(layer):
            why = status or "the recipe field fp8_all_gather is off"
            outcomes["gathers {} in high precision: " + why].append(weight)
    return [f"FSDP {text.format(_count(some, 'weight'))}." for text, some in outcomes.items()]
