import copy
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from fp8train import Fp8Linear, checkpoint, convert, fp8_state_dict, quantize
from fp8train.checkpoint.storage import paths
from fp8train.kernels import reference
from fp8train.recipes import DelayedScaling
from tests.checkpoint.helpers import (
    SCHEMES,
    mlp,
    open_file,
    read_by_the_manual,
    snapshot,
    step,
    trained,
)
from tests.support import RECIPES, assert_close, assert_same_bits, assert_same_state, raw

FIXTURES = Path(__file__).parents[1] / "version_1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fp8.safetensors"


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_file_decodes_by_the_manual_to_what_the_layers_use(recipe, path):
    model = trained(recipe)
    checkpoint.save(model, path)
    loaded = checkpoint.load_dequantized(path)
    assert loaded.keys() == model.state_dict().keys()
    decoded = read_by_the_manual(path)
    assert decoded.keys() == {"0.weight", "2.weight"}
    for key, value in model.state_dict().items():
        if key in decoded:
            assert_same_bits(decoded[key], quantize(value, recipe).dequantize())
            assert_close(decoded[key], value, recipe)
        assert_same_bits(loaded[key], decoded.get(key, value))


def test_the_checksums_are_those_of_the_manual(path):
    checkpoint.save(trained("mxfp8"), path)
    tensors, header = open_file(path)
    crcs = {name: f"{zlib.crc32(raw(tensor).numpy()):08x}" for name, tensor in tensors.items()}
    assert (header["version"], header["checksums"]) == (1, crcs)
    data = path.read_bytes()
    table = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    assert table.pop("__metadata__")["format"] == "pt"
    stated = header.pop("header_checksum")
    table = {name: [entry["dtype"], entry["shape"]] for name, entry in table.items()}
    text = json.dumps([header, table], sort_keys=True, separators=(",", ":"))
    assert stated == f"{zlib.crc32(text.encode()):08x}"


@given(st.sampled_from(RECIPES), st.integers(1, 200), st.integers(1, 200))
def test_any_shape_comes_back(recipe, rows, cols):
    layer = Fp8Linear(cols, rows, recipe=recipe)
    checkpoint.save(layer, "memory://shapes/layer.safetensors")
    loaded = checkpoint.load_dequantized("memory://shapes/layer.safetensors")
    assert_same_bits(loaded["weight"], quantize(layer.weight, recipe).dequantize())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_version_1_files_still_open(scheme):
    """These files are never written again: every release must read them as they are."""
    file = FIXTURES / f"{scheme}.safetensors"
    loaded, decoded = checkpoint.load_dequantized(file), read_by_the_manual(file)
    weight = torch.arange(6 * 40.0).view(6, 40).sin()
    assert open_file(file)[1]["layers"]["0"]["scheme"] == scheme
    assert_same_bits(loaded["0.weight"], decoded["0.weight"])
    assert_close(loaded["0.weight"], weight, SCHEMES[scheme])
    model, x = nn.Sequential(nn.Linear(40, 6)), torch.eye(40)
    checkpoint.load(model, file, frozen=True)
    assert_close(model(x), weight.t() + torch.arange(6.0) / 8, SCHEMES[scheme])


def test_the_input_scale_covers_the_history_with_its_margin(path):
    layer = Fp8Linear(4, 4, recipe=DelayedScaling(margin=2, amax_rule=lambda history: history[0]))
    checkpoint.save(layer, path)
    assert "input_scale" not in open_file(path)[0]
    for amax in (7.0, 1.0):
        step(layer, layer(torch.full((2, 4), amax)).sum())
    checkpoint.save(layer, path)
    tensors, header = open_file(path)
    assert tensors["input_scale"].tolist() == [7 * 4 / 448]
    assert header["layers"][""]["recipe"]["amax_rule"].endswith("<lambda>")
    checkpoint.load(nn.Linear(4, 4), path, frozen=True)


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_saving_never_changes_training(recipe, path):
    model = mlp()
    spectral_norm(model[2])
    model, x = trained(recipe, model), torch.randn(4, 141)
    twin, random = copy.deepcopy(model), torch.get_rng_state()
    checkpoint.save(model, path)
    assert torch.equal(random, torch.get_rng_state())
    for each in (model, twin):
        step(each, each(x).square().mean())
    assert_same_state(snapshot(model), snapshot(twin))
    assert_same_state(fp8_state_dict(model), fp8_state_dict(twin))


