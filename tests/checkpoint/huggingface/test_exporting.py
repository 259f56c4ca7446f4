import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, FineGrainedFP8Config

from fp8train import checkpoint, convert, fp8_state_dict, quantize
from fp8train.checkpoint.importing import import_checkpoint
from tests.checkpoint.helpers import decode_layer, llama, tokens, trained_llama
from tests.checkpoint.huggingface.support import all_notes, config_of, export
from tests.support import RECIPES, assert_close, assert_same_bits, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
# A loader rounds a scale, and then its product, to bf16.
TWO_BF16_ROUNDINGS = 2 * 2**-8


def assert_serves(folder, model, recipe, loader=AutoModelForCausalLM):
    served, info = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    with torch.no_grad():
        assert_close(served(tokens()).logits, model.eval()(tokens()).logits, recipe)
    return served


def assert_dequantizes(folder, config, expected):
    loaded = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).state_dict()
    for key, value in expected.items():
        torch.testing.assert_close(loaded[key].float(), value, rtol=TWO_BF16_ROUNDINGS, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_transformers_loads_each_scheme_by_both_paths(recipe, tmp_path):
    model = trained_llama(recipe)
    export(model, tmp_path, shard_size=10**5)
    assert (tmp_path / "model.safetensors.index.json").exists()
    served = assert_serves(tmp_path, model, recipe)
    inputs = served.get_submodule(f"{MLP}.down_proj").quantization_scheme.input_activations
    assert inputs.dynamic == {"delayed": False, "nvfp4": "local"}.get(recipe, True)
    expected = checkpoint.load_dequantized(tmp_path)
    assert_dequantizes(tmp_path, CompressedTensorsConfig(dequantize=True), expected)
    for key, weight in model.state_dict().items():
        if key.endswith("_proj.weight") and (recipe != "nvfp4" or "down" in key):
            assert_same_bits(expected[key], quantize(weight, recipe).dequantize())


@pytest.mark.xfail(
    transformers.__version__.startswith("5.21."),
    reason="it leaves unquantized fp32 weights in fp32 when it dequantizes",
    raises=RuntimeError,
)
def test_deepseek_loads_by_both_paths(tmp_path):
    model = trained_llama("blockwise", exclude="*o_proj")
    assert export(model, tmp_path, format="DeepSeek") == []
    assert config_of(tmp_path)["modules_to_not_convert"] == [f"{ATTENTION}.o_proj", "lm_head"]
    assert_serves(tmp_path, model, "blockwise")
    key = f"{MLP}.up_proj.weight"
    expected = {key: quantize(model.state_dict()[key], "blockwise").dequantize()}
    assert_dequantizes(tmp_path, FineGrainedFP8Config(dequantize=True), expected)


def test_bf16_holds_the_master_weights(tmp_path):
    model = trained_llama("nvfp4")
    export(model, tmp_path, format="bf16")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    for key, value in model.state_dict().items():
        assert_same_bits(loaded[key], value.bfloat16())


@pytest.mark.parametrize(
    ("recipe", "dtype"), [("rowwise", torch.float16), ("mxfp8", torch.bfloat16)]
)
def test_a_float16_model_stays_so_where_loaders_allow(recipe, dtype, tmp_path):
    convert(model := llama().half(), recipe)
    export(model, tmp_path)
    assert assert_serves(tmp_path, model, recipe).dtype == dtype


def test_the_history_gives_static_scales_and_groups_keep_their_bytes(tmp_path):
    model = trained_llama("delayed")
    assert export(model, tmp_path) == []
    tensors, state = load_file(tmp_path / "model.safetensors"), fp8_state_dict(model)
    for name in (f"{ATTENTION}.q_proj", f"{ATTENTION}.v_proj", f"{MLP}.down_proj"):
        q = quantize(model.get_submodule(name).weight, "delayed")
        assert_same_bits(tensors[f"{name}.weight"], q.data)
        assert_same_bits(tensors[f"{name}.weight_scale"], q.scales.expand(128, 1))
        assert_same_bits(tensors[f"{name}.input_scale"], 1 / state[f"{name}.input.e4m3.gain"])


def test_layers_that_no_server_fuses_keep_one_scale(tmp_path):
    model = trained_llama("delayed", exclude="*", include=["*o_proj", "*down_proj"])
    export(model, tmp_path)
    assert config_of(tmp_path)["config_groups"]["group_0"]["weights"]["strategy"] == "tensor"
    assert_serves(tmp_path, model, "delayed")


@pytest.mark.parametrize(
    ("recipe", "text"), [("delayed", "are dynamic, per token"), ("nvfp4", "stay in high precision")]
)
def test_no_history_is_reported(recipe, text, tmp_path):
    convert(model := llama(), recipe)
    assert f"4 more: no history gives a static input scale, so activations {text}" in "\n".join(
        export(model, tmp_path)
    )
    assert not any(
        "input_" in k and "scale" in k for k in load_file(tmp_path / "model.safetensors")
    )
    assert_serves(tmp_path, model, recipe)


@pytest.mark.parametrize("source", ["model", "file"])
def test_gate_and_up_four_times_apart_share_one_global_scale(source, tmp_path):
    model = llama()
    model.get_submodule(f"{MLP}.gate_proj").weight.data *= 4
    trained_llama("nvfp4", model).config.save_pretrained(tmp_path / "base")
    checkpoint.save(model, file := tmp_path / "m.safetensors")
    notes = export(model if source == "model" else file, tmp_path / "out", base=tmp_path / "base")
    assert len(notes) == 1 and f"{MLP}.gate_proj+up_proj" in notes[0] and "requantized" in notes[0]
    tensors, names = load_file(tmp_path / "out/model.safetensors"), ("gate_proj", "up_proj")
    for scale in ("weight_global_scale", "input_global_scale"):
        assert_same_bits(*(tensors[f"{MLP}.{name}.{scale}"] for name in names))
    for name in names:
        weight = model.get_submodule(f"{MLP}.{name}").weight
        assert_close(decode_layer(tensors, f"{MLP}.{name}", "nvfp4", (256, 128)), weight, "nvfp4")


@pytest.mark.parametrize(
    ("recipe", "fields", "options", "reason"),
    [
        ("delayed", {}, {"exclude": "*k_proj"}, "only some were quantized"),
        ("delayed", {}, {"overrides": {"*k_proj": "mxfp8"}}, "their schemes differ"),
        ("blockwise", {"num_key_value_heads": 1}, {}, "blocks of 128 rows would not line up"),
    ],
)
def test_a_group_that_cannot_be_fused_goes_in_high_precision(
    recipe, fields, options, reason, tmp_path
):
    model = trained_llama(recipe, llama(**fields), **options)
    (note,) = export(model, tmp_path)
    assert note.startswith(f"{ATTENTION}.q_proj+k_proj+v_proj: written in high") and reason in note
    assert len(config_of(tmp_path)["ignore"]) == 4
    assert_serves(tmp_path, model, recipe)


def test_mixed_schemes_and_a_quantized_tied_head(tmp_path):
    model = trained_llama("delayed", overrides={"*mlp*": "mxfp8"}, include="lm_head")
    tied, mixed = export(model, tmp_path)
    assert tied == "lm_head: written in high precision, since it is tied"
    assert "mixes schemes" in mixed
    assert_serves(tmp_path, model, "mxfp8")


def test_a_file_and_its_model_export_alike_with_the_tokenizer(tmp_path):
    base, model = tmp_path / "base", trained_llama("delayed")
    model.config.save_pretrained(base)
    (base / "tokenizer.json").write_text("{}")
    (base / "notes.txt").write_text("not a tokenizer's")
    module = nn.ModuleDict({"net": model, "probe": nn.LayerNorm(2, bias=False)})
    checkpoint.save(module, file := "memory://export/m.safetensors")
    with pytest.raises(ValueError, match="has no Hugging Face config; pass --base"):
        export(file, tmp_path / "a")
    for source, out in ((file, "a"), (module, "b")):
        export(source, tmp_path / out, base=base)
    assert sorted(os.listdir(tmp_path / "a")) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]
    assert len({(tmp_path / out / "model.safetensors").read_bytes() for out in "ab"}) == 1
    export(file, "memory://export/out", base=base, shard_size=10**5)
    remote = checkpoint.load_dequantized("memory://export/out")
    assert remote.keys() == checkpoint.load_dequantized(tmp_path / "a").keys()


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_a_high_precision_folder_is_quantized(recipe, tmp_path):
    (model := llama(tie_word_embeddings=False)).save_pretrained(tmp_path / "in")
    notes = export(tmp_path / "in", tmp_path / "out", recipe=recipe)
    assert ["the rowwise recipe is applied" in note for note in notes] == [True] * (recipe is None)
    assert config_of(tmp_path / "out")["ignore"] == ["lm_head"]
    assert_serves(tmp_path / "out", model, "mxfp8")
    (note,) = export(tmp_path / "out", tmp_path / "again", format="deepseek", recipe="blockwise")
    assert "to block: rounded twice" in note
    assert_serves(tmp_path / "again", model, "blockwise")


