"""Other libraries' files, written by those libraries where they run here, or else by hand."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fp8train import checkpoint
from fp8train.checkpoint.importing import import_checkpoint
from tests.checkpoint.helpers import decode_layer, llama, open_file, tokens
from tests.support import assert_close, assert_same_bits, assert_same_state

E4M3 = torch.float8_e4m3fn


def write_with_compressed_tensors(preset, folder, compress=True):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = llama().bfloat16()
    plain = {key: value.clone() for key, value in model.state_dict().items()}
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if (scheme := getattr(layer, "quantization_scheme", None)) is not None:
            rows, cols = (*layer.weight_scale.shape, 1)[:2]
            blocks = layer.weight.detach().unflatten(0, (rows, -1)).unflatten(2, (cols, -1))
            amax, gain = blocks.abs().amax((1, 3)), None
            if hasattr(layer, "weight_global_scale"):
                gain = generate_gparam(-amax.max(), amax.max())
                layer.weight_global_scale.data.copy_(gain)
            scales = calculate_qparams(-amax, amax, scheme.weights, global_scale=gain)[0]
            layer.weight_scale.data.copy_(scales.view(layer.weight_scale.shape))
            for name in ("input_scale", "input_global_scale"):
                if hasattr(layer, name):
                    getattr(layer, name).data.fill_(0.25)
    compressor = ModelCompressor.from_pretrained_model(model)
    if compress:
        compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size=60_000)
    compressor.update_config(folder)
    return plain


@pytest.mark.parametrize(
    ("preset", "scheme"),
    [
        ("FP8", "tensor"),
        ("FP8_DYNAMIC", "row"),
        ("FP8_BLOCK", "block"),
        ("MXFP8", "mxfp8"),
        ("NVFP4", "nvfp4"),
    ],
)
def test_files_written_by_compressed_tensors(preset, scheme, tmp_path):
    source, file = tmp_path / "in", tmp_path / "m.safetensors"
    plain = write_with_compressed_tensors(preset, source)
    theirs = {
        k: v for shard in source.glob("*.safetensors") for k, v in open_file(shard)[0].items()
    }
    assert import_checkpoint(source, file).format == "compressed-tensors"
    (ours, header), loaded = open_file(file), checkpoint.load_dequantized(source)
    assert ours.keys() == theirs.keys() and len(header["layers"]) == 7
    for key, tensor in theirs.items():
        widened = key.endswith("_scale") and tensor.dtype == torch.bfloat16
        assert_same_bits(ours[key], tensor.float() if widened else tensor)
    for name, layer in header["layers"].items():
        assert_same_bits(
            loaded[f"{name}.weight"], decode_layer(theirs, name, scheme, layer["shape"])
        )
        assert_close(loaded[f"{name}.weight"], plain[f"{name}.weight"], scheme)
    (original := llama()).load_state_dict(plain)
    checkpoint.load(frozen := llama(), source, frozen=True)
    assert_close(frozen(tokens()).logits, original(tokens()).logits, scheme)

    import_checkpoint(source, tmp_path / "wide", dequantize=True)
    wide, info = type(original).from_pretrained(tmp_path / "wide", output_loading_info=True)
    assert not any(info.values()) and not hasattr(wide.config, "quantization_config")
    for key, value in loaded.items():
        assert torch.equal(wide.state_dict()[key], value.to(wide.dtype))


def write(folder, tensors, config=None, metadata=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def codes(rows, cols, dtype=E4M3):
    return (100 * torch.randn(rows, cols)).clamp(-448, 448).to(dtype)


def imported(source, tmp_path):
    """The source's values, once its native copy is seen to give the same, frozen or not."""
    file, again = tmp_path / "native.safetensors", tmp_path / "again.safetensors"
    import_checkpoint(source, file)
    loaded = checkpoint.load_dequantized(source)
    assert_same_state(checkpoint.load_dequantized(file), loaded)
    weight = loaded["fc.weight"]
    model = nn.ModuleDict({"fc": nn.Linear(*weight.shape[::-1], bias=False)})
    checkpoint.load(model, source, frozen=True)
    assert_close(model["fc"](torch.eye(weight.shape[1])), weight.t(), "fp8")
    checkpoint.save(model, again)
    assert again.read_bytes() == file.read_bytes()
    return weight


DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_was_saved_again_reads_the_same(encoding, tmp_path):
    tensors = {"fc.weight": codes(130, 300), "fc.weight_scale_inv": torch.rand(2, 3) + 0.1}
    expected = imported(source := write(tmp_path / "in", tensors, DEEPSEEK), tmp_path)
    text = (source / "config.json").read_text().replace("128", "128.0")
    (source / "config.json").write_text(text, encoding)
    assert_same_bits(checkpoint.load_dequantized(source)["fc.weight"], expected)


def test_ragged_deepseek_blocks_match_torchs_reader(tmp_path):
    import torch.distributed.checkpoint as dcp

    tensors = {"fc.weight": codes(130, 300), "fc.weight_scale_inv": torch.rand(2, 3) + 0.1}
    source = write(tmp_path / "in", tensors, DEEPSEEK)
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    expected = {"fc.weight": torch.zeros(130, 300)}
    dcp.load(expected, storage_reader=dcp.QuantizedHuggingFaceStorageReader(source), no_dist=True)
    assert_same_bits(imported(source, tmp_path), expected["fc.weight"])


@pytest.mark.parametrize(
    ("config", "name", "scales", "factor"),
    [
        (DEEPSEEK, "weight_scale_inv", torch.tensor([[124]], dtype=torch.uint8), 1 / 8),
        (DEEPSEEK, "weight_scale_inv", torch.tensor([[4.0]]).to(torch.float8_e8m0fnu), 4),
        ({"quant_method": "fp8"}, "weight_scale_inv", torch.tensor(0.3), 0.3),
        ({"quant_method": "fp8"}, "weight_scale", torch.tensor(0.5).half(), 0.5),
        ({"quant_algo": "FP8"}, "weight_scale", torch.tensor(0.3), 0.3),
        ({"quant_algo": "FP8_PB_WO"}, "weight_scale", torch.full((1, 1, 1, 1), 3.0), 3),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "weight_scale", torch.full((8,), 3.0), 3),
        ({"quant_algo": "MXFP8"}, "weight_scale", torch.full((8, 2), 129, dtype=torch.uint8), 4),
    ],
)
def test_each_way_to_store_a_scale(config, name, scales, factor, tmp_path):
    tensors = {"fc.weight": codes(8, 64), f"fc.{name}": scales}
    source = write(tmp_path / "in", tensors, {"quant_method": "modelopt", **config})
    assert_same_bits(imported(source, tmp_path), tensors["fc.weight"].float() * factor)


def nvfp4_tensors():
    """ModelOpt's tensors, with a global scale that two reciprocals do not bring back."""
    factor = next(s for s in torch.rand(99) if 1 / (1 / s) != s)
    packed = torch.randint(256, (130, 40), dtype=torch.uint8)
    scales = (torch.rand(130, 5) + 1).to(E4M3)
    unit = {"fc.weight_packed": packed, "fc.weight_scale": scales}
    values = decode_layer(
        {**unit, "fc.weight_global_scale": torch.ones(1)}, "fc", "nvfp4", (130, 80)
    )
    tensors = {"fc.weight": packed, "fc.weight_scale": scales, "fc.weight_scale_2": factor.clone()}
    return {**tensors, "fc.input_scale": torch.tensor(0.3)}, values * factor


def test_modelopt_nvfp4_keeps_its_global_scale_and_agrees_with_the_converter(tmp_path):
    from compressed_tensors.entrypoints.convert import ModelOptNvfp4Converter

    tensors, expected = nvfp4_tensors()
    source = write(tmp_path / "in", tensors)
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_same_bits(imported(source, tmp_path), expected)
    converted = ModelOptNvfp4Converter(targets=["fc"]).process(dict(tensors))
    ours = open_file(tmp_path / "native.safetensors")[0]
    assert_same_state(
        ours, {key: value.reshape(ours[key].shape) for key, value in converted.items()}
    )