def test_all_scales_are_converted_in_one_call(path, monkeypatch):
    calls = []
    for name in ("swizzle", "unswizzle"):

        def counted(tensors, *rest, name=name, original=getattr(reference, name)):  # noqa: B008
            calls.append((name, len(tensors)))
            return original(tensors, *rest)

        monkeypatch.setattr(reference, name, counted)
    model = mlp()
    convert(model, "mxfp8", overrides={"2": "nvfp4"})
    checkpoint.save(model, path)
    checkpoint.load(mlp(), path, frozen=True)
    assert calls == [("unswizzle", 2), ("swizzle", 2)]


def test_other_tensors_keep_their_names_dtypes_and_ties(path):
    model = nn.ModuleDict({"embed": nn.Embedding(9, 8), "fc": nn.Linear(8, 8)})
    model["lm_head"] = nn.Linear(8, 9, bias=False)
    model["lm_head"].weight, model["again"] = model["embed"].weight, model["fc"]
    odd = [torch.tensor(3), torch.rand(3, 5).t().half(), torch.empty(0, 2), torch.rand(7) > 0.5]
    odd += [torch.rand(1).expand(4), torch.rand(8)[::2].double(), torch.rand(4, 4)[:1, 1]]
    for number, tensor in enumerate(odd):
        model.register_buffer(f"odd{number}", tensor)
    convert(model)
    checkpoint.save(model, path)
    tensors, header = open_file(path)
    assert header["tied"] == {
        "lm_head.weight": "embed.weight",
        "again.weight": "fc.weight",
        "again.bias": "fc.bias",
    }
    loaded = checkpoint.load_dequantized(path, torch.bfloat16)
    assert loaded["lm_head.weight"] is loaded["embed.weight"]
    assert loaded["again.weight"].dtype == torch.bfloat16
    for number, tensor in enumerate(odd):
        assert_same_bits(tensors[f"odd{number}"], tensor)
        assert_same_bits(loaded[f"odd{number}"], tensor)


def test_a_compiled_model_saves_the_same_file(path, tmp_path):
    model = trained("current")
    checkpoint.save(model, path)
    checkpoint.save(torch.compile(model, backend="eager"), tmp_path / "other")
    assert path.read_bytes() == (tmp_path / "other").read_bytes()


@pytest.mark.parametrize("remote", [False, True])
def test_shards_replace_each_other_and_leave_nothing(remote, tmp_path):
    folder = f"memory://{tmp_path.name}" if remote else str(tmp_path / "a [b]::c")
    path, model = f"{folder}/m.safetensors", trained("mxfp8")
    checkpoint.save(model, f"{folder}/m-v1.safetensors")
    expected = checkpoint.load_dequantized(f"{folder}/m-v1.safetensors")
    for shard_size, count in ((10**6, 1), (6000, 4), (20_000, 3), (10**6, 1), (6000, 4)):
        checkpoint.save(model, path, shard_size=shard_size)
        assert len(paths.Location.of(folder).names()) == count + 1
        assert_same_state(checkpoint.load_dequantized(path), expected)
    assert_same_state(checkpoint.load_dequantized(f"{path}.index.json"), expected)
    paths.remove(path)
    assert paths.Location.of(folder).names() == ["m-v1.safetensors"]


