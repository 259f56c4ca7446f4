"""FP8 files: saving, loading, exporting for servers, and whole training state without pickle."""

import importlib
from typing import TYPE_CHECKING, Any

from fp8train.checkpoint.huggingface.exporting import export, iter_weights
from fp8train.checkpoint.loading import load, load_dequantized
from fp8train.checkpoint.saving import save

if TYPE_CHECKING:
    from fp8train.checkpoint.training.lightning_io import (
        SafetensorsCheckpoint,
        load_from_checkpoint,
    )

__all__ = [
    "SafetensorsCheckpoint",
    "export",
    "iter_weights",
    "load",
    "load_dequantized",
    "load_from_checkpoint",
    "save",
]


def __getattr__(name: str) -> Any:
    """Import Lightning only when one of its names is used."""
    if name in ("SafetensorsCheckpoint", "load_from_checkpoint"):
        return getattr(importlib.import_module("fp8train.checkpoint.training.lightning_io"), name)
    raise AttributeError(f"module 'fp8train.checkpoint' has no attribute {name!r}")
