"""An AdamW whose state takes one byte for each moment."""

from fp8train.optim.adamw import Fp8AdamW

__all__ = ["Fp8AdamW"]