def described(format):
    return torch.tensor(list(json.dumps({"format": format}).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("in_header", [False, True])
def test_comfyui_nvfp4_is_unswizzled_and_its_nibbles_swapped(in_header, tmp_path):
    from torchao.prototype.mx_formats.utils import to_blocked

    tensors, expected = nvfp4_tensors()
    tensors["fc.weight"] = tensors["fc.weight"] % 16 * 16 + tensors["fc.weight"] // 16
    tensors["fc.weight_scale"] = to_blocked(tensors["fc.weight_scale"]).view(256, 8)
    header = {"_quantization_metadata": json.dumps({"layers": {"fc": {"format": "nvfp4"}}})}
    tensors |= {} if in_header else {"fc.comfy_quant": described("nvfp4")}
    source = write(tmp_path / "in", tensors, metadata=header if in_header else None)
    assert_same_bits(imported(source / "model.safetensors", tmp_path), expected)


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2])
@pytest.mark.parametrize("legacy", [False, True])
def test_comfyui_fp8(legacy, dtype, tmp_path):
    tensors, scale = {"fc.weight": codes(8, 20, dtype)}, torch.tensor(0.3)
    if legacy:
        tensors |= {"scaled_fp8": torch.empty(0, dtype=dtype), "fc.scale_weight": scale}
        tensors["fc.scale_input"] = torch.tensor(1.0)
    else:
        name = str(dtype).removeprefix("torch.")
        tensors |= {"fc.comfy_quant": described(name), "fc.weight_scale": scale}
    weight = imported(write(tmp_path / "in", tensors) / "model.safetensors", tmp_path)
    assert_same_bits(weight, tensors["fc.weight"].float() * scale)
    assert open_file(tmp_path / "native.safetensors")[0].keys() == {"fc.weight", "fc.weight_scale"}


def test_kv_cache_scales_are_left_out_aloud(tmp_path):
    one = torch.tensor(1.0)
    tensors = {"fc.weight": codes(8, 8), "fc.weight_scale": one, "fc.k_scale": one.clone()}
    with pytest.warns(UserWarning, match=r"KV-cache scales, such as 'fc\.k_scale', are left out"):
        loaded = checkpoint.load_dequantized(write(tmp_path, tensors, {"quant_method": "fp8"}))
    assert loaded.keys() == {"fc.weight"}


def grouped(**weights):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, **weights}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "others", "message"),
    [
        (None, {"fc.weight_scale": (1,)}, "is quantized, but no metadata says how"),
        (DEEPSEEK, {}, r"'fc\.weight' is torch\.float8_e4m3fn, but its scale is missing"),
        (DEEPSEEK, {"fc.weight_scale_inv": (2, 1)}, r"_inv' must be .*\[1, 2\] .* got .*\[2, 1\]"),
        (
            DEEPSEEK,
            {"fc.weight_scale_inv": (1, 2), "b.weight_scale_inv": (1,)},
            r"'b\.weight' is m",
        ),
        ({**DEEPSEEK, "weight_block_size": [0, 64]}, {}, r"weight_block_size is \[0, 64\]"),
        ({**DEEPSEEK, "weight_block_size": [1.5, 64]}, {}, r"weight_block_size is \[1.5, 64\]"),
        ({"quant_method": "gptq"}, {}, "unknown scheme: quant_method is 'gptq'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, {}, "quant_algo is 'W4A8_AWQ'"),
        (grouped(strategy="tensor", type="int"), {}, "unknown scheme: the weights of group_0"),
        (grouped(strategy="channel"), {"fc.weight_scale": (1,)}, r"must be .*\[8, 1\]"),
        (
            grouped(strategy="tensor"),
            {"fc.weight_scale": (1,), "fc.weight_zero_point": (1,)},
            "zero_point' belongs to a compressed-tensors scheme that fp8train does not read",
        ),
        ({**grouped(strategy="tensor"), "transform_config": {"a": 1}}, {}, "transform_config is"),
    ],
)
def test_what_would_be_read_wrongly_is_refused(config, others, message, tmp_path):
    tensors = {"fc.weight": codes(8, 200), **{k: torch.ones(shape) for k, shape in others.items()}}
    with pytest.raises(ValueError, match=message) as caught:
        import_checkpoint(write(tmp_path / "in", tensors, config), tmp_path / "out")
    assert str(tmp_path / "in") in str(caught.value) and not (tmp_path / "out").exists()
