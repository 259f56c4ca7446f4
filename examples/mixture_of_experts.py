"""A mixture of experts of your own, on `Fp8GroupedLinear`.

The experts of a transformers model need none of this: `fp8train.convert(model)` takes them.
"""

import torch
from torch import Tensor, nn

from fp8train import Fp8GroupedLinear, checkpoint

EXPERTS, TOP_K, WIDTH = 4, 2, 64


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)  # stays in high precision
        self.up = Fp8GroupedLinear(EXPERTS, WIDTH, 128)
        self.down = Fp8GroupedLinear(EXPERTS, 128, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).topk(TOP_K)
        # One row for each token and expert of its choice, sorted by expert. No value is read on
        # the host, as it would be by torch.bincount.
        ids, order = chosen.flatten().sort(stable=True)
        counts = ids.new_zeros(EXPERTS).scatter_add(0, ids, torch.ones_like(ids))
        rows = x.repeat_interleave(TOP_K, dim=0)[order]

        rows = self.down(nn.functional.gelu(self.up(rows, counts)), counts)

        by_token = rows[order.argsort()].view(len(x), TOP_K, WIDTH)
        return (by_token * scores.softmax(1)[..., None]).sum(1)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Mixture().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

for step in range(100):
    x = torch.randn(128, WIDTH, device=device)
    loss = nn.functional.mse_loss(model(x), x.roll(1, dims=1).tanh())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 33 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

checkpoint.save(model, "mixture.fp8.safetensors")
