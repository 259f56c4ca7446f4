"""A small Llama-style language model over bytes, dense or a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8train.modules.grouped import GroupedLinear

VOCABULARY = 256
NORM_EPS = 1e-5
ROPE_BASE = 10_000


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        # A norm and its one consumer in a Sequential: the form that `convert(fuse=True)` fuses.
        self.qkv = nn.Sequential(
            nn.RMSNorm(width, NORM_EPS), nn.Linear(width, 3 * width, bias=False)
        )
        self.o_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden, bias=False)
        self.up_proj = nn.Linear(width, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Mixture(nn.Module):
    """Each token goes through the `top_k` MLPs that the router scores highest."""

    def __init__(self, width: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(width, experts, bias=False)
        self.gate_up_proj = GroupedLinear(experts, width, 2 * hidden)
        self.down_proj = GroupedLinear(experts, hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        weights, chosen = self.router(tokens).softmax(1).topk(self.top_k)
        ids, order = chosen.flatten().sort(stable=True)
        counts = ids.new_zeros(self.router.out_features).scatter_add(0, ids, torch.ones_like(ids))
        rows = tokens.repeat_interleave(self.top_k, dim=0)[order]
        gate, up = self.gate_up_proj(rows, counts).chunk(2, dim=1)
        rows = self.down_proj(F.silu(gate) * up, counts)[order.argsort()]
        return (rows.unflatten(0, weights.shape) * weights[..., None]).sum(1).view_as(x)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.RMSNorm(width, NORM_EPS)
        self.mlp = Mixture(width, hidden, experts, top_k) if experts else MLP(width, hidden)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(x, cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class ByteModel(nn.Module):
    """Maps bytes `[batch, length]` to the logits of each next byte."""

    def __init__(
        self, width: int, depth: int, heads: int, hidden: int, experts: int = 0, top_k: int = 2
    ) -> None:
        super().__init__()
        self.head_width = width // heads
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            Block(width, heads, hidden, experts, top_k) for _ in range(depth)
        )
        self.norm = nn.RMSNorm(width, NORM_EPS)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        positions, pairs = (
            torch.arange(count, dtype=torch.float32, device=tokens.device)
            for count in (tokens.shape[1], self.head_width // 2)
        )
        angles = positions[:, None] * ROPE_BASE ** (-pairs / len(pairs))
        x, cos, sin = self.embedding(tokens), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.lm_head(self.norm(x))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """Mean cross-entropy, in nats per byte, over windows `[batch, context + 1]`."""
    return F.cross_entropy(model(windows[:, :-1]).float().flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def continue_text(model: nn.Module, prompt: Tensor, length: int, context: int, seed: int) -> str:
    """The bytes of `prompt` and `length` sampled ones, as text that is safe to print."""
    generator, tokens = torch.Generator().manual_seed(seed), prompt
    for _ in range(length):
        logits = model(tokens[None, -context:])[0, -1].float().cpu()
        chosen = torch.multinomial((logits / 0.7).softmax(0), 1, generator=generator)
        tokens = torch.cat([tokens, chosen.to(tokens.device)])
    text = bytes(tokens.tolist()).decode(errors="replace")
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)
