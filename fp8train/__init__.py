"""FP8 training for PyTorch and Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

from fp8train.modules import (
    Fp8Linear,
    Fp8NormLinear,
    Fp8SwiGLU,
    attach,
    convert,
    fp8_state_dict,
    load_fp8_state_dict,
    quantize,
    revert,
    update_scales,
)

if TYPE_CHECKING:
    from fp8train import checkpoint, health
    from fp8train.callback import FP8Callback

__version__ = "0.1.0"

__all__ = [
    "FP8Callback",
    "Fp8Linear",
    "Fp8NormLinear",
    "Fp8SwiGLU",
    "attach",
    "checkpoint",
    "convert",
    "fp8_state_dict",
    "health",
    "load_fp8_state_dict",
    "quantize",
    "revert",
    "update_scales",
]


def __getattr__(name: str) -> Any:
    """Import Lightning, and the larger packages, only for those who use them."""
    if name == "FP8Callback":
        return importlib.import_module("fp8train.callback").FP8Callback
    if name in ("checkpoint", "health"):
        return importlib.import_module(f"fp8train.{name}")
    raise AttributeError(f"module 'fp8train' has no attribute {name!r}")
