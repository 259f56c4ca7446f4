"""diffusers' models. What each layer is really fed decides what the rules must say of it."""

import collections
import copy
import pickle
from unittest import mock

import diffusers
import pytest
import torch
from peft import LoraConfig
from torch import nn

import fp8train
from fp8train import convert
from fp8train.conversion.diffusion import FINAL, MODULATION, TIMESTEP
from fp8train.kernels import reference
from fp8train.modules.base import fp8_layers
from tests.support import assert_close, assert_same_state

BATCH = 2
SMALL = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
IMAGE, TOKENS, TEXT, POOLED, TIME = (
    torch.randn(BATCH, *shape, generator=torch.Generator().manual_seed(0))
    for shape in [(4, 8, 8), (16, 4), (5, 32), (32,), ()]
)
TEXTS = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
ROPE = {"axes_dims_rope": (4, 6, 6)}


def dit():
    model = diffusers.DiTTransformer2DModel(**SMALL, sample_size=8)
    return model, lambda: model(IMAGE, TIME, torch.arange(BATCH))


def flux():
    sizes = {"num_single_layers": 1, "guidance_embeds": True, **SMALL, **TEXTS, **ROPE}
    model = diffusers.FluxTransformer2DModel(**sizes)
    ids = torch.zeros(16, 3), torch.zeros(5, 3)
    return model, lambda: model(TOKENS, TEXT, POOLED, TIME, *ids, TIME)


def pixart():
    sizes = {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 32}
    model = diffusers.PixArtTransformer2DModel(**SMALL, **sizes)
    return model, lambda: model(IMAGE, TEXT, TIME)


def sd3():
    sizes = {"sample_size": 8, "caption_projection_dim": 32, "dual_attention_layers": (0,)}
    model = diffusers.SD3Transformer2DModel(**SMALL, **TEXTS, **sizes)
    return model, lambda: model(IMAGE, TEXT, POOLED, TIME)


def wan():
    model = diffusers.WanTransformer3DModel(**SMALL, text_dim=32, ffn_dim=32, rope_max_seq_len=8)
    return model, lambda: model(IMAGE[:, :, None], TIME, TEXT)


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(**SMALL, **ROPE, joint_attention_dim=32)
    return model, lambda: model(TOKENS, TEXT, timestep=TIME, img_shapes=[(1, 4, 4)] * BATCH)


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [32], "layers_per_block": 1, "cross_attention_dim": 32}
    model = diffusers.UNet2DConditionModel(**blocks, **sizes, use_linear_projection=True)
    return model, lambda: model(IMAGE, TIME, TEXT)


def inputs_of(model, call):
    """Each linear layer's input, in the order of their calls, and the model's output."""
    seen = {}
    hooks = [
        layer.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0]}))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    out = call().sample
    for hook in hooks:
        hook.remove()
    return seen, out


@pytest.mark.parametrize("build", [dit, flux, pixart, sd3, wan, qwen_image, unet])
def test_skips_and_shared_casts_match_what_the_layers_are_fed(build):
    model, call = build()
    seen, expected = inputs_of(model.eval(), call)
    report = convert(model)
    reasons = collections.defaultdict(set)
    for name in seen.keys() & report.skipped.keys():
        reasons[report.skipped[name]].add(name)
    per_sample = {name for name, x in seen.items() if x.shape[:-1].numel() == BATCH}
    assert reasons.pop(TIMESTEP) | reasons.pop(MODULATION, set()) == per_sample
    assert reasons == ({} if build is unet else {FINAL: {list(seen)[-1]}})

    fed, sharing = collections.defaultdict(set), collections.defaultdict(set)
    for name, layer in fp8_layers(model).items():
        parent, _, own = name.rpartition(".")
        sharing[layer._casters["input"]].add(name)
        projects = own in ("to_q", "to_k", "to_v") or own.startswith("add_")
        fed[(parent, id(seen[name])) if projects else name].add(name)
    assert sorted(map(sorted, sharing.values())) == sorted(map(sorted, fed.values()))
    with mock.patch.object(reference, "cast", wraps=reference.cast) as casts:
        assert_close(call().sample, expected, "delayed")
    assert casts.call_count == len(report.converted) + len(fed)


def test_include_overrides_the_rules_which_also_hold_under_adapters_and_wrappers():
    model, _ = flux()
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "linear", "proj_out"]))
    report = convert(nn.ModuleDict({"net": model}), include="*.norm1.linear")
    assert report.skipped["net.proj_out.base_layer"] == FINAL
    assert report.skipped["net.norm_out.linear.base_layer"] == MODULATION
    assert "net.transformer_blocks.0.norm1.linear.base_layer" in report.converted
    assert "net.single_transformer_blocks.0.proj_out.base_layer" in report.converted
    assert model.transformer_blocks[0].attn.to_q.base_layer._casters["input"].members == 3


def test_the_same_names_outside_diffusers_mean_nothing():
    names = "to_q", "to_k", "to_v", "time_proj", "img_mod", "proj_out_1", "proj_out_2"
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
    model["norm"] = type("AdaLayerNorm", (nn.ModuleDict,), {})({"linear": nn.Linear(8, 8)})
    model["mlp"] = diffusers.models.attention.FeedForward(8)
    report = convert(model)
    assert not report.skipped and "cast and save it once" not in str(report)


def test_a_run_that_had_those_layers_in_fp8_resumes_with_a_warning():
    model, call = dit()
    fresh = copy.deepcopy(model)
    convert(model, include="*")
    call().sample.sum().backward()
    fp8train.update_scales(model)
    saved = fp8train.fp8_state_dict(model)
    convert(fresh)
    with pytest.raises(ValueError, match=r"'stray.input.counter' belongs to no FP8 layer"):
        fp8train.load_fp8_state_dict(fresh, saved | {"stray.input.counter": torch.ones(1)})
    with pytest.warns(UserWarning, match=r"modulation or final layers.*name them in include"):
        dropped = fp8train.load_fp8_state_dict(fresh, saved)
    kept = {key: value for key, value in saved.items() if key not in dropped}
    assert_same_state(fp8train.fp8_state_dict(fresh), kept)
    with pytest.warns(UserWarning, match="final layers such as 'module.transformer_blocks"):
        assert fp8train.load_fp8_state_dict(nn.ModuleDict({"module": fresh}), saved) == dropped
    fp8train.revert(fresh)
    assert b"_fp8" not in pickle.dumps(fresh)
