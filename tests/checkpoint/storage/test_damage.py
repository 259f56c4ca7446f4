"""Each kind of bad native file: one error with the file and tensor, and an untouched model."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from fp8train import checkpoint
from tests.checkpoint.helpers import mlp, rewrite, snapshot, trained
from tests.support import assert_same_state


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.fp8.safetensors"
    checkpoint.save(trained("mxfp8"), path)
    return path


def assert_refused(path, message, model=None, error=ValueError):
    model = mlp() if model is None else model
    before, kinds = snapshot(model), [type(module) for module in model.modules()]
    for frozen in (False, True):
        with pytest.raises(error, match=message) as caught:
            checkpoint.load(model, path, frozen=frozen)
        assert "model.fp8" in str(caught.value)
        assert_same_state(snapshot(model), before)
        assert [type(module) for module in model.modules()] == kinds


def test_a_file_that_safetensors_rewrote_still_opens(path):
    expected = checkpoint.load_dequantized(path)
    rewrite(path, lambda tensors, header: None)
    assert_same_state(checkpoint.load_dequantized(path), expected)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (0, "not a safetensors file"),
        (5, "not a safetensors file"),
        (100, "truncated within its header"),
        (-1, r"tensor '2\.weight_scale' ends at byte \d+, but the file has \d+: it is truncated"),
    ],
)
def test_a_truncated_file(size, message, path):
    path.write_bytes(path.read_bytes()[:size])
    assert_refused(path, message)


def test_a_flipped_bit_in_the_last_tensor(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    assert_refused(path, r"tensor '2\.weight_scale' is damaged: its checksum")


def test_no_flipped_bit_anywhere_gives_other_values_or_another_error(path):
    checkpoint.save(trained("nvfp4", nn.Sequential(nn.Linear(5, 2))), path)
    good, expected = path.read_bytes(), checkpoint.load_dequantized(path)
    harmless = 0
    for position in range(len(good)):
        data = bytearray(good)
        data[position] ^= 1 << position % 8
        path.write_bytes(data)
        try:
            assert_same_state(checkpoint.load_dequantized(path), expected)
            harmless += 1
        except ValueError as error:
            assert path.name in str(error)
    assert harmless <= len('"format":"pt"')


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t, h: t.pop("2.weight_scale"), r"tensor '2\.weight_scale' is missing"),
        (
            lambda t, h: t.update({"2.weight_scale": t["2.weight_scale"].t().contiguous()}),
            r"'2\.weight_scale' must be torch\.uint8 \[35, 5\], got torch\.uint8 \[5, 35\]",
        ),
        (lambda t, h: t.update(extra=torch.ones(1)), "'extra' has no checksum"),
        (lambda t, h: h.update(version=3), "format version 3, .* reads up to 2; upgrade"),
        (
            lambda t, h: h["layers"]["2"].update(scheme="int3"),
            r"'2\.weight' has the unknown scheme 'int3'.* tensor, row, block, mxfp8, nvfp4",
        ),
        (lambda t, h: h["layers"]["2"].update(transposed=True), "header fails its checksum"),
    ],
)
def test_an_edited_file(edit, message, path):
    rewrite(path, edit)
    assert_refused(path, message)


def test_faults_of_a_sharded_file(path):
    checkpoint.save(trained("mxfp8"), path, shard_size=6000)
    index = Path(f"{path}.index.json")
    weight_map = json.loads(index.read_text())["weight_map"]
    last = weight_map["2.weight"]
    for outside in (f"../{path.parent.name}/{last}", str(path.parent / last), "..\\x", "s3://x/y"):
        index.write_text(json.dumps({"weight_map": {**weight_map, "2.weight": outside}}))
        assert_refused(path, r"tensor '2\.weight' points outside the folder")
    index.write_text(json.dumps({"weight_map": {k: v for k, v in weight_map.items() if v != last}}))
    assert_refused(path, "it has 2 of 3 shards")
    assert_refused(path.parent / last, "it has 1 of 3 shards")
    index.write_text(json.dumps({"weight_map": weight_map}))
    (path.parent / last).unlink()
    assert_refused(path, f"the shard '{last}' with tensor '.*' is missing")
    index.write_text("[")
    assert_refused(path, "not valid JSON")
    index.unlink()
    assert_refused(path, "does not exist", error=FileNotFoundError)


def test_a_model_that_does_not_fit(path):
    assert_refused(path, r"'2\.weight' has shape \[35, 131\], .* \[36, 131\]", mlp((141, 131, 36)))
    assert_refused(path, r"'2\.(weight|bias)' has no place in the model", mlp()[:2])
    assert_refused(path, r"'3\.weight' is not in the file", nn.Sequential(*mlp(), nn.LayerNorm(35)))
    checkpoint.save(nn.ModuleDict({"teacher": mlp(), "student": trained("current")}), path)
    assert_refused(path, "more than one model that fits")


def test_a_flipped_bit_in_a_pickled_checkpoint_is_found(tmp_path):
    torch.save({"state_dict": {"weight": torch.ones(64, 64)}}, file := tmp_path / "a.ckpt")
    assert checkpoint.load_dequantized(file)["weight"].sum() == 64 * 64
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.ckpt is truncated or damaged: Bad CRC-32 .*data/0"):
        checkpoint.load_dequantized(file)
