"""The report's estimate of each layer's speed-up."""

import torch
from torch import nn

from fp8train import convert
from fp8train.conversion import estimate
from fp8train.modules.linear import Fp8Linear
from tests.support import RECIPES


def test_the_estimate_marks_losing_layers_and_says_that_it_is_one():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 14336), nn.Linear(14336, 16))
    _, wide, narrow, *notes = str(convert(model, tokens=16384)).splitlines()
    assert "estimated 1." in wide and "slower" not in wide
    assert "slower than bf16" in narrow
    assert "estimates, not measurements" in notes[-1]
    assert "estimated" not in str(convert(model))


def test_the_estimate_follows_the_gpu_and_the_recipe():
    hopper, blackwell = estimate.Gpu("", 989, 3.35), estimate.Gpu("", 2250, 8.0, True)
    layers = {
        name: Fp8Linear(8192, 8192, device="meta", recipe=name)._weights()[0] for name in RECIPES
    }
    gains = {name: estimate.speedup(layer, 16384, hopper) for name, layer in layers.items()}
    assert 2 > gains["delayed"] > gains["current"] > gains["blockwise"] > 1 > gains["mxfp8"]
    assert estimate.speedup(layers["nvfp4"], 16384, blackwell) > 2
    assert estimate.speedup(layers["delayed"], 1, hopper) < 1
