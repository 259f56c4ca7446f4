"""The file for ComfyUI, decoded without fp8train and named back by diffusers' own converters."""

import json

import ml_dtypes
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torchao.prototype.mx_formats.utils import from_blocked

from fp8train import checkpoint, quantize
from fp8train.checkpoint.contents import Layer, Plain
from fp8train.checkpoint.diffusers import comfyui_file
from fp8train.checkpoint.diffusers.comfyui_names import ARCHITECTURES
from fp8train.checkpoint.quantizing import quantizing
from fp8train.checkpoint.storage.paths import Location
from fp8train.cli import main
from fp8train.recipes import resolve
from tests.checkpoint.diffusers import models
from tests.checkpoint.diffusers.models import converted, export, flux, trained_flux
from tests.checkpoint.helpers import as_float
from tests.support import relative_error

ATTENTION = "transformer_blocks.0.attn"
QKV = "double_blocks.0.img_attn.qkv"
# The relative error of rounding normal values once.
ROUNDING = {"current": 0.03, "mxfp8": 0.03, "nvfp4": 0.13}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def tiny_qwen_image(monkeypatch):
    """One block of the only size that ComfyUI builds has 340 million parameters."""
    for setting in ("num_attention_heads", "joint_attention_dim"):
        monkeypatch.delitem(ARCHITECTURES["QwenImageTransformer2DModel"].fixed, setting)


def descriptions(tensors):
    marked = (key.removesuffix(".comfy_quant") for key in tensors if key.endswith(".comfy_quant"))
    return {name: json.loads(tensors[f"{name}.comfy_quant"].numpy().tobytes()) for name in marked}


def decoded(file):
    tensors = load_file(file)
    for name, description in descriptions(tensors).items():
        del tensors[f"{name}.comfy_quant"]
        tensors.pop(f"{name}.input_scale", None)
        codes, scales = tensors[f"{name}.weight"], tensors.pop(f"{name}.weight_scale")
        if description["format"] == "float8_e4m3fn":
            assert scales.shape == () and scales.dtype == torch.float32
            tensors[f"{name}.weight"] = codes.float() * scales
            continue
        if description["format"] == "nvfp4":
            nibbles = torch.stack([codes >> 4, codes & 15], dim=2).flatten(1)
            values = torch.from_numpy(as_float(nibbles, ml_dtypes.float4_e2m1fn))
            block, scales = 16, scales.float() * tensors.pop(f"{name}.weight_scale_2")
        else:
            assert description["format"] == "mxfp8"
            values, block, scales = codes.float(), 32, 2.0 ** (scales.float() - 127)
        scales = from_blocked(scales.flatten(), len(values), values.shape[1] // block)
        tensors[f"{name}.weight"] = values * scales.repeat_interleave(block, dim=1)
    return tensors


def named_by_diffusers(model, tensors):
    convert_names = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    if type(model).__name__ != "FluxTransformer2DModel":
        return convert_names(dict(tensors))
    # This converter cuts `linear1` at the rows of the real model, which is 24 times as wide.
    wide = {k: v.repeat_interleave(24, 0) if ".linear1." in k else v for k, v in tensors.items()}
    named = convert_names(wide)
    cut = ("to_q", "to_k", "to_v", "proj_mlp")
    return {
        key: value[::24] if key.startswith("single_") and key.split(".")[-2] in cut else value
        for key, value in named.items()
    }


@pytest.mark.parametrize("recipe", ROUNDING)
@pytest.mark.parametrize("build", [flux, models.flux2, models.qwen_image, models.wan])
def test_every_tensor_is_where_the_original_layout_has_it(build, recipe, out, tiny_qwen_image):
    model = converted(build(), recipe, include="*", exclude="proj_out")
    export(model, out, format="comfyui")
    tensors, state = decoded(out), model.state_dict()
    assert len(descriptions(load_file(out))) >= 14
    named = named_by_diffusers(model, tensors)
    assert named.keys() == state.keys()
    for key, value in state.items():
        if value.dim() == 2:
            assert relative_error(named[key].float(), value) < ROUNDING[recipe], key
        else:
            assert torch.equal(named[key], value), key
    torch.testing.assert_close(checkpoint.load_dequantized(out), tensors, rtol=1e-6, atol=0)


def test_wan_keeps_none_of_diffusers_names(out):
    """Its converter would let them through."""
    export(models.wan(), out, format="comfyui")
    words = {word for key in load_file(out) for word in key.split(".")}
    assert words.isdisjoint({"attn1", "attn2", "condition_embedder", "net", "norm2", "proj_out"})
    assert not any(word.startswith(("to_", "add_", "scale_shift")) for word in words)


def test_blocks_keep_their_numbers(out):
    model = flux(num_layers=2, num_single_layers=2, guidance_embeds=False)
    export(model, out, format="comfyui")
    named = named_by_diffusers(model, decoded(out))
    assert named.keys() == model.state_dict().keys()
    assert all(relative_error(named[k], v) < 0.03 for k, v in model.state_dict().items())


@settings(max_examples=10)
@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from(list(ROUNDING)))
def test_a_layer_of_any_size_keeps_its_values(tmp_path_factory, down, across, recipe):
    weight = torch.randn(32 * down, 32 * across, generator=torch.Generator().manual_seed(down))
    layer = quantizing(Plain(weight.dtype, tuple(weight.shape), lambda: weight), resolve(recipe))
    file = tmp_path_factory.mktemp("layer") / "layer.safetensors"
    comfyui_file.write({"layer.weight": layer}, Location.of(file))
    expected = quantize(weight, recipe, backend="reference").dequantize()
    torch.testing.assert_close(decoded(file), {"layer.weight": expected}, rtol=1e-6, atol=0)


