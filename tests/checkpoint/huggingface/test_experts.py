"""Mixtures of experts, out to servers and in from published folders."""

import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fp8train import checkpoint, convert, quantize
from fp8train.modules.frozen_grouped import FrozenExperts
from tests.checkpoint.helpers import SCHEMES, decode_layer, tokens, trained_llama
from tests.checkpoint.huggingface import support
from tests.checkpoint.huggingface.support import config_of, export
from tests.checkpoint.huggingface.tiny_models import publish
from tests.experts_support import mixture, results, routed
from tests.support import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    assert_same_state,
    relative_error,
)

MLP, MOE = "model.layers.0.mlp", "model.layers.0.block_sparse_moe"
ONE = {"num_hidden_layers": 1}


def small(family="qwen3_moe", width=128):
    own = {"moe_intermediate_size": width} if family == "qwen3_moe" else {}
    sizes = {"hidden_size": 128, "intermediate_size": width, "num_hidden_layers": 1}
    return mixture(family, experts=3, **sizes, **own)


def ignores(folder, name):
    entries = config_of(folder)["ignore"]
    return any(re.match(e[3:], name) if e.startswith("re:") else e == name for e in entries)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_expert_is_written_as_it_was_trained_and_comes_back_frozen(scheme, tmp_path):
    # A folder does not say how inputs are scaled, so frozen layers do not round their scales.
    recipe = {"name": SCHEMES[scheme]} | (
        {"power_of_two": False} if scheme in ("row", "block") else {}
    )
    model = trained_llama(recipe, small()).eval()
    notes = export(model, out := tmp_path / "out")
    assert any("for servers only" in note for note in notes) == (scheme not in ("tensor", "row"))
    tensors, experts = load_file(out / "model.safetensors"), model.get_submodule(f"{MLP}.experts")
    for index in range(3):
        gate, up = quantize(experts.gate_up_proj[index], recipe).dequantize().chunk(2)
        down = quantize(experts.down_proj[index], recipe).dequantize()
        for name, expected in (("gate_proj", gate), ("up_proj", up), ("down_proj", down)):
            found = decode_layer(tensors, f"{MLP}.experts.{index}.{name}", scheme, (128, 128))
            assert_same_bits(found, expected)
    assert ignores(out, f"{MLP}.gate") and not ignores(out, f"{MLP}.experts.0.up_proj")
    checkpoint.load(frozen := small(), out, frozen=True)
    inputs = torch.randn(6, 128), torch.tensor([[0, 2], [1, 0]]).repeat(3, 1), torch.rand(6, 2)
    assert_same_bits(frozen.get_submodule(f"{MLP}.experts")(*inputs), experts(*inputs))
    export(out, tmp_path / "again")
    assert_same_state(load_file(tmp_path / "again/model.safetensors"), tensors)


@pytest.mark.parametrize(
    ("family", "recipe", "format"),
    [
        ("qwen3_moe", "delayed", "compressed-tensors"),
        ("mixtral", "current", "compressed-tensors"),
        ("mixtral", "blockwise", "deepseek"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"exclude": "*.experts"}], ids=["fp8", "bf16"])
def test_transformers_runs_an_exported_mixture(family, recipe, format, options, tmp_path):
    model = trained_llama(recipe, small(family).bfloat16(), **options).eval()
    export(model, tmp_path, format=format)
    served, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"] and all("input_scale" in k for k in info["unexpected_keys"])
    for name, weight in model.get_submodule(f"{MLP}.experts").named_parameters():
        assert_close(served.get_parameter(f"{MLP}.experts.{name}"), weight, recipe)
    assert_close(served(tokens()).logits, model(tokens()).logits, recipe)


@pytest.mark.parametrize(
    ("recipe", "weights", "inputs"),
    [
        ("delayed", "tensor", "tensor"),
        ("current", "channel", "token"),
        ("rowwise", "channel", "token"),
    ],
)
def test_experts_get_a_pair_of_strategies_that_vllm_takes(recipe, weights, inputs, tmp_path):
    export(trained_llama(recipe, small("mixtral")), tmp_path)
    *_, group = config_of(tmp_path)["config_groups"].values()
    assert (group["weights"]["strategy"], group["input_activations"]["strategy"]) == (
        weights,
        inputs,
    )
    target = "Linear" if recipe != "delayed" else rf"re:{re.escape(MOE)}\.experts\..*"
    assert target in group["targets"]
    tensors = load_file(tmp_path / "model.safetensors")
    assert (f"{MOE}.experts.2.w2.input_scale" in tensors) == (recipe == "delayed")


def test_routers_and_unquantized_experts_are_listed_under_both_names(tmp_path):
    model = trained_llama("blockwise", small("mixtral"), exclude="*.experts")
    export(model, tmp_path / "a")
    export(model, tmp_path / "b", format="deepseek")
    for block, expert in ((MLP, "gate_proj"), (MOE, "w1")):
        assert ignores(tmp_path / "a", f"{block}.gate")
        assert ignores(tmp_path / "a", f"{block}.experts.0.{expert}")
        assert {f"{block}.gate", f"{block}.experts"} <= set(
            config_of(tmp_path / "b")["ignored_layers"]
        )
    assert not ignores(tmp_path / "a", "model.layers.0.self_attn.q_proj")