def test_the_index_is_the_usual_one(path):
    checkpoint.save(trained("nvfp4"), path, shard_size=6000)
    index = json.loads(Path(f"{path}.index.json").read_text())
    shards = {name: open_file(path.parent / name)[0] for name in set(index["weight_map"].values())}
    assert index["weight_map"] == {key: name for name in shards for key in shards[name]}
    sizes = [tensor.nbytes for shard in shards.values() for tensor in shard.values()]
    assert index["metadata"]["total_size"] == sum(sizes)


def test_the_file_is_synced_and_follows_the_umask(path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.fstat(fd).st_ino), fsync(fd)))
    previous = os.umask(0o027)
    try:
        checkpoint.save(trained("current"), path)
    finally:
        os.umask(previous)
    assert path.stat().st_mode & 0o777 == 0o640
    assert synced == [path.stat().st_ino, path.parent.stat().st_ino]


@pytest.mark.parametrize("shard_size", [10**6, 6000])
def test_a_full_disk_leaves_the_previous_file(shard_size, path, monkeypatch):
    checkpoint.save(trained("current"), path, shard_size=shard_size)
    before, calls = {file: file.read_bytes() for file in path.parent.iterdir()}, []

    def full(fd):
        calls.append(fd)
        if len(calls) == len(before):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model\.fp8"):
        checkpoint.save(trained("current"), path, shard_size=shard_size)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


_KILLED = """
import os, signal, sys
from fp8train import checkpoint
from tests.checkpoint.helpers import mlp
assert "lightning" not in sys.modules
for shard_size, call, count in ((10**6, "fsync", 1), (6000, "replace", 3), (6000, "fsync", 2)):
    if (child := os.fork()) == 0:
        calls, original = [], getattr(os, call)
        def die(*args):
            calls.append(args)
            if len(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            original(*args)
        setattr(os, call, die)
        checkpoint.save(mlp(), sys.argv[1], shard_size=shard_size)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_leaves_the_previous_file_and_the_next_save_sweeps_up(path):
    model = trained("current")
    checkpoint.save(model, path, shard_size=6000)
    expected, before = checkpoint.load_dequantized(path), sorted(os.listdir(path.parent))
    subprocess.run([sys.executable, "-c", _KILLED, path], check=True, cwd=FIXTURES.parents[2])
    assert any(name.endswith(".tmp") for name in os.listdir(path.parent))
    assert_same_state(checkpoint.load_dequantized(path), expected)
    checkpoint.save(model, path.with_name("next.safetensors"))
    assert not any(name.startswith(".") for name in os.listdir(path.parent))
    checkpoint.save(model, path, shard_size=6000)
    assert sorted(os.listdir(path.parent)) == [*before, "next.safetensors"]


def test_a_save_does_not_sweep_up_another_that_is_under_way(path):
    with paths.staged(paths.Location.of(path.parent), []) as put:
        put("slow", [b"data"])
        checkpoint.save(trained("current"), path)
    assert sorted(os.listdir(path.parent)) == [path.name, "slow"]


def test_what_cannot_be_saved_is_named(path):
    with pytest.raises(ValueError, match=r"'0\.weight' is on the meta device"):
        checkpoint.save(mlp().to("meta"), path)
    model = trained("current")
    with pytest.raises(IsADirectoryError, match="name a file"):
        checkpoint.save(model, path.parent)
    with pytest.raises(ValueError, match="shard_size must be"):
        checkpoint.save(model, path, shard_size="2GB")
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        checkpoint.save(model.state_dict(), path)
    model[0].register_buffer("weight_scale", torch.ones(1))
    with pytest.raises(ValueError, match=r"'0\.weight_scale' has the name of"):
        checkpoint.save(model, path)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("order", [("m", "m.safetensors"), ("m.safetensors", "m")])
def test_files_whose_names_differ_by_the_suffix_keep_their_own_shards(order, tmp_path):
    models = {name: trained("rowwise") for name in order}
    for name, model in models.items():
        checkpoint.save(model, tmp_path / name, shard_size=6000)
    for name, model in models.items():
        assert_same_bits(checkpoint.load_dequantized(tmp_path / name)["0.bias"], model[0].bias)
