"""FP8 files: saving, loading, exporting for servers, and whole training state without pickle."""

from fp8train.checkpoint import files as files
from fp8train.checkpoint.capture import save
from fp8train.checkpoint.loading import load, load_dequantized

__all__ = ["load", "load_dequantized", "save"]
