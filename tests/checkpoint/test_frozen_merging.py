"""PEFT's merges into frozen layers."""

import copy
import io

import pytest
import torch
from peft import IA3Config, LoHaConfig, LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import nn

import fp8train
from fp8train import checkpoint, convert, quantize
from fp8train.checkpoint import saving
from tests.checkpoint.helpers import llama, mlp, snapshot, trained, trained_llama
from tests.support import RECIPES, assert_same_bits, assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frozen(model, target):
    checkpoint.save(model, "m.safetensors")
    checkpoint.load(target, "m.safetensors", frozen=True)
    return target.eval()


def lora(targets, **options):
    return LoraConfig(r=4, lora_alpha=3, target_modules=targets, init_lora_weights=False, **options)


def delta(layer, adapter="default"):
    return (layer.lora_B[adapter].weight @ layer.lora_A[adapter].weight * 0.75).detach()


def unrounded(model, key):
    return saving.with_contents(model, lambda contents: contents.entries[key].master())


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_merge_sums_in_fp32_and_rounds_once(recipe, safe):
    base = frozen(trained(recipe, mlp().bfloat16()), mlp().bfloat16())
    model = get_peft_model(base, lora(["0"], lora_bias=True))
    expected = checkpoint.load_dequantized("m.safetensors")["0.weight"] + delta(base[0])
    bias = (base[0].bias + base[0].lora_B["default"].bias * 0.75).bfloat16().half().float()
    other = snapshot(base[2])
    merged = model.merge_and_unload(safe_merge=safe).to(torch.float16).float()
    assert_same_bits(unrounded(merged, "0.weight"), expected)
    assert_same_bits(merged[2].weight_codes, other["weight_codes"])

    twin = nn.Linear(141, 131)
    twin.load_state_dict({"weight": expected, "bias": bias})
    convert(twin, recipe)
    assert_same_bits(merged[0](x := torch.randn(3, 141)), twin.eval()(x))
    checkpoint.save(merged, "merged.safetensors")
    saved = checkpoint.load_dequantized("merged.safetensors")["0.weight"]
    assert_same_bits(saved, quantize(expected, recipe).dequantize())


