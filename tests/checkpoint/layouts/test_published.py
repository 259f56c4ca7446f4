"""The variants that published FP8 checkpoints come in."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from fp8train import checkpoint
from fp8train.checkpoint.importing import import_checkpoint
from fp8train.checkpoint.sources import open_source
from tests.checkpoint.layouts.test_foreign import (
    DEEPSEEK,
    codes,
    grouped,
    imported,
    write,
    write_with_compressed_tensors,
)
from tests.support import assert_same_bits, assert_same_state

FP8 = {"quant_method": "fp8"}


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


def spread(scales, block, shape):
    """Each element's scale."""
    whole = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return whole[..., : shape[-2], : shape[-1]]


def set_status(folder, status):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["quantization_status"] = status
    (folder / "config.json").write_text(json.dumps(config))


def test_the_weights_say_whether_they_are_compressed_and_not_the_status(tmp_path):
    write_with_compressed_tensors("FP8", packed := tmp_path / "packed")
    plain = write_with_compressed_tensors("FP8", whole := tmp_path / "whole", compress=False)
    del plain["lm_head.weight"]
    expected = checkpoint.load_dequantized(packed)
    for status in ("initialized", "calibration", "frozen", "decompressed"):
        for folder in (packed, whole):
            set_status(folder, status)
        assert_same_state(checkpoint.load_dequantized(packed), expected)
        with pytest.warns(UserWarning, match="left out, since their weights were saved uncompr"):
            loaded = checkpoint.load_dequantized(whole)
        assert_same_state(dict(sorted(loaded.items())), dict(sorted(plain.items())))
    for status, message in (("compressed", "must be a matrix in the"), ("new", "status is 'new'")):
        set_status(whole, status)
        with pytest.raises(ValueError, match=message):
            checkpoint.load_dequantized(whole)


def test_fp8_values_that_were_cast_up_without_their_scale_are_refused(tmp_path):
    tensors = {"fc.weight": codes(8, 64).bfloat16(), "fc.weight_scale": torch.tensor([0.01])}
    config = {**grouped(strategy="tensor"), "quantization_status": "frozen"}
    with pytest.raises(ValueError, match=r"'fc\.weight' is torch\.bfloat16, but holds unscaled"):
        checkpoint.load_dequantized(write(tmp_path, tensors, config))


@pytest.mark.parametrize(
    ("config", "name", "shape"),
    [
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "weight_scale", (8, 1)),
        (DEEPSEEK, "scale", (1, 1)),
        (DEEPSEEK, "qscale_weight", (1, 1)),
        (DEEPSEEK, "weight_scale", (8, 1)),
        (FP8, "weight_scale", (8, 1)),
        (quark(dtype="fp8_e4m3", qscheme="per_tensor"), "weight_scale", ()),
        (quark(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=0), "weight_scale", (8,)),
        ({**grouped(), "quantization_config": grouped(strategy="tensor")}, "weight_scale", (1,)),
    ],
)
def test_more_ways_to_store_a_scale(config, name, shape, tmp_path):
    scales = torch.rand(shape) + 0.5
    tensors = {"fc.weight": codes(8, 64), f"fc.{name}": scales}
    weight = imported(write(tmp_path / "in", tensors, config), tmp_path)
    assert_same_bits(weight, tensors["fc.weight"].float() * scales.view(-1, 1))


