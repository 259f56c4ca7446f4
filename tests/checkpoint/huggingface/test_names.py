"""Names on disk. The oracle is transformers' own `save_pretrained` and `from_pretrained`."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from fp8train import checkpoint, convert
from fp8train.checkpoint.importing import import_checkpoint
from fp8train.modules.frozen_base import FrozenModule
from tests.checkpoint.helpers import largest_allocation, snapshot
from tests.checkpoint.huggingface.support import ROWS, config_of, export, per_row
from tests.checkpoint.huggingface.tiny_models import publish, tiny
from tests.support import assert_same_state, relative_error

ARCHITECTURES = [
    "BertForMaskedLM",  # a tied bias
    "DeepseekV3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "GPTNeoXForCausalLM",  # the head has another name
    "GptOssForCausalLM",  # experts are stacked on disk too
    "GraniteMoeForCausalLM",
    "JambaForCausalLM",
    "LlavaForConditionalGeneration",
    "MixtralForCausalLM",
    "NemotronHForCausalLM",  # experts with no gate, and an infinity in the config
    "NomicBertModel",  # q, k and v are one tensor on disk
    "OlmoeForCausalLM",
    "PhimoeForCausalLM",
    "Qwen2VLForConditionalGeneration",
    "Qwen2MoeForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3VLMoeForConditionalGeneration",
    "T5ForConditionalGeneration",
    "ViTForImageClassification",
]
LLAVA, MIXTRAL = "LlavaForConditionalGeneration", "MixtralForCausalLM"
RELEASED = Path(__file__).parents[1] / "version_1" / "exports"


def weights(folder):
    return load_file(folder / "model.safetensors")


def fresh(model):
    return type(model)(model.config).bfloat16().eval()


def assert_near(found, expected):
    """Within E4M3's rounding, which is at most 2^-4 of each value."""
    for key, value in expected.items():
        assert torch.equal(found[key], value) or relative_error(found[key], value) < 2**-4, key


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_folders_have_the_names_of_save_pretrained_both_ways(name, tmp_path):
    (model := tiny(name)).save_pretrained(tmp_path / "theirs")
    theirs = weights(tmp_path / "theirs")
    export(model, tmp_path / "bf16", format="bf16")
    assert_same_state(weights(tmp_path / "bf16"), theirs)
    checkpoint.load(loaded := fresh(model), tmp_path / "theirs")
    assert_same_state(loaded.state_dict(), model.state_dict())

    export(tmp_path / "theirs", out := tmp_path / "fp8", recipe="rowwise")
    assert any(value.dtype == torch.float8_e4m3fn for value in weights(out).values())
    values = checkpoint.load_dequantized(out)
    assert values.keys() == theirs.keys()
    assert_near(values, theirs)
    checkpoint.load(loaded, out)
    assert_near(loaded.state_dict(), model.state_dict())
    checkpoint.load(frozen := fresh(model), out, frozen=True)
    export(frozen, tmp_path / "again")
    assert_same_state(weights(tmp_path / "again"), weights(out))

    served, info = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    state = served.state_dict()
    for key in [key for key in state if key.endswith(".weight_scale")]:
        state[key.removesuffix("_scale")] = state[key.removesuffix("_scale")].float() * state[key]
    assert_near(state, model.state_dict())


@pytest.mark.parametrize("name", ["GPTNeoXForCausalLM", LLAVA, "NomicBertModel", MIXTRAL])
def test_a_published_folder_loads_as_transformers_loads_its_values(name, tmp_path):
    def chosen(key):
        return any(part in key for part in ("attn.", "attention.", "experts."))

    twin = publish(model := tiny(name), folder := tmp_path / "fp8", per_row, ROWS, chosen)
    expected = type(model).from_pretrained(twin, dtype=torch.float32).state_dict()
    import_checkpoint(folder, native := tmp_path / "m.safetensors")
    for source in (folder, native):
        checkpoint.load(loaded := fresh(model).float(), source)
        assert_same_state(loaded.state_dict(), expected)
        checkpoint.load(frozen := fresh(model).float(), source, frozen=True)
        assert any(isinstance(module, FrozenModule) for module in frozen.modules())
        checkpoint.save(frozen, tmp_path / "frozen.safetensors")
        assert_same_state(checkpoint.load_dequantized(tmp_path / "frozen.safetensors"), expected)
    export(folder, tmp_path / "out", format="bf16")
    assert_same_state(
        weights(tmp_path / "out"), {k: v.bfloat16() for k, v in weights(twin).items()}
    )