@pytest.mark.parametrize("seed", range(12))
def test_unmerging_gives_the_same_bytes_back(seed, tmp_path):
    torch.manual_seed(seed)
    dtype = (torch.float32, torch.bfloat16, torch.float16)[seed // 4]
    base = frozen(trained(RECIPES[seed % 6]), mlp().to(dtype))
    checkpoint.save(base, "before")
    model = get_peft_model(base, lora(["0", "2"]))
    model.add_adapter("second", lora(["0"]))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 10.0 ** -int(torch.randint(5, ()))
    model.base_model.set_adapter(["default", "second"])
    weight, layer = checkpoint.load_dequantized("before")["0.weight"], base[0]
    model.merge_adapter(safe_merge=seed % 2 == 1)
    expected = weight + delta(layer) + delta(layer, "second")
    assert_same_bits(unrounded(layer.base_layer, "weight"), expected)
    model.unmerge_adapter()
    checkpoint.save(model.unload(), "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
    assert not base[0]._merges and not base[2]._merges


def test_subtracting_something_else_is_not_taken_for_an_unmerge():
    layer = frozen(trained("rowwise"), mlp())[0]
    weight = checkpoint.load_dequantized("m.safetensors")["0.weight"]
    first, second = torch.randn(2, 131, 141) * 1e-3
    layer.weight.data += first
    layer.weight.data -= second
    assert_same_bits(unrounded(layer, "weight"), weight + first - second)
    with pytest.raises(ValueError, match=r"cannot take values of shape \[141, 131\]"):
        layer.weight.data += first.t()
    with pytest.raises(RuntimeError, match="no high-precision weight"):
        layer.weight.data *= first
    with pytest.raises(RuntimeError, match="no high-precision weight"):
        layer.weight = first


def test_safe_merge_leaves_the_layer_alone_if_the_adapter_is_broken():
    model = get_peft_model(base := frozen(trained("rowwise"), mlp()), lora(["0"]))
    base[0].lora_A["default"].weight.data[0, 0] = torch.nan
    before = snapshot(base[0].base_layer)
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_and_unload(safe_merge=True)
    assert_same_state(snapshot(base[0].base_layer), before)


@pytest.mark.parametrize("safe", [False, True])
def test_a_square_conv1d_merges_the_right_way_round(safe):
    from transformers.pytorch_utils import Conv1D

    convert(source := nn.Sequential(Conv1D(32, 32)), "rowwise")
    base = frozen(source, nn.Sequential(Conv1D(32, 32)))
    model = get_peft_model(base, lora(["0"], fan_in_fan_out=True))
    expected = checkpoint.load_dequantized("m.safetensors")["0.weight"].t() + delta(base[0])
    assert_same_bits(unrounded(model.merge_and_unload(safe_merge=safe), "0.weight"), expected)


def test_copies_keep_a_merge_and_loading_ends_it():
    base = frozen(trained("mxfp8"), mlp())
    before = snapshot(base)
    merged = get_peft_model(base, lora(["0"])).merge_and_unload()
    torch.save(merged, file := io.BytesIO())
    with torch.serialization.safe_globals([fp8train._unpickle, *map(type, mlp().modules())]):
        copies = [torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(merged)]
    merged.load_state_dict(snapshot(merged))
    for one in copies:
        assert_same_bits(unrounded(one, "0.weight"), unrounded(merged, "0.weight"))
    copies[0].load_state_dict(before)
    checkpoint.load(copies[1], "m.safetensors", frozen=True)
    for one in copies:
        weight = checkpoint.load_dequantized("m.safetensors")["0.weight"]
        assert_same_bits(one[0].weight.data.clone(), weight)


@pytest.mark.parametrize("safe", [False, True])
def test_another_additive_adapter_merges(safe):
    base = frozen(trained("rowwise"), mlp())
    model = get_peft_model(base, LoHaConfig(target_modules=["0"], init_weights=False))
    weight = checkpoint.load_dequantized("m.safetensors")["0.weight"]
    expected = weight + base[0].get_delta_weight("default").detach()
    assert_same_bits(unrounded(model.merge_and_unload(safe_merge=safe), "0.weight"), expected)


@pytest.mark.parametrize(
    "config",
    [
        lora(["0"], use_dora=True),
        LoraConfig(target_modules=["0"], init_lora_weights="pissa"),
        IA3Config(target_modules=["0"], feedforward_modules=[]),
    ],
)
def test_adapters_that_read_the_weight_are_refused(config):
    with pytest.raises(RuntimeError, match="DoRA or PiSSA, load the checkpoint without frozen"):
        get_peft_model(frozen(trained("rowwise"), mlp()), config).merge_and_unload()


@pytest.mark.parametrize("recipe", ["blockwise", "delayed"])
def test_a_merged_model_exports_in_its_scheme_or_with_the_whole_delta(recipe):
    base = frozen(trained_llama(recipe), llama())
    model = get_peft_model(base, lora(["q_proj", "v_proj"]))
    expected = checkpoint.load_dequantized("m.safetensors")
    rounded = dict(expected)
    for name in ("q_proj", "v_proj"):
        layer = base.get_submodule(key := f"model.layers.0.self_attn.{name}")
        layer.lora_B["default"].weight.data *= 0.01
        expected[f"{key}.weight"] = expected[f"{key}.weight"] + delta(layer)
        rounded[f"{key}.weight"] = quantize(expected[f"{key}.weight"], recipe).dequantize()
    merged = model.merge_and_unload()
    checkpoint.export(merged, "fp8")
    checkpoint.export(merged, "bf16", format="bf16")
    for key, value in checkpoint.load_dequantized("fp8").items():
        assert_same_bits(value, rounded[key])
    for key, value in checkpoint.load_dequantized("bf16").items():
        assert_same_bits(value, expected[key].bfloat16())
    checkpoint.load(again := llama(), "fp8", frozen=True)
    assert sum(hasattr(module, "weight_codes") for module in again.modules()) == 7


@pytest.mark.filterwarnings("ignore:Model with `tie_word_embeddings=True`")
@pytest.mark.parametrize("target", ["lm_head", "q_proj"])
def test_a_frozen_head_stays_tied_unless_it_was_adapted(target):
    base = frozen(trained_llama("rowwise", include="lm_head"), llama())
    merged = get_peft_model(base, lora([target])).merge_and_unload()
    checkpoint.export(merged, "out", format="bf16")
    served = type(merged).from_pretrained("out")
    embedding = merged.model.embed_tokens.weight
    head = merged.lm_head.weight.data.clone() if target == "lm_head" else embedding
    assert_same_bits(served.lm_head.weight, head.bfloat16())
    assert_same_bits(served.model.embed_tokens.weight, embedding.bfloat16())


@pytest.mark.filterwarnings("ignore:Model (has|with) `tie_word_embeddings", "ignore:.*not tied")
@pytest.mark.parametrize("change", ["merge", "one token"])
def test_a_frozen_head_does_not_follow_a_changed_embedding(change):
    model = frozen(trained_llama("rowwise", include="lm_head"), llama())
    head = quantize(model.model.embed_tokens.weight.detach(), "rowwise").dequantize()
    if change == "merge":
        model = get_peft_model(model, lora(["embed_tokens"])).merge_and_unload()
    else:
        model.model.embed_tokens.weight.data[5] *= 1.1
    checkpoint.export(model, "out", format="bf16")
    served = type(model).from_pretrained("out")
    assert_same_bits(served.lm_head.weight, head.bfloat16())
    assert_same_bits(served.model.embed_tokens.weight, model.model.embed_tokens.weight.bfloat16())


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_cast_of_the_embedding_leaves_a_frozen_head_tied(recipe):
    model = frozen(trained_llama(recipe, include="lm_head"), llama().bfloat16())
    assert "lm_head.weight" not in dict(checkpoint.iter_weights(model, format="bf16"))


def test_a_file_does_not_tie_a_frozen_head_to_an_embedding_that_has_moved(tmp_path):
    model = frozen(trained_llama("rowwise", include="lm_head"), llama())
    head = model.lm_head.quantized_weight().dequantize()
    model.get_input_embeddings().weight.data.neg_()
    checkpoint.save(model, tmp_path / "moved.safetensors")
    assert torch.equal(
        checkpoint.load_dequantized(tmp_path / "moved.safetensors")["lm_head.weight"], head
    )


def test_layers_that_shared_a_weight_merge_apart():
    def build():
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
        model[1].weight = model[0].weight
        return model

    base = frozen(trained("rowwise", build()), build())
    before, file = snapshot(base[1]), checkpoint.load_dequantized("m.safetensors")
    get_peft_model(base, lora(["0"])).merge_and_unload()
    assert_same_state(snapshot(base[1]), before)
    assert_same_state(checkpoint.load_dequantized("m.safetensors"), file)


def test_an_imported_weight_keeps_its_element_type():
    codes, scale = torch.randn(32, 32).to(torch.float8_e5m2), torch.tensor(0.03)
    marker = torch.tensor(list(b'{"format": "float8_e5m2"}'), dtype=torch.uint8)
    tensors = {"0.weight": codes, "0.weight_scale": scale, "0.comfy_quant": marker}
    save_file(tensors | {"0.bias": torch.zeros(32)}, "comfy")
    checkpoint.load(base := nn.Sequential(nn.Linear(32, 32)), "comfy", frozen=True)
    model = get_peft_model(base, lora(["0"]))
    expected = codes.float() * scale + delta(base[0])
    got = model.merge_and_unload()[0].quantized_weight()
    gain = 57344 / expected.abs().max()
    assert_same_bits(got.data, (expected * gain).to(torch.float8_e5m2))
    torch.testing.assert_close(got.scales.flatten(), 1 / gain[None])