def test_a_folder_with_older_names_is_quantized(tmp_path):
    from transformers import AutoModelForImageClassification, ViTConfig

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = ViTConfig(**sizes, num_attention_heads=2, image_size=8, patch_size=4, num_labels=32)
    model = AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(tmp_path / "in")
    notes = all_notes(tmp_path / "in", tmp_path / "out", recipe="rowwise")
    served, info = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    uncast = any(parameter.dtype == torch.float32 for parameter in served.parameters())
    assert uncast == any("call .bfloat16()" in note for note in notes)
    served, x = served.bfloat16() if uncast else served, torch.randn(2, 3, 8, 8)
    assert 0 < relative_error(served(x).logits, model(x).logits) < 0.08


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2))


def adapted():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(), LoraConfig(target_modules=["q_proj"], use_dora=True))


def ragged():
    return llama(intermediate_size=200)


@pytest.mark.parametrize(
    ("build", "recipe", "format", "message"),
    [
        (gpt2, "delayed", "compressed-tensors", "this is a Conv1D; use --format bf16"),
        (adapted, "rowwise", "compressed-tensors", r"call merge_and_unload\(\) first"),
        (ragged, "blockwise", "compressed-tensors", "200 inputs .* 128 .*--recipe rowwise"),
        (ragged, "mxfp8", "compressed-tensors", "200 inputs .* 32 .*--recipe rowwise"),
        (ragged, "nvfp4", "compressed-tensors", "200 inputs .* 16 .*--recipe rowwise"),
        (ragged, "blockwise", "deepseek", "200 inputs .* 128 .*--recipe rowwise"),
        (llama, "delayed", "deepseek", "scheme is tensor; use .*--recipe blockwise"),
        (llama, "delayed", "gguf", "choose from compressed-tensors, deepseek, bf16"),
    ],
)
def test_what_a_loader_would_get_wrong_is_refused(build, recipe, format, message, tmp_path):
    convert(model := build(), recipe)
    with pytest.raises(ValueError, match=message):
        export(model, tmp_path / "out", format=format)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("build", "recipe", "options"),
    [
        (gpt2, "delayed", {"format": "bf16"}),
        (ragged, "blockwise", {"recipe": "rowwise"}),
    ],
)
def test_what_a_refusal_advises_works(build, recipe, options, tmp_path):
    convert(model := build(), recipe)
    export(model, tmp_path, **options)
    assert_serves(tmp_path, model, recipe)


