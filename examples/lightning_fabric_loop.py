"""FP8 with Lightning Fabric: convert before `setup`, attach after it.

For several devices: fabric run --devices 2 examples/lightning_fabric_loop.py
"""

import torch
from lightning.fabric import Fabric
from torch import nn

import fp8train
from fp8train import checkpoint

fabric = Fabric(accelerator="cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
fabric.print(fp8train.convert(model))

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
wrapped, optimizer = fabric.setup(model, optimizer)
fp8train.attach(model, optimizer)

torch.manual_seed(1 + fabric.global_rank)
for step in range(100):
    x = torch.randn(128, 64, device=fabric.device)
    loss = nn.functional.mse_loss(wrapped(x), x.roll(1, dims=1).tanh())
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step % 33 == 0:
        fabric.print(f"step {step}: loss {loss.item():.4f}")

# To resume: fp8train.load_fp8_state_dict(model, fabric.load("training.ckpt", state)["fp8"])
state = {"model": wrapped, "optimizer": optimizer}
fabric.save("training.ckpt", {**state, "fp8": fp8train.fp8_state_dict(model)})
if fabric.is_global_zero:
    checkpoint.save(model, "model.fp8.safetensors")
