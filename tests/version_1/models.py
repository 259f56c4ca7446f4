"""The models in this folder's pickles, which commit 2831b50 wrote by running this file.

They are never written again. Each file holds a model, its state dict and its scale state.
"""

import sys
import tempfile

import torch
from torch import nn

import fp8train


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(16, 16), nn.Linear(16, 16)
        self.down_proj, self.act_fn = nn.Linear(16, 16), nn.SiLU()

    def forward(self, hidden):
        return self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden))


class PartlyDetached(Mlp):
    """That commit fused it, though the fused forward is not this one."""

    def forward(self, hidden):
        with torch.no_grad():
            gate = self.act_fn(self.gate_proj(hidden))
        return self.down_proj(gate * self.up_proj(hidden))


def converted():
    encoder = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0)
    model = nn.Sequential(Mlp(), encoder, nn.Linear(16, 16).requires_grad_(False))
    overrides = {"1.linear1": "nvfp4", "1.linear2": "mxfp8"}
    # That commit skipped attention by itself.
    model.report = fp8train.convert(model, overrides=overrides, exclude="1.self_attn")
    return model


def fused():
    model = nn.Sequential(
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16)),
        Mlp(),
        PartlyDetached(),
        fp8train.Fp8NormLinear(16, 16),
        fp8train.Fp8SwiGLU(16, 16),
    )
    fp8train.convert(model, fuse=True)
    return model


def conv1d():
    from transformers.pytorch_utils import Conv1D

    model = nn.Sequential(Conv1D(32, 16), Conv1D(16, 32))
    fp8train.convert(model)
    return model


def frozen(build=converted):
    model = build()
    with tempfile.TemporaryDirectory() as folder:
        fp8train.checkpoint.save(model, f"{folder}/model.safetensors")
        fp8train.checkpoint.load(model, f"{folder}/model.safetensors", frozen=True)
    return model


def frozen_conv1d():
    return frozen(conv1d)


MODELS = {build.__name__: build for build in (converted, fused, conv1d, frozen, frozen_conv1d)}


def write(folder):
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model = build()
        model(torch.randn(8, 16)).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad()
        saved = model, model.state_dict(), fp8train.fp8_state_dict(model)
        torch.save(saved, f"{folder}/{name}.pt")
    callback = fp8train.FP8Callback("rowwise", exclude="0", health_every=3)
    torch.save(callback, f"{folder}/callback.pt")


if __name__ == "__main__":
    from tests.version_1 import models  # so that the pickles name this module

    models.write(sys.argv[1])