def test_the_file_is_written_a_layer_at_a_time(out):
    """Data that has been written is on the disk before later layers are quantized."""
    weight, written = torch.randn(256, 256), []
    layer = quantizing(Plain(weight.dtype, (256, 256), lambda: weight), resolve("mxfp8"))

    def read():
        written.append(sum(file.stat().st_size for file in out.parent.rglob(out.name)))
        return layer.read()

    entries = {f"{name}.weight": Layer(layer.record, read) for name in "abc"}
    comfyui_file.write(entries, Location.of(out))
    assert len(written) == 3 and written[2] >= 2 * weight.numel()


@pytest.mark.parametrize("recipe", ROUNDING)
def test_joined_layers_are_rounded_once_from_their_masters(recipe, out):
    model = converted(flux(), recipe)
    assert "rounded twice" not in export(model, out, format="comfyui")
    joined = torch.cat([model.state_dict()[f"{ATTENTION}.to_{part}.weight"] for part in "qkv"])
    expected = quantize(joined, recipe, backend="reference").dequantize()
    torch.testing.assert_close(decoded(out)[f"{QKV}.weight"], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("recipe", ROUNDING)
def test_a_native_file_and_a_frozen_model_give_one_file(recipe, tmp_path, out):
    model, native = converted(flux(), recipe), tmp_path / "last.fp8.safetensors"
    model.save_config(tmp_path / "base")
    checkpoint.save(model, native)
    notes = export(native, out, format="comfyui", base=tmp_path / "base")
    assert ("rounded twice" in notes) == (recipe != "mxfp8")
    named, saved = named_by_diffusers(model, decoded(out)), checkpoint.load_dequantized(native)
    for key in (f"{ATTENTION}.to_out.0.weight", "norm_out.linear.weight"):
        torch.testing.assert_close(named[key], saved[key], rtol=1e-6, atol=0)
    assert all(relative_error(named[key].float(), saved[key]) < ROUNDING[recipe] for key in saved)
    checkpoint.load(frozen := flux(), native, frozen=True)
    export(frozen, tmp_path / "frozen.safetensors", format="comfyui")
    assert (tmp_path / "frozen.safetensors").read_bytes() == out.read_bytes()


@pytest.mark.parametrize(("recipe", "largest"), [("delayed", 448), ("nvfp4", 448 * 6)])
def test_input_scales_multiply_and_cover_the_history(recipe, largest, out):
    model, seen = converted(flux(), resolve({"name": recipe, "margin": 1})), []
    layer = model.get_submodule(f"{ATTENTION}.to_q")
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().abs().max()))
    models.step(model, models.flux_output(model).square().mean())
    export(model, out, format="comfyui")
    tensors = load_file(out)
    torch.testing.assert_close(tensors[f"{QKV}.input_scale"], 2 * seen[0] / largest)
    assert descriptions(tensors)[QKV].keys() == {"format"}


