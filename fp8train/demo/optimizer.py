"""The demo's optimizer and learning-rate schedule."""

import functools
import math

from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from fp8train.optim import Fp8AdamW

MAX_GRAD_NORM = 1.0


def adamw_with_schedule(
    model: nn.Module, lr: float, steps: int, kind: str = "adamw", backend: str = "auto"
) -> tuple[Optimizer, LambdaLR]:
    """The rate rises over the first tenth of `steps`, then falls on a cosine to a tenth of `lr`."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    make = functools.partial(Fp8AdamW, backend=backend) if kind == "fp8" else AdamW
    optimizer = make(groups, lr=lr, betas=(0.9, 0.95))

    def factor(step: int) -> float:
        return min(10 * (step + 1) / steps, 0.55 + 0.45 * math.cos(math.pi * step / steps))

    return optimizer, LambdaLR(optimizer, factor)
