"""The text of `fp8train train --help`: each key with its default and meaning, and the recipes."""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from fp8train.demo.config import Config
from fp8train.recipes.names import RECIPES

_MEANINGS = {
    "recipe": "one of those below; recipe.FIELD= sets one of its fields",
    "backend": "whose kernels run",
    "steps": "optimizer steps",
    "out": "the run's directory; by default runs/<recipe>-<n>",
    "resume": "continue the run in out=",
    "seed": "fixes the initial weights, the order of the data and the sample",
    "batch_size": "sequences per step, over all ranks",
    "lr": "AdamW's peak learning rate",
    "optimizer": "torch's AdamW, or Fp8AdamW",
    "val_every": "steps between validations, each of which saves",
    "val_batches": "the most batches that a validation reads",
    "sample_bytes": "the length of the text that is sampled at the end",
    "health_every": "steps between measurements of FP8 health; 0 is off",
    "include": "patterns of layers to convert, even if skipped by default",
    "exclude": "patterns of layers to leave in high precision, such as '*.down_proj'",
    "overrides": "other recipes for some layers, as overrides.PATTERN=RECIPE",
    "fuse": "compute norms and SwiGLU within the casts, which saves memory",
    "compile": "torch.compile each block",
    "precision": "that of all but the FP8 layers",
    "accelerator": "where to train",
    "devices": "processes per node",
    "nodes": "machines",
    "strategy": "how several processes share the work",
    "model.width": "the width of the residual stream",
    "model.depth": "blocks",
    "model.heads": "attention heads",
    "model.hidden": "the width of an MLP",
    "model.context": "bytes per sequence",
    "model.experts": "MLPs in each block; 0 is a dense model",
    "model.top_k": "how many experts a token goes to",
    "data.path": "a text file; by default Python's own help pages",
}


def epilog() -> str:
    lines = ["keys, with their defaults:", *_keys(Config(), ""), "", "recipes:"]
    for name, kind in RECIPES.items():
        summary = (inspect.getdoc(kind) or "").partition("\n")[0].partition(": ")[2]
        fields = ", ".join(field.name for field in dataclasses.fields(kind))
        lines.append(_row(name, f"{summary} Fields: {fields}"))
    lines += [_row("none", "the baseline, in high precision"), "", "example:"]
    return "\n".join([*lines, "  fp8train train recipe=rowwise steps=100 out=runs/try"])


def _keys(section: Any, prefix: str) -> Iterator[str]:
    for field in dataclasses.fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from _keys(value, f"{key}.")
            continue
        choices = ", ".join(field.metadata.get("choices", ()))
        default = "" if value is None else str(value).lower()
        yield _row(f"{key}={default}", _MEANINGS[key] + (choices and f": {choices}"))


def _row(name: str, text: str) -> str:
    return textwrap.fill(text, 80, initial_indent=f"  {name:22}", subsequent_indent=" " * 24)