@pytest.mark.parametrize(
    ("config", "extra", "message"),
    [
        ({"quant_method": "fbgemm_fp8"}, ["fc.input_scale_ub"], "1 bounds on input scales"),
        ({"quant_method": "fbgemm_fp8"}, ["fc.activation_scale_ub"], "1 bounds on input scales"),
        (FP8, ["fc.output_scale"], "1 attention and KV-cache scales"),
        (FP8, ["fc.k_scale", "fc.k_bias", "fc.k_zero_point"], "3 attention and KV-cache scales"),
    ],
)
def test_what_only_a_server_uses_is_left_out_aloud(config, extra, message, tmp_path):
    tensors = {"fc.weight": codes(8, 8), "fc.weight_scale": torch.ones(8, 1)}
    tensors |= {name: torch.ones(1) for name in (*extra, "norm.scale", "attention.v_bias")}
    with pytest.warns(UserWarning, match=message):
        loaded = checkpoint.load_dequantized(write(tmp_path, tensors, config))
    assert loaded.keys() == {"fc.weight", "norm.scale", "attention.v_bias"}


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}},
        {"quant_method": "compressed-tensors", "config_groups": {"attention": {"weights": None}}},
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
)
def test_a_folder_that_quantizes_only_its_kv_cache(config, tmp_path):
    tensors = {"fc.weight": torch.randn(8, 8), "k_scale": torch.ones(1)}
    with pytest.warns(UserWarning, match="KV-cache"):
        loaded = checkpoint.load_dequantized(write(tmp_path, tensors, config))
    assert_same_state(loaded, {"fc.weight": tensors["fc.weight"]})


