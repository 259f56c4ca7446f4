"""Our writer against the safetensors package, and the dtypes that only pass through."""

import json
import os
import tempfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from fp8train import checkpoint
from fp8train.checkpoint.sources import open_source
from fp8train.checkpoint.storage.paths import Location
from fp8train.checkpoint.training import training_state
from tests.checkpoint.helpers import mlp, snapshot, trained
from tests.support import assert_same_state

F4 = torch.float4_e2m1fn_x2
DTYPES = [F4, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.uint16]


def holding(tensor):
    module = nn.Module()
    module.register_buffer("codes", tensor)
    return module


def codes(dtype):
    return torch.arange(24, dtype=torch.uint8).view(3, 8).view(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_of_the_package_passes_through(dtype, tmp_path):
    tensor, remote = codes(dtype), f"memory:/{tmp_path}/ours"
    for path in (tmp_path / "ours", remote):
        checkpoint.save(holding(tensor), path)
    save_file({"codes": tensor}, tmp_path / "theirs")
    training_state.write({"codes": tensor}, state := Location.of(tmp_path / "state"))
    found = [load_file(tmp_path / "ours"), training_state.read(state)]
    for path in (tmp_path / "ours", tmp_path / "theirs", remote):
        checkpoint.load(model := holding(torch.empty_like(tensor)), path)
        found += [checkpoint.load_dequantized(path), model.state_dict()]
    for each in found:
        assert (each["codes"].dtype, each["codes"].shape) == (dtype, tensor.shape)
        assert torch.equal(each["codes"].view(torch.uint8), tensor.view(torch.uint8))


def test_f4_is_refused_where_it_would_need_a_cast_or_a_dimension(tmp_path):
    checkpoint.save(holding(codes(F4)), tmp_path / "m")
    with pytest.raises(ValueError, match=r"m: tensor 'codes' cannot be cast to torch\.float32"):
        checkpoint.load(holding(torch.zeros(3, 8)), tmp_path / "m")
    with pytest.raises(ValueError, match="'codes' is a scalar of"):
        checkpoint.save(holding(codes(F4)[0, 0]), tmp_path / "m")


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_a_quantized_folders_weight_without_a_scale_is_refused(dtype, tmp_path):
    save_file({"fc.weight": codes(dtype)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(ValueError, match=r"'fc\.weight' is .* but its scale is missing"):
        checkpoint.load_dequantized(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "shape", "span", "message"),
    [
        ("F6_E2M3", [4], [0, 3], r"tensor 'a' is F6_E2M3 \[4\], which torch lacks"),
        ("F4", [2, 3], [0, 3], r"tensor 'a' is F4 \[2, 3\], which torch lacks"),
        ("U7", [3], [0, 3], "unknown variant `U7`"),
        ("U8", [2], [1, 3], "invalid offset for tensor `a`"),
        ("U8", [2], [0, 2], "has 1 bytes after its last tensor"),
        ("U8", [3], None, "cannot be read"),
    ],
)
def test_a_bad_entry_is_named_with_its_file(dtype, shape, span, message, tmp_path):
    header = json.dumps({"a": {"dtype": dtype, "shape": shape, "data_offsets": span}}).encode()
    file = Location.of(f"memory:/{tmp_path}/bad")
    file.fs.pipe(file.path, len(header).to_bytes(8, "little") + header + b"abc")
    with pytest.raises(ValueError, match=f"^{file}.*{message}"):
        checkpoint.load_dequantized(file)


def test_a_remote_file_leaves_no_copy_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("fp8train.checkpoint.storage.paths._CHUNK", 1000)
    model, file = mlp(), Location.of(f"memory:/{tmp_path}/m")
    with file.fs.open(f"{file.path}.ckpt", "wb") as stream:
        torch.save(model.state_dict(), stream)
    checkpoint.save(model, file, shard_size=6000)
    for path in (file, f"{file}.ckpt"):
        assert_same_state(checkpoint.load_dequantized(path), snapshot(model))
    assert not os.listdir(tmp_path)


def test_tensors_are_read_to_the_cpu_whatever_the_default_device(tmp_path):
    checkpoint.save(holding(torch.empty(0, 2)), tmp_path / "m")
    with torch.device("meta"):
        assert checkpoint.load_dequantized(tmp_path / "m")["codes"].is_cpu


def test_a_file_that_is_truncated_while_open_gives_an_error(tmp_path):
    checkpoint.save(trained("rowwise"), path := tmp_path / "m")
    contents = open_source(path)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ValueError, match=r"m: tensor '2\.weight' cannot be read"):
        contents.verify()


def test_a_key_that_is_not_utf_8_names_a_tensor(tmp_path):
    """ModelCheckpoint keeps its scores by path."""
    scores, file = {"run\udcff/a.ckpt": torch.ones(1)}, Location.of(tmp_path / "m")
    training_state.write(scores, file)
    assert training_state.read(file) == scores