def test_a_base_that_does_not_fit_is_refused(tmp_path):
    checkpoint.save(trained_llama("rowwise"), file := tmp_path / "m.safetensors")
    for fields, message in (
        ({"vocab_size": 65}, r"embed_tokens\.weight' has shape \[64, 128\], but the config gives"),
        ({"num_hidden_layers": 2}, r"'model\.layers\.1\..* is missing"),
    ):
        llama(**fields).config.save_pretrained(tmp_path / "base")
        with pytest.raises(ValueError, match=message):
            export(file, tmp_path / "out", base=tmp_path / "base")
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        export(file, tmp_path / "out", base=tmp_path / "absent")


@pytest.mark.parametrize(
    ("fields", "key"),
    [({"num_hidden_layers": 2}, r"model\.layers\.1\."), ({"mlp_bias": True}, r"_proj\.bias")],
)
def test_a_base_that_would_drop_part_of_the_model_is_refused(fields, key, tmp_path):
    checkpoint.save(trained_llama("rowwise", llama(**fields)), file := tmp_path / "m.safetensors")
    llama().config.save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match=f"{key}.* has no place .*pass a base whose config fits"):
        export(file, tmp_path / "out", base=tmp_path / "base")


def test_a_partial_file_is_not_replaced_by_the_model_beside_it(tmp_path):
    llama().save_pretrained(tmp_path / "in")
    save_file({"model.norm.weight": torch.zeros(128)}, file := tmp_path / "in/delta.safetensors")
    with pytest.raises(ValueError, match=r"delta\.safetensors: tensor .* is missing"):
        export(file, tmp_path / "out")


