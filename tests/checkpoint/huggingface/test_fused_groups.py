"""Layers that a server joins, by known names or by any."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from fp8train import checkpoint, convert, quantize
from fp8train.conversion.architectures import joined_by_servers
from tests.checkpoint.helpers import llama, trained_llama
from tests.checkpoint.huggingface.support import all_notes, export
from tests.support import assert_close, assert_same_bits


def qwen3_5():
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 16, "linear_key_head_dim": 64}
    config = transformers.Qwen3_5TextConfig(
        **sizes, linear_value_head_dim=16, layer_types=["linear_attention"]
    )
    return transformers.Qwen3_5ForCausalLM(config), "model.layers.0.linear_attn"


def t5():
    """No table names its q, k and v."""
    config = transformers.T5Config(
        vocab_size=64, d_model=128, d_kv=32, num_heads=2, num_layers=1, d_ff=128
    )
    return transformers.T5EncoderModel(config), "encoder.block.0.layer.0.SelfAttention"


GROUPS = [(qwen3_5, ["in_proj_qkv", "in_proj_z"]), (qwen3_5, ["in_proj_b", "in_proj_a"])]
GROUPS += [(t5, ["q", "k", "v"])]


@pytest.mark.parametrize(("build", "members"), GROUPS)
def test_members_share_a_global_scale_and_a_precision(build, members, tmp_path):
    model, parent = build()
    names = [f"{parent}.{name}" for name in members]
    model.get_submodule(names[0]).weight.data *= 4
    export(model, tmp_path / "a", recipe="nvfp4")
    tensors = load_file(tmp_path / "a/model.safetensors")
    assert len({float(tensors[f"{name}.weight_global_scale"]) for name in names}) == 1
    values = checkpoint.load_dequantized(tmp_path / "a")
    for name in names:
        assert_close(values[f"{name}.weight"], model.get_submodule(name).weight, "nvfp4")

    convert(model, "rowwise", exclude=names[-1])
    (note,) = export(model, tmp_path / "b")
    assert "only some were quantized" in note and ("may fuse" in note) == (build is t5)
    tensors = load_file(tmp_path / "b/model.safetensors")
    assert all(tensors[f"{name}.weight"].itemsize > 1 for name in names)


def test_blocks_stay_only_where_they_line_up(tmp_path):
    model, parent = qwen3_5()
    export(model, tmp_path, recipe="blockwise")
    tensors = load_file(tmp_path / "model.safetensors")
    sizes = [tensors[f"{parent}.in_proj_{name}.weight"].itemsize for name in ("qkv", "z", "b", "a")]
    assert sizes == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("widths", "groups"),
    [
        ({"v_proj": 8, "q_proj": 8, "o_proj": 8}, [(["q_proj", "v_proj"], True)]),
        ({"q_proj": 8, "k_proj": 8, "g": 8, "o_proj": 8}, [(["q_proj", "k_proj", "g"], False)]),
        ({"q_proj": 8, "k_proj": 8, "gate_proj": 8}, [(["q_proj", "k_proj", "gate_proj"], False)]),
        ({"a": 8, "b": 4, "c": 8}, [(["a", "c"], False)]),
        ({"x.a": 8, "y.b": 8}, []),
        ({"0": 8, "2": 8, "fc1": 8, "fc2": 8}, []),
        ({"q_proj": 8, "kv_a_proj_with_mqa": 8}, []),
        ({"wi_0": 8, "wi_1": 8}, []),
    ],
)
def test_which_siblings_may_be_joined(widths, groups):
    assert list(joined_by_servers(widths)) == groups


def deepseek(kv_lora_rank):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "q_lora_rank": 128}
    config = transformers.DeepseekV3Config(**sizes, kv_lora_rank=kv_lora_rank, qk_nope_head_dim=64)
    return transformers.DeepseekV3ForCausalLM(config)


LATENT = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"


def test_deepseek_v3s_ragged_layer_is_written_with_a_note_that_is_true(tmp_path):
    from torch.distributed import checkpoint as dcp

    convert(model := deepseek(512), "blockwise")
    note = export(model, tmp_path, format="deepseek", shard_size=10**5)[-1]
    assert "kv_a_proj_with_mqa: its last block is ragged" in note and "transformers refuses" in note
    found = {LATENT: torch.empty(576, 128)}
    dcp.load(found, storage_reader=dcp.QuantizedHuggingFaceStorageReader(str(tmp_path)))
    assert_same_bits(found[LATENT], quantize(model.state_dict()[LATENT], "blockwise").dequantize())
    dequantizing = transformers.FineGrainedFP8Config(dequantize=True)
    with pytest.raises(RuntimeError, match="conversion"):
        type(model).from_pretrained(tmp_path, quantization_config=dequantizing)


def test_a_ragged_layer_that_transformers_would_misread_goes_in_high_precision(tmp_path):
    convert(model := deepseek(128), "blockwise")
    assert (
        "would misread the blocks of its 192 outputs"
        in export(model, tmp_path, format="deepseek")[0]
    )
    served = type(model).from_pretrained(tmp_path).state_dict()
    assert_same_bits(served[LATENT], model.state_dict()[LATENT].bfloat16())


def test_static_input_scales_are_reported_with_the_option_that_avoids_them(tmp_path):
    model = trained_llama("delayed", llama())
    (note,) = (text for text in all_notes(model, tmp_path / "a") if "llama.cpp" in text)
    assert "vLLM's fallback kernel" in note and "--recipe current" in note
    assert not any(
        "llama.cpp" in text for text in all_notes(model, tmp_path / "b", recipe="current")
    )
    static, dynamic = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    assert {key.rpartition(".")[2] for key in static.keys() - dynamic.keys()} == {"input_scale"}
    for key, value in dynamic.items():
        assert_same_bits(static[key], value)
