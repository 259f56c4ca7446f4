"""Callbacks for trainers. Each loads its framework when it is first asked for."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8train.callback.huggingface import FP8TrainerCallback
    from fp8train.callback.lightning.callback import FP8Callback

__all__ = ["FP8Callback", "FP8TrainerCallback"]


def __getattr__(name: str) -> Any:
    if name == "FP8Callback":
        return importlib.import_module("fp8train.callback.lightning.callback").FP8Callback
    if name == "FP8TrainerCallback":
        return importlib.import_module("fp8train.callback.huggingface").FP8TrainerCallback
    raise AttributeError(f"module 'fp8train.callback' has no attribute {name!r}")