def test_a_head_that_was_trained_apart_is_not_declared_tied(tmp_path):
    """A server reads the config, and would use the embedding in place of the head."""
    model = llama()
    model.lm_head.weight = nn.Parameter(torch.randn(64, 128) / 50)
    (note,) = export(trained_llama("rowwise", model), tmp_path)
    assert note.startswith("lm_head: not tied") and "tie_word_embeddings" in note
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    assert_serves(tmp_path, model, "rowwise")


@pytest.mark.parametrize("source", ["model", "file"])
def test_a_recipe_without_history_gives_dynamic_activations(source, tmp_path):
    (model := trained_llama("delayed")).config.save_pretrained(base := tmp_path / "base")
    checkpoint.save(model, file := tmp_path / "m.safetensors")
    export(model if source == "model" else file, tmp_path / "out", base=base, recipe="current")
    assert config_of(tmp_path / "out")["config_groups"]["group_0"]["input_activations"]["dynamic"]


def test_an_export_loads_back_with_its_static_input_scales(tmp_path):
    """The export repeats each weight's scale per row, but an input still has one."""
    model = trained_llama("delayed")
    checkpoint.save(model, file := tmp_path / "m.safetensors")
    export(model, tmp_path / "out")
    x, outputs = 1000 * torch.randn(3, 128), []  # far beyond the history, so it clips
    for source in (file, tmp_path / "out"):
        checkpoint.load(frozen := llama(), source, frozen=True, static_inputs=True)
        outputs.append(frozen.get_submodule(f"{MLP}.up_proj")(x))
    assert_same_bits(*outputs)


def test_force_leaves_no_part_of_an_earlier_tokenizer(tmp_path):
    (model := trained_llama("rowwise")).config.save_pretrained(base := tmp_path / "base")
    (out := tmp_path / "out").mkdir()
    for file in (base / "vocab.json", out / "tokenizer.json", out / "vocab_notes.txt"):
        file.write_text("{}")
    export(model, out, base=base, force=True)
    assert sorted(p.name for p in out.glob("[tv]*")) == ["vocab.json", "vocab_notes.txt"]


def test_a_dequantized_import_over_an_export_loads(tmp_path):
    export(model := trained_llama("rowwise"), out := tmp_path / "out")
    checkpoint.save(model, file := tmp_path / "m.safetensors")
    import_checkpoint(file, out, dequantize=True, force=True)
    assert not hasattr(assert_serves(out, model, "rowwise").config, "quantization_config")


def test_import_does_not_overwrite_the_config_of_its_source(tmp_path):
    export(trained_llama("rowwise"), tmp_path)
    with pytest.raises(ValueError, match="is the source, or part of it"):
        import_checkpoint(tmp_path / "model.safetensors", tmp_path / "config.json", force=True)
    assert config_of(tmp_path)["quant_method"] == "compressed-tensors"


def test_a_quantized_head_is_named_or_written_in_high_precision(tmp_path):
    model = trained_llama("rowwise", llama(tie_word_embeddings=False), include="lm_head")
    assert export(model, tmp_path / "a") == []
    assert config_of(tmp_path / "a")["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]
    assert export(model, tmp_path / "b", recipe="blockwise") == [
        "lm_head: written in high precision, since vLLM loads no output head in blocks"
    ]
    for name in "ab":
        assert_serves(tmp_path / name, model, "rowwise")


def test_a_file_with_adapters_is_refused(tmp_path):
    checkpoint.save(model := adapted(), file := tmp_path / "m.safetensors")
    model.config.save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="merge its adapters first"):
        export(file, tmp_path / "out", base=tmp_path / "base")
