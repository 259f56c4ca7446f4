"""The factors of a step, from the groups' options. No tensor's value comes to the host."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8train.kernels.adamw_tensors import Rates


def rates_for(groups: Sequence[Mapping[str, Any]], steps: Tensor) -> Tensor:
    """A row of `Rates` in fp64, for each parameter's group and step count."""
    lr, beta1, beta2, eps, decay, sign = _options(groups, steps.device).unbind(1)
    rates = Rates(
        beta1=beta1,
        first_share=(1 - beta1) * sign,
        beta2=beta2,
        second_share=1 - beta2,
        root_gain=(1 - beta2**steps).rsqrt(),
        eps=eps,
        step_size=lr / (1 - beta1**steps),
        decay=lr * decay,
    )
    return torch.stack(rates, dim=1)


def _options(groups: Sequence[Mapping[str, Any]], device: torch.device) -> Tensor:
    """Numbers go to the device in one copy, however many groups there are."""
    rows: list[list[float]] = []
    tensors = []
    for _, run in itertools.groupby(groups, id):
        group, *others = run
        sign = -1 if group["maximize"] else 1
        values = group["lr"], *group["betas"], group["eps"], group["weight_decay"], sign
        own = slice(len(rows), len(rows) + 1 + len(others))
        rows += [[0.0 if isinstance(v, Tensor) else float(v) for v in values]] * (1 + len(others))
        tensors += [((own, column), v) for column, v in enumerate(values) if isinstance(v, Tensor)]
    pinned = device.type == "cuda"
    options = torch.tensor(rows, dtype=torch.float64, device="cpu", pin_memory=pinned)
    options = options.to(device, non_blocking=pinned)
    for place, tensor in tensors:
        options[place] = tensor.reshape(())
    return options