def test_fp8_inputs_without_a_scale_stay_in_high_precision(out):
    notes = export(trained_flux("delayed"), out, format="comfyui", recipe="current")
    tensors = load_file(out)
    assert "inputs stay in high precision" in notes
    assert not any(key.endswith("input_scale") for key in tensors)
    assert all(one["full_precision_matrix_mult"] for one in descriptions(tensors).values())


def test_layers_that_comfyui_would_misread_stay_in_high_precision(out):
    model = converted(flux(), "nvfp4", include="time_text_embed", exclude=[f"{ATTENTION}.to_k"])
    notes, tensors = export(model, out, format="comfyui"), load_file(out)
    assert "schemes differ" in notes and "packed width" in notes
    for name, width in {QKV: 128, "img_in": 64, "txt_in": 32, "vector_in.in_layer": 32}.items():
        weight = tensors[f"{name}.weight"]
        assert (weight.dtype, weight.shape[1]) == (torch.bfloat16, width)
        assert name not in descriptions(tensors)
    ragged = converted(flux(joint_attention_dim=48), "mxfp8")
    assert "multiples of 32" in export(ragged, out, format="comfyui", force=True)
    assert torch.equal(load_file(out)["txt_in.weight"], ragged.context_embedder.weight.bfloat16())


def test_qwen_image_loads_back_and_marks_its_reference_timestep(out, tiny_qwen_image):
    model = converted(models.qwen_image(), "mxfp8")
    export(model, out, format="comfyui")
    checkpoint.load(other := models.qwen_image(), out)
    torch.testing.assert_close(other.state_dict(), decoded(out), rtol=0, atol=0)
    export(models.qwen_image(zero_cond_t=True), out, format="comfyui", force=True)
    assert "__index_timestep_zero__" in checkpoint.load_dequantized(out)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: converted(flux(), "rowwise"), {}, "scale per row.*--recipe current"),
        (flux, {"recipe": "blockwise"}, "blockwise recipe.*--recipe current"),
        (lambda: flux(axes_dims_rope=(32, 48, 48)), {}, r"axes_dims_rope.*\[16, 56, 56\]"),
        (lambda: flux(in_channels=128), {}, "out_channels=128"),
        (models.qwen_image, {}, "num_attention_heads=1|joint_attention_dim=32"),
        (lambda: models.wan(pos_embed_seq_len=4), {}, "pos_embed' has no known name"),
        (models.unet, {}, "UNet2DModel cannot be exported as comfyui.*--format bf16"),
        (lambda: torch.nn.Linear(32, 32), {}, "takes a diffusers model"),
    ],
)
def test_what_comfyui_would_get_wrong_is_refused(build, options, message, out):
    with pytest.raises(ValueError, match=message):
        checkpoint.export(build(), out, format="comfyui", **options)
    assert not list(out.parent.iterdir())


def test_the_recipe_that_a_refusal_names_works(out):
    model = converted(flux(), "rowwise")
    export(model, out, format="comfyui", recipe="mxfp8")
    assert {one["format"] for one in descriptions(load_file(out)).values()} == {"mxfp8"}


def test_the_command_replaces_only_what_it_may(tmp_path, out, capsys):
    flux().save_pretrained(folder := tmp_path / "flux")
    weights = folder / "diffusion_pytorch_model.safetensors"
    before = weights.read_bytes()

    def run(target, *flags):
        return main(["export", str(folder), str(target), "--format", "comfyui", *flags])

    out.write_bytes(b"mine")
    for target, flags, message in [
        (out, [], "--force"),
        (weights, ["--force"], "is the source"),
        (tmp_path, ["--force"], "one file"),
    ]:
        assert run(target, *flags) != 0 and message in capsys.readouterr().err
    assert (out.read_bytes(), weights.read_bytes()) == (b"mine", before)
    assert run(out, "--force") == 0
    assert "the current recipe is applied" in "".join(capsys.readouterr())
    assert descriptions(load_file(out))[QKV]["format"] == "float8_e4m3fn"
