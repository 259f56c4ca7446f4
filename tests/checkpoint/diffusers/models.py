"""Tiny diffusers models, and an export that returns its notes."""

import warnings

import diffusers
import torch
from torch import nn

from fp8train import checkpoint, convert
from tests.checkpoint.helpers import step

_ONE_BLOCK = {"num_layers": 1, "num_attention_heads": 1}


def _distinct(model):
    """Norms start as ones, so one in another's place would go unnoticed. Ranges differ too."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02 + 0.06 * float(torch.rand(())))
    return model


def flux(**fields):
    sizes = {"num_single_layers": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    sizes |= {**_ONE_BLOCK, "guidance_embeds": True}
    return _distinct(diffusers.FluxTransformer2DModel(**{**sizes, **fields}))


def flux2():
    sizes = {**_ONE_BLOCK, "num_single_layers": 1, "joint_attention_dim": 32}
    return _distinct(diffusers.Flux2Transformer2DModel(**sizes))


def qwen_image(**fields):
    sizes = {**_ONE_BLOCK, "joint_attention_dim": 32}
    return _distinct(diffusers.QwenImageTransformer2DModel(**sizes, **fields))


def wan(**fields):
    sizes = {**_ONE_BLOCK, "ffn_dim": 64, "image_dim": 32, "added_kv_proj_dim": 128}
    return _distinct(diffusers.WanTransformer3DModel(**sizes, **fields))


def unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    return diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)


def flux_output(model):
    generator = torch.Generator().manual_seed(1)
    image, text, pooled = (
        torch.randn(shape, generator=generator) for shape in [(1, 4, 64), (1, 3, 32), (1, 32)]
    )
    ids = {"img_ids": torch.zeros(4, 3), "txt_ids": torch.zeros(3, 3)}
    return model(image, text, pooled, torch.ones(1) / 2, guidance=torch.ones(1), **ids).sample


def converted(model, recipe, **options):
    convert(model, recipe, **options)
    return model


def trained_flux(recipe, **options):
    model = converted(flux(), recipe, **options)
    step(model, flux_output(model).square().mean())
    return model


def export(*args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        checkpoint.export(*args, **options)
    return "\n".join(str(warning.message) for warning in caught)