def test_experts_that_stay_stacked_on_disk_go_in_high_precision(tmp_path):
    model = trained_llama("rowwise", mixture("gpt_oss", num_hidden_layers=1))
    (note,) = export(model, tmp_path)
    assert "written in high precision" in note and "experts one by one" in note
    assert ignores(tmp_path, f"{MLP}.experts.0.gate_proj") and ignores(tmp_path, f"{MLP}.router")
    key = f"{MLP}.experts.down_proj"
    assert_same_bits(
        load_file(tmp_path / "model.safetensors")[key], model.state_dict()[key].bfloat16()
    )


def test_unquantized_experts_beside_nvfp4_are_reported(tmp_path):
    notes = export(trained_llama("nvfp4", small(), exclude="*.experts"), tmp_path)
    assert any("misreads unquantized experts beside NVFP4" in note for note in notes)


def test_blocks_that_would_cross_from_gate_to_up_are_refused(tmp_path):
    convert(model := small(width=64), "blockwise")
    with pytest.raises(ValueError, match=r"down_proj.*its 64 inputs .*--recipe rowwise"):
        export(model, tmp_path)
    export(model, tmp_path, recipe="rowwise")


@pytest.mark.parametrize(
    ("encode", "config"),
    [
        (support.per_block, support.BLOCKS),
        (support.per_row, support.ROWS),
        (support.per_tensor, support.compressed(strategy="tensor")),
    ],
    ids=["block", "row", "tensor"],
)
def test_lora_trains_on_a_published_mixture(encode, config, tmp_path):
    from peft import LoraConfig, get_peft_model

    twin = publish(small(), folder := tmp_path / "fp8", encode, config)
    expected = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    with torch.device("meta"):
        model = small()
    checkpoint.load(model, folder, frozen=True)
    assert isinstance(model.get_submodule(f"{MLP}.experts"), FrozenExperts)
    checkpoint.save(model, tmp_path / "m.safetensors")
    assert_same_state(
        checkpoint.load_dequantized(tmp_path / "m.safetensors"), expected.state_dict()
    )
    assert_close(model(tokens()).logits, expected(tokens()).logits, "rowwise")
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(tokens(), labels=tokens()).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.05


def test_static_scales_of_gate_and_up_that_differ(tmp_path):
    """Frozen experts can use them beside row scales, and a server cannot."""
    tensor = support.compressed(strategy="tensor")
    publish(model := small(), folder := tmp_path / "fp8", support.per_tensor, tensor)
    checkpoint.load(frozen := small(), folder, frozen=True, static_inputs=True)
    assert_close(frozen(tokens()).logits, model(tokens()).logits, "delayed")
    notes = export(folder, tmp_path / "out")
    assert any("no static scale for experts' rows" in note for note in notes)
    assert_same_state(*map(checkpoint.load_dequantized, (tmp_path / "out", folder)))


def test_nvfp4_gate_and_up_with_scales_of_their_own_are_exact_unless_frozen(tmp_path):
    def encode(weight):
        q = quantize(weight, {"name": "nvfp4", "square_weight_blocks": False})
        parts = {"weight_packed": q.data, "weight_scale": q.compact_scales()}
        return parts | {"weight_global_scale": q.global_gain}, q.dequantize()

    config = support.compressed(num_bits=4, strategy="tensor_group", group_size=16)
    twin = publish(small(), folder := tmp_path / "fp4", encode, config)
    expected = AutoModelForCausalLM.from_pretrained(twin).state_dict()
    checkpoint.load(plain := small(), folder)
    assert_same_state(plain.state_dict(), expected)
    with pytest.warns(UserWarning, match="gate_up_proj: requantized under one global scale"):
        checkpoint.load(frozen := small(), folder, frozen=True)
    checkpoint.save(frozen, tmp_path / "m.safetensors")
    key = f"{MLP}.experts.gate_up_proj"
    # Only the block scales are rounded again, to E4M3.
    found = checkpoint.load_dequantized(tmp_path / "m.safetensors")[key]
    assert 0 < relative_error(found, expected[key]) < 2**-4


@pytest.mark.gpu
@pytest.mark.parametrize("static_inputs", [False, True])
def test_triton_runs_per_tensor_inputs_on_experts_that_were_given_row_scales(
    static_inputs, tmp_path
):
    tensor = support.compressed(strategy="tensor")
    publish(mixture(experts=2, **ONE), folder := tmp_path / "fp8", support.per_tensor, tensor)
    found = []
    for backend, device in BACKENDS.items():
        convert(model := mixture(experts=2, **ONE).to(device), "current", backend=backend)
        checkpoint.load(model, folder, frozen=True, static_inputs=static_inputs)
        x, ids, weights, grad = (one.to(device) for one in routed(20, experts=2, choices=1))
        found.append(results(model.get_submodule(f"{MLP}.experts"), x, ids, weights, grad))
    for name, expected in found[0].items():
        assert relative_error(found[-1][name].cpu(), expected.cpu()) < 0.01
