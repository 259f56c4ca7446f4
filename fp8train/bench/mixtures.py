"""The mixtures of experts that are benchmarked, and their routing."""

import importlib.util
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The standard deviation of the experts' mean logits, which makes some far busier than others.
_POPULARITY = 0.5


class Mixture(NamedTuple):
    tokens: int
    experts: int
    choices: int  # experts for each token
    hidden: int
    width: int  # of one expert

    @property
    def projections(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The inputs and outputs of `gate_up_proj`, and of `down_proj`."""
        return (self.hidden, 2 * self.width), (self.width, self.hidden)


MODELS = {
    "Qwen3-30B-A3B": Mixture(16384, 128, 8, 2048, 768),
    "Mixtral": Mixture(16384, 8, 2, 4096, 14336),
}
TINY = Mixture(256, 4, 2, 128, 64)


def route(mixture: Mixture, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights: uneven, and the same in every run."""
    seeded = torch.Generator().manual_seed(0)
    popularity = _POPULARITY * torch.randn(mixture.experts, generator=seeded)
    logits = popularity + torch.randn(mixture.tokens, mixture.experts, generator=seeded)
    top, ids = logits.topk(mixture.choices)
    return ids.to(device), top.softmax(1).to(device)


def has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


def plain_experts(mixture: Mixture, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """transformers' experts on its `grouped_mm` path. Qwen3's compute what Mixtral's do."""
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    config = MixtralConfig(
        hidden_size=mixture.hidden,
        intermediate_size=mixture.width,
        num_local_experts=mixture.experts,
        experts_implementation="grouped_mm",
    )
    with device:
        experts = MixtralExperts(config)
    for weight in experts.parameters():
        nn.init.normal_(weight, std=weight.shape[2] ** -0.5)
    return experts.to(dtype)


class Routed(nn.Module):
    """Experts under a fixed routing, whose weights take a gradient as a router's output would."""

    def __init__(self, mixture: Mixture, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.experts = plain_experts(mixture, device, dtype)
        self.ids, weights = route(mixture, device)
        self.weights = nn.Parameter(weights.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.ids, self.weights)
