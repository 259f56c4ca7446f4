"""Grouped layers that are called as `Fp8Linear` is. Their routing follows their input."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8train.kernels import routing
from fp8train.modules.grouped import Fp8GroupedLinear


class Counted(nn.Module):
    """Three groups, of which the second is idle."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__()
        self.layer = Fp8GroupedLinear(3, in_features, out_features, **options)

    def forward(self, x: Tensor) -> Tensor:
        large = (x[:, 0].abs() > 1).sum()
        return self.layer(x, torch.stack([large, large * 0, len(x) - large]))


class _Weighted(Fp8GroupedLinear):
    _weighted = ("weight",)


class TopTwo(nn.Module):
    """The steps of transformers' SwiGLU experts, without transformers. Id 3 is a sentinel."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__()
        self.up = Fp8GroupedLinear(3, in_features, 64, **options)
        self.down = _Weighted(3, 32, out_features, **options)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = x[:, :4].softmax(1).topk(2)
        pairs = routing.from_ids(ids, 3)
        tokens, padded = routing.by_token(pairs, *ids.shape), routing.in_place(pairs)
        up, down, factors = self.up, self.down, routing.spread(weights, pairs)
        h = up._project("weight", up.weight, up.bias, x, tokens, padded)
        return down._project("weight", down.weight, down.bias, h, padded, tokens, True, factors)
