"""FP8 files: saving, loading, exporting for servers, and whole training state without pickle."""

import importlib
from typing import TYPE_CHECKING, Any

from fp8train.checkpoint import files as files
from fp8train.checkpoint.capture import save
from fp8train.checkpoint.exporting import export
from fp8train.checkpoint.loading import load, load_dequantized

if TYPE_CHECKING:
    from fp8train.checkpoint.lightning_io import SafetensorsCheckpoint, load_from_checkpoint

__all__ = [
    "SafetensorsCheckpoint",
    "export",
    "load",
    "load_dequantized",
    "load_from_checkpoint",
    "save",
]


def __getattr__(name: str) -> Any:
    """Import Lightning only for those who use it."""
    if name in ("SafetensorsCheckpoint", "load_from_checkpoint"):
        return getattr(importlib.import_module("fp8train.checkpoint.lightning_io"), name)
    raise AttributeError(f"module 'fp8train.checkpoint' has no attribute {name!r}")