def test_a_prefix_that_loading_removed_comes_back(tmp_path):
    """vLLM needs LLaVA's `vision_model.`, which only the folder that it came from shows."""
    (model := tiny(LLAVA)).save_pretrained(base := tmp_path / "base")
    old = {
        k.replace("vision_tower.", "vision_tower.vision_model."): v
        for k, v in weights(base).items()
    }
    save_file(old, base / "model.safetensors", {"format": "pt"})
    checkpoint.load(filled := fresh(model), base)
    checkpoint.save(model, file := tmp_path / "m.safetensors")
    sources = [
        (type(model).from_pretrained(base), None),
        (filled, None),
        (base, None),
        (file, base),
    ]
    for source, given in sources:
        export(source, tmp_path / "out", format="bf16", base=given, force=True)
        assert_same_state(weights(tmp_path / "out"), old)
    export(base, tmp_path / "fp8", recipe="rowwise")
    ignored = config_of(tmp_path / "fp8")["ignore"]
    assert {"lm_head", "language_model.lm_head"} <= set(ignored)


def test_a_model_that_transformers_dequantized_exports_as_a_plain_one(tmp_path):
    export(tiny(MIXTRAL), first := tmp_path / "first", recipe="rowwise")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        first, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
    )
    export(model, tmp_path / "second", format="bf16")
    assert_near(weights(tmp_path / "second"), checkpoint.load_dequantized(first))


@pytest.mark.parametrize("folder", ["mixtral_bf16", "neox_rowwise"])
def test_folders_that_the_first_release_exported_still_load(folder, tmp_path):
    """They have transformers' in-memory names."""
    config = transformers.AutoConfig.from_pretrained(RELEASED / folder)
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    checkpoint.load(model, RELEASED / folder)
    stored = {k: v.float() for k, v in checkpoint.load_dequantized(RELEASED / folder).items()}
    assert_same_state(model.state_dict(), stored)
    export(RELEASED / folder, tmp_path, recipe="rowwise")
    checkpoint.load(model, tmp_path)
    assert_near(model.state_dict(), stored)
    assert folder != "mixtral_bf16" or any(".w3.weight_scale" in key for key in weights(tmp_path))
    model.save_pretrained(base := tmp_path / "base")
    export(RELEASED / folder, tmp_path / "mended", format="bf16", base=base)
    assert weights(tmp_path / "mended").keys() == weights(base).keys()


def edited(tmp_path, edit):
    (model := tiny(MIXTRAL)).save_pretrained(tmp_path / "in")
    edit(tensors := weights(tmp_path / "in"))
    save_file(tensors, tmp_path / "in/model.safetensors", {"format": "pt"})
    return model, tmp_path / "in"


EXPERT = "model.layers.0.block_sparse_moe.experts"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(f"{EXPERT}.1.w3.weight"), "parts of .*gate_up_proj' do not fit together"),
        (lambda t: t.pop(f"{EXPERT}.1.w2.weight"), r"down_proj' has shape \[2, 32, 48\]"),
        (
            lambda t: t.pop("model.norm.weight"),
            r"'model\.norm\.weight' .*(not in the file|missing)",
        ),
    ],
)
def test_a_folder_that_lacks_a_tensor_is_refused_by_its_cause(edit, message, tmp_path):
    model, folder = edited(tmp_path, edit)
    before = snapshot(target := fresh(model))
    for call in (lambda: checkpoint.load(target, folder), lambda: export(folder, tmp_path / "o")):
        with pytest.raises(ValueError, match=message):
            call()
    assert_same_state(target.state_dict(), before)


def test_tensors_that_from_pretrained_passes_over_are_left_out(tmp_path):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8), "mtp.w": torch.ones(2)}
    model, folder = edited(tmp_path, lambda tensors: tensors.update(extra))
    with pytest.warns(UserWarning, match="in: mtp.w: left out, since MixtralForCausalLM has no"):
        checkpoint.load(loaded := fresh(model), folder)
    assert_same_state(loaded.state_dict(), model.state_dict())
    model.config.num_hidden_layers = 1
    with pytest.raises(ValueError, match="has no place in the model"):
        checkpoint.load(fresh(model), folder)


def test_a_folder_of_the_whole_model_fills_its_base_model_and_a_meta_one(tmp_path):
    (model := tiny(MIXTRAL)).save_pretrained(tmp_path)
    with torch.device("meta"):
        inner = fresh(model.model)
    checkpoint.load(inner, tmp_path)
    assert_same_state(inner.state_dict(), model.model.state_dict())


