"""A model with `nn.MultiheadAttention`, which reads its weights itself in every loader."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from fp8train import convert
from tests.checkpoint.huggingface.support import config_of, export
from tests.support import assert_close, assert_same_bits


@pytest.mark.parametrize("converted", [False, True])
def test_siglips_pooling_head_is_exported_in_high_precision(converted, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "image_size": 8, "patch_size": 4}
    config = transformers.SiglipVisionConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model, pixels = transformers.SiglipVisionModel(config).bfloat16(), torch.randn(2, 3, 8, 8)
    expected = model(pixels).pooler_output
    (name,) = (n for n, _ in model.named_modules() if n.endswith("head.attention"))
    if converted:
        assert f"{name}.in_proj_weight" in convert(model, "rowwise", include=name).converted
    notes = export(model, tmp_path / "out")
    assert any("cannot quantize MultiheadAttention" in note for note in notes) == converted
    assert f"{name}.out_proj" in config_of(tmp_path / "out")["ignore"]
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors.values())
    loaded = transformers.SiglipVisionModel.from_pretrained(tmp_path / "out")
    for key, value in model.get_submodule(name).state_dict().items():
        assert_same_bits(loaded.get_submodule(name).state_dict()[key], value)
    assert_close(loaded(pixels).pooler_output, expected, "rowwise")
