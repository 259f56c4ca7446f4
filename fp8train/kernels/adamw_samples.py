"""The self-check's samples for `adamw`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8train.formats.scheme import ceil_div
from fp8train.kernels import reference
from fp8train.kernels.adamw_tensors import GROUP, AdamWTensors, Positions
from fp8train.kernels.sample_tensors import Cases, SampleTensors

_RATES = (0.9, 0.1, 0.99, 0.01, 1.5, 1e-8, 0.01, 0.001)


class AdamWSamples(SampleTensors):
    def adamw(self, parameters: Sequence[AdamWTensors], steps: Tensor, rates: Tensor) -> Cases:
        """Two steps. Between them some weights are overwritten."""
        like, odd = parameters[0], not parameters[0].is_aligned()
        # One ragged group; rows that end in one; and enough groups for two programs.
        shapes = [(1, 40 + odd), (7, 264 + odd), (67, 256 - odd)]
        made = [self._parameter(like, *shape, salt) for salt, shape in enumerate(shapes)]
        steps = torch.tensor([1, 1000, 2**33], device="cpu")
        rates = torch.tensor(_RATES, dtype=torch.float32, device="cpu").repeat(len(made), 1)
        rates[1] *= 0.5
        reference.adamw(made, steps, rates)
        for parameter in made:
            parameter.grad.mul_(self._normal(*parameter.grad.shape))
            parameter.weight[::3, 5] *= 3
        made[1].grad[1, 2], made[1].grad[2, -1] = math.inf, math.nan
        yield made, steps + 1, rates

    def _parameter(self, like: AdamWTensors, rows: int, cols: int, salt: int) -> AdamWTensors:
        shapes = [(rows, cols)] * len(like.tensors())
        for name in ("exponents", "spans", "checksums"):
            shapes[like._fields.index(name)] = rows, ceil_div(cols, GROUP)
        tensors = [
            None if real is None else torch.zeros(shape, dtype=real.dtype, device="cpu")
            for real, shape in zip(like.tensors(), shapes, strict=True)
        ]
        made = AdamWTensors._make((*tensors, cols, salt, Positions(2**32 - 99, 999, 3, 12345)))
        made.weight.copy_(self._normal(rows, cols))
        # Rows whose gradients span from one binade to more than the codes reach.
        spread = self._integers(0, 24, rows, 1) * self._normal(rows, cols).clamp(-2, 0)
        made.grad.copy_(self._normal(rows, cols) * 2.0**spread)
        made.grad[3::4, :GROUP], made.grad[0, 1] = 0, 0
        made.grad[0, 3], made.weight[0, 7] = math.inf, math.nan
        return made
