"""Exporting with its notes, and other libraries' ways to quantize a matrix."""

import json
import warnings

import torch

from fp8train import checkpoint

E4M3 = torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


ROWS = compressed(strategy="channel")


def all_notes(*args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        checkpoint.export(*args, **options)
    return [str(warning.message) for warning in caught]


def export(*args, **options):
    """Export, and return what was reported, less what nearly every test would get."""
    notes = all_notes(*args, **options)
    usual = ("tokenizer", "llama.cpp", "transformers before 5.21")
    return [text for text in notes if not any(word in text for word in usual)]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def per_row(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).to(E4M3)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def per_tensor(weight):
    scale = weight.abs().amax()[None] / 448
    codes = (weight / scale).to(E4M3)
    parts = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor([0.05])}
    return parts, codes.float() * scale


def per_block(weight):
    rows, cols = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -cols % 128, 0, -rows % 128))
    scale = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
    spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
    codes = (weight / spread).to(E4M3)
    return {"weight": codes, "weight_scale_inv": scale}, codes.float() * spread
