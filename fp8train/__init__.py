"""FP8 training for PyTorch and Lightning.

`convert(model)` makes a model's linear layers run in FP8, and `FP8Callback()` does so within a
Lightning Trainer, as `FP8TrainerCallback()` does within Hugging Face's. `recipes` has the ways of
scaling, `optim` an AdamW with one-byte state, `checkpoint` the files, and `health` the monitor of
numerics.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fp8train import old_pickles
from fp8train.conversion import freezing  # noqa: F401 - pickles may name the frozen modules
from fp8train.conversion.convert import convert, revert
from fp8train.distributed.attach import attach, update_scales
from fp8train.modules.caching import cached_weights
from fp8train.modules.fused import Fp8NormLinear, Fp8SwiGLU
from fp8train.modules.grouped import Fp8GroupedLinear
from fp8train.modules.linear import Fp8Linear
from fp8train.pickling import _unpickle as _unpickle
from fp8train.scaling.quantize import quantize
from fp8train.scaling.state_dict import fp8_state_dict, load_fp8_state_dict
from fp8train.version import __version__ as __version__

if TYPE_CHECKING:
    from fp8train import checkpoint, health, optim
    from fp8train.callback import FP8Callback, FP8TrainerCallback

old_pickles.install()

__all__ = [
    "FP8Callback",
    "FP8TrainerCallback",
    "Fp8GroupedLinear",
    "Fp8Linear",
    "Fp8NormLinear",
    "Fp8SwiGLU",
    "attach",
    "cached_weights",
    "checkpoint",
    "convert",
    "fp8_state_dict",
    "health",
    "load_fp8_state_dict",
    "optim",
    "quantize",
    "revert",
    "update_scales",
]


def __getattr__(name: str) -> Any:
    """Import the trainers, and the larger packages, only for those who use them."""
    if name in ("FP8Callback", "FP8TrainerCallback"):
        return getattr(importlib.import_module("fp8train.callback"), name)
    if name in ("checkpoint", "health", "optim"):
        return importlib.import_module(f"fp8train.{name}")
    raise AttributeError(f"module 'fp8train' has no attribute {name!r}")