def test_a_layer_that_is_joined_on_disk_goes_in_high_precision(tmp_path):
    convert(model := tiny("NomicBertModel"), "rowwise")
    notes = export(nn.ModuleDict({"net": model}), tmp_path)
    assert any("q_proj" in note and "hold it split, joined or reordered" in note for note in notes)
    assert weights(tmp_path)["encoder.layers.0.attn.Wqkv.weight"].dtype == torch.bfloat16
    assert "encoder.layers.0.attn.Wqkv" in config_of(tmp_path)["ignore"]


def test_experts_go_through_one_at_a_time(tmp_path):
    config = transformers.MixtralConfig(
        vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=8, num_local_experts=32,
    )  # fmt: skip
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "in")
    expert = 64 * 32 * 4
    for options in ({"format": "bf16"}, {"recipe": "mxfp8"}):

        def run(options=options):
            export(tmp_path / "in", tmp_path / "out", shard_size=expert, **options)

        # The row numbers of a stack take as much as four of these narrow experts.
        assert largest_allocation(run) <= 4 * expert
        shutil.rmtree(tmp_path / "out")


def test_llama_4s_experts_are_linear_layers_in_compressed_tensors_only(tmp_path):
    export(model := tiny("Llama4ForCausalLM"), out := tmp_path / "ours", recipe="rowwise")
    served, info = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    key = "model.layers.0.feed_forward.experts"
    up = model.get_submodule(key).gate_up_proj[1].t().chunk(2)[1]
    assert torch.equal(served.get_submodule(f"{key}.1.up_proj").weight, up)

    # As llmcompressor publishes them, with a scale for each expert's rows.
    tensors, values = weights(out), {}
    for name in [name for name in tensors if ".experts." in name]:
        parts, values[name] = per_row(tensors[name].float())
        tensors |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    checkpoint.load(plain := fresh(model).float(), out)
    with pytest.warns(UserWarning, match="dequantized, since Llama4TextExperts cannot be frozen"):
        checkpoint.load(frozen := fresh(model).float(), out, frozen=True)
    for loaded in (plain, frozen):
        found = loaded.get_submodule(key).gate_up_proj[1].t().chunk(2)[1]
        assert torch.equal(found, values[f"{key}.1.up_proj.weight"])
    export(out, tmp_path / "again")
    assert_same_state(weights(tmp_path / "again"), tensors)
    export(out, tmp_path / "bf16", format="bf16")
    assert f"{key}.gate_up_proj" in weights(tmp_path / "bf16")


def test_a_users_own_class_takes_the_rules_of_its_config(tmp_path):
    class Own(transformers.MixtralPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.model = transformers.MixtralModel(config)
            self.lm_head = nn.Linear(32, 64, bias=False)

    (model := tiny(MIXTRAL)).save_pretrained(tmp_path)
    model.config._experts_implementation = "eager"
    checkpoint.load(own := Own(model.config).bfloat16(), tmp_path)
    assert_same_state(own.state_dict(), model.state_dict())
    model.config.num_hidden_layers = 1
    with pytest.raises(ValueError, match="has no place in the model"):
        checkpoint.load(Own(model.config), tmp_path)


def test_a_folder_with_more_within_a_block_is_another_architecture(tmp_path):
    tiny("Qwen3ForCausalLM").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"_norm\.weight' has no place in the model"):
        checkpoint.load(tiny("LlamaForCausalLM"), tmp_path)


def test_stacks_that_are_not_called_experts_are_listed_as_unquantized(tmp_path):
    export(tiny("JetMoeForCausalLM"), tmp_path, recipe="rowwise")
    assert r"re:model\.layers\.0\.mlp\..*" in config_of(tmp_path)["ignore"]


def test_a_quantized_embedding_is_dequantized_for_a_frozen_model_and_for_export(tmp_path):
    model, key = tiny("LlamaForCausalLM"), "model.embed_tokens.weight"
    twin = publish(model, folder := tmp_path / "in", per_row, ROWS, lambda name: "model." in name)
    with pytest.warns(UserWarning, match="embed_tokens: dequantized, since Embedding cannot"):
        checkpoint.load(frozen := fresh(model).float(), folder, frozen=True)
    assert torch.equal(frozen.state_dict()[key], weights(twin)[key])
    (note,) = export(folder, tmp_path / "out")
    assert note == "model.embed_tokens: written in high precision, since it is an embedding"
    assert torch.equal(weights(tmp_path / "out")[key], weights(twin)[key].bfloat16())