@pytest.mark.filterwarnings("ignore:.*read dequantized")
@given(
    block=st.tuples(*[st.sampled_from([1, 32, 48, 64, 128, 256])] * 2),
    shape=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    leading=st.sampled_from([(), (1,), (3,)]),
    exponents=st.booleans(),
)
def test_any_block_size_gives_the_data_times_its_scales(
    tmp_path_factory, block, shape, leading, exponents
):
    data = torch.randn(*leading, *shape).to(torch.float8_e4m3fn)
    grid = (*leading, *(-(-size // step) for size, step in zip(shape, block, strict=True)))
    stored = torch.randint(120, 130, grid, dtype=torch.uint8) if exponents else torch.rand(grid)
    scales = (stored - 127.0).exp2() if exponents else stored
    tensors = {"fc.weight": data, "fc.weight_scale_inv": stored}
    source = write(tmp_path_factory.mktemp("in"), tensors, {**FP8, "weight_block_size": block})
    loaded = checkpoint.load_dequantized(source)["fc.weight"]
    assert torch.equal(loaded.float(), data.float() * spread(scales, block, shape))


@pytest.mark.parametrize(
    ("config", "block", "dtype", "scheme"),
    [
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, (1, 32), torch.uint8, "mxfp8"),
        ({**FP8, "weight_block_size": [32, 32]}, (32, 32), torch.uint8, "mxfp8"),
        ({**FP8, "weight_block_size": [256, 128]}, (256, 128), torch.float32, "block"),
        (FP8, (128, 128), torch.float32, "block"),
    ],
)
def test_coarser_blocks_keep_their_bytes(config, block, dtype, scheme, tmp_path):
    scales = torch.randint(120, 130, (256 // block[0], 256 // block[1])).to(dtype)
    tensors = {"fc.weight": codes(256, 256), "fc.weight_scale_inv": scales}
    weight = imported(source := write(tmp_path / "in", tensors, config), tmp_path)
    factors = (scales - 127.0).exp2() if dtype == torch.uint8 else scales
    assert_same_bits(weight, tensors["fc.weight"].float() * spread(factors, block, (256, 256)))
    assert open_source(source).layers["fc.weight"].record.scheme.kind == scheme
    assert_same_bits(load_file(tmp_path / "native.safetensors")["fc.weight"], tensors["fc.weight"])


def test_groups_of_32_with_float_scales_are_not_taken_for_mxfp8(tmp_path):
    data, scales = codes(8, 64), torch.rand(8, 2)
    tensors = {"fc.weight": data, "fc.weight_scale": scales}
    group = {"strategy": "group", "group_size": 32}
    with pytest.warns(UserWarning, match="read dequantized"):
        loaded = checkpoint.load_dequantized(write(tmp_path / "in", tensors, grouped(**group)))
    assert_same_bits(loaded["fc.weight"], data.float() * spread(scales, (1, 32), (8, 64)))
    source = write(tmp_path / "mx", tensors, grouped(**group, scale_dtype="torch.uint8"))
    with pytest.raises(ValueError, match=r"must be torch\.uint8"):
        checkpoint.load_dequantized(source)


def test_weights_that_fit_no_scheme_are_dequantized_as_transformers_does(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    pairs = {
        "fine": (codes(128, 128), torch.rand(2, 2)),
        "table": (codes(16, 8), torch.rand(1)),
        "fp4": (torch.randint(-128, 128, (8, 32)).char(), torch.randint(120, 130, (8, 2)).byte()),
    }
    tensors = {f"{name}.weight": data for name, (data, _) in pairs.items()}
    tensors |= {f"{name}.weight_scale_inv": scales for name, (_, scales) in pairs.items()}
    config = {**FP8, "weight_block_size": [64, 64], "modules_to_convert": ["table"]}
    source = write(tmp_path / "in", tensors, config)
    with pytest.warns(UserWarning, match="3 weights, such as .* are read dequantized"):
        loaded = checkpoint.load_dequantized(source)
        import_checkpoint(source, tmp_path / "wide", dequantize=True)
        with pytest.raises(ValueError, match="native file holds; pass --dequantize"):
            import_checkpoint(source, tmp_path / "native.safetensors")
    wide = load_file(tmp_path / "wide" / "model.safetensors")
    for name, pair in pairs.items():
        expected = Fp8Dequantize(None)._dequantize_one(*pair, torch.float32)
        assert torch.equal(loaded[f"{name}.weight"].float(), expected)
        assert_same_bits(wide[f"{name}.weight"], expected.bfloat16())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (quark(dtype="int8", qscheme="per_tensor"), "quant_config is .*int8"),
        (quark(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=1), "quant_config is"),
        ({**quark(), "algo_config": [{"name": "rotation"}]}, "algo_config is"),
        ({"quant_method": "fbgemm_fp8"}, r"must be torch\.float32 \[8, 1\]"),
    ],
)
def test_other_schemes_of_these_formats_are_refused(config, message, tmp_path):
    tensors = {"fc.weight": codes(8, 8), "fc.weight_scale": torch.ones(1)}
    with pytest.raises(ValueError, match=message):
        checkpoint.load_dequantized(write(tmp_path, tensors, config))


def comfyui_file(folder, stored, listed):
    """The second layer is MXFP8, so a description that reaches the wrong layer does not fit."""
    tensors = {}
    for prefix in stored:
        tensors |= {f"{prefix}{name}.weight": codes(8, 32) for name in ("a.0", "b.0")}
        tensors[f"{prefix}a.0.weight_scale"] = torch.tensor(0.5)
        tensors[f"{prefix}b.0.weight_scale"] = torch.full((128, 4), 126, dtype=torch.uint8)
    layers = {f"{listed}a.0": {"format": "float8_e4m3fn"}, f"{listed}b.0": {"format": "mxfp8"}}
    header = {"_quantization_metadata": json.dumps({"layers": layers})}
    return write(folder, tensors, metadata=header) / "model.safetensors", tensors


@pytest.mark.parametrize("listed", ["", "model.diffusion_model.", "transformer."])
@pytest.mark.parametrize("stored", ["", "model.diffusion_model.", "diffusion_model."])
def test_a_comfyui_header_may_have_another_prefix_than_the_tensors(stored, listed, tmp_path):
    file, tensors = comfyui_file(tmp_path, [stored], listed)
    expected = {k: v.float() / 2 for k, v in tensors.items() if k.endswith(".weight")}
    assert_same_state(checkpoint.load_dequantized(file), expected)


def test_a_comfyui_header_that_fits_two_prefixes_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"under both 'ema\.' and 'model\.'"):
        checkpoint.load_dequantized(comfyui_file(tmp_path, ["model.", "ema."], "")[0])
