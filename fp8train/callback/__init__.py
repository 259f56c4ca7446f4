"""Lightning glue. `fp8train` exports `FP8Callback`."""

from fp8train.callback.callback import FP8Callback

__all__ = ["FP8Callback"]
