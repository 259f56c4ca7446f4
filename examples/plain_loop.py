"""FP8 in a plain PyTorch loop: convert the model, train as usual, save an FP8 file."""

import torch
from torch import nn

import fp8train
from fp8train import checkpoint

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device)
print(fp8train.convert(model, "delayed"))

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
fp8train.attach(model, optimizer)  # with several ranks, this keeps their scales equal

for step in range(100):
    x = torch.randn(128, 64, device=device)
    loss = nn.functional.mse_loss(model(x), x.roll(1, dims=1).tanh())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 33 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

# To resume, keep the scale state beside the model's and the optimizer's.
torch.save(
    {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "fp8": fp8train.fp8_state_dict(model),
    },
    "training.pt",
)
# To serve, save the quantized weights.
checkpoint.save(model, "model.fp8.safetensors")
