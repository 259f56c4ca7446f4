"""Stacked weights in the native file, against dense layers and the safetensors package."""

import copy
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.nn.utils import parametrize

from fp8train import Fp8GroupedLinear, Fp8Linear, checkpoint, convert, quantize
from fp8train.checkpoint import saving
from fp8train.checkpoint.layouts import native
from fp8train.checkpoint.sources import open_source
from fp8train.checkpoint.storage.paths import Location
from tests.checkpoint.helpers import (
    decode_layer,
    largest_allocation,
    open_file,
    rewrite,
    snapshot,
    step,
    trained_experts,
)
from tests.experts_support import EXPERTS, experts_of
from tests.support import RECIPES, assert_close, assert_same_bits, assert_same_state

FIXTURE = Path(__file__).parents[1] / "version_2" / "stacks.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.safetensors"


def saved_alone(matrix, recipe, path, inputs=None):
    """The tensors of a dense layer with this weight, after a step on `inputs`."""
    layer = Fp8Linear(*matrix.shape[::-1], bias=False, recipe=recipe)
    if inputs is not None:
        step(layer, layer(inputs).sum())
    layer.weight.data = matrix.detach().contiguous()
    checkpoint.save(layer, path)
    return open_file(path)[0]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["swiglu", "gpt_oss", "ungated"])
def test_each_expert_is_stored_as_a_dense_layer_would_be(kind, recipe, path, tmp_path):
    convert(experts := experts_of(kind), recipe)
    checkpoint.save(experts, path)
    (tensors, header), loaded = open_file(path), checkpoint.load_dequantized(path)
    assert header["version"] == 2 and not header["layers"] and len(header["stacks"]) == 2
    for key, fields in header["stacks"].items():
        assert fields.get("transposed", False) == (kind == "gpt_oss")
        stacks = (getattr(experts, key), loaded.pop(key))
        masters, values = (one.mT if kind == "gpt_oss" else one for one in stacks)
        assert fields["shape"] == list(masters.shape)
        for index in (0, EXPERTS - 1):
            dense = saved_alone(masters[index], recipe, tmp_path / "dense")
            with safe_open(path, "pt") as file:
                own = {n: file.get_slice(n.replace("weight", key))[index] for n in dense}
            assert_same_state(own, dense)
            own = {f"e.{name}": tensor for name, tensor in own.items()}
            expected = decode_layer(own, "e", fields["scheme"], fields["shape"][1:])
            assert_same_bits(values[index], expected)
        for name in dense:
            del tensors[name.replace("weight", key)]
    rest = {k: v for k, v in experts.state_dict().items() if k not in header["stacks"]}
    assert_same_state(tensors, rest)
    assert_same_state(loaded, rest)


@pytest.mark.parametrize(
    ("recipe", "name"), [("delayed", "input_scale"), ("nvfp4", "input_global_scale")]
)
def test_static_scales_are_each_groups_own_and_an_idle_one_takes_the_widest(recipe, name, path):
    layer = Fp8GroupedLinear(4, 37, 9, recipe=recipe)
    rows = [torch.randn(6, 37) * size for size in (1, 50, 0.01)]
    step(layer, layer(torch.cat(rows), torch.tensor([6, 0, 6, 6])).sum())
    dense = [saved_alone(layer.weight[0], recipe, path, one)[name] for one in rows]
    checkpoint.save(layer, path)
    expected = torch.stack([dense[0], dense[1], dense[1], dense[2]])
    assert_same_bits(open_file(path)[0][f"weight_{name}"], expected)


def test_every_shard_has_the_version_and_only_stacks_raise_it(path):
    model = nn.ModuleList([Fp8Linear(40, 30), Fp8GroupedLinear(2, 40, 30)])
    for fields, version in (({}, 2), ({"high_precision": ["forward"]}, 1)):
        convert(model, overrides={"1": {"name": "delayed", **fields}})
        checkpoint.save(model, path, shard_size=1300)
        headers = [open_file(shard)[1] for shard in path.parent.glob("m-*")]
        assert len(headers) > 1 and {header["version"] for header in headers} == {version}
        assert any("stacks" in header for header in headers) == (version == 2)
    assert_same_bits(checkpoint.load_dequantized(path)["1.weight"], model[1].weight)


@pytest.mark.parametrize("recipe", ["nvfp4", {"name": "rowwise", "high_precision": ["forward"]}])
def test_a_stack_larger_than_a_shard_is_never_held_whole(recipe, path, tmp_path):
    layer = Fp8GroupedLinear(40, 64, 32, recipe=recipe)
    checkpoint.save(layer, tmp_path / "whole")
    largest = largest_allocation(lambda: checkpoint.save(layer, path, shard_size=4000))
    assert largest <= 2 * layer.weight[0].nbytes
    assert path.read_bytes() == (tmp_path / "whole").read_bytes()


def test_verifying_and_reading_one_expert_hold_no_more_than_it(path):
    checkpoint.save(layer := Fp8GroupedLinear(20, 256, 256), path)
    contents = open_source(path)
    stack = contents.entries["weight"]
    for call in (contents.verify, lambda: stack.read(7)):
        assert largest_allocation(call) == 256 * 256
    expected = quantize(layer.weight[7], "delayed").dequantize()
    assert_same_bits(stack.member(7).dequantize(), expected)
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    with pytest.raises(ValueError, match="'weight' changed while it was being read"):
        stack.read(19)
    with pytest.raises(ValueError, match="'weight' is damaged: its checksum"):
        open_source(path).verify()
    os.truncate(path, 10**6)
    with pytest.raises(ValueError, match="'weight' cannot be read"):
        stack.read(19)


def test_a_stack_that_changes_between_its_two_passes_leaves_the_old_file(path):
    checkpoint.save(layer := Fp8GroupedLinear(3, 16, 16), path)
    before = path.read_bytes()

    def put(name, pieces):
        layer.weight.data[1].neg_()
        path.write_bytes(b"".join(pieces))

    with pytest.raises(ValueError, match="'weight' changed while it was being saved"):
        saving.with_contents(
            layer, lambda c: native.write_shards(c, Location.of(path), 100, put, sealed=True)
        )
    assert path.read_bytes() == before


def flip(tensor):
    tensor.view(torch.uint8).view(-1)[-1] ^= 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t, h: flip(t["down_proj_packed"]), "'down_proj_packed' is damaged: its checksum"),
        (lambda t, h: flip(t["down_proj_scale"]), "'down_proj_scale' is damaged: its checksum"),
        (lambda t, h: flip(t["down_proj_global_scale"]), "'down_proj_global_scale' is damaged"),
        (lambda t, h: flip(t["down_proj_input_global_scale"]), "input_global_scale' is damaged"),
        (lambda t, h: t.pop("down_proj_scale"), "'down_proj_scale' is missing"),
        (
            lambda t, h: t.update(down_proj_scale=t["down_proj_scale"][1:]),
            r"'down_proj_scale' must be .* \[5, 48, 3\], got .* \[4, 48, 3\]",
        ),
        (lambda t, h: h["stacks"]["down_proj"].update(shape=[48, 40]), "has damaged metadata"),
        (lambda t, h: h["stacks"]["down_proj"].update(scheme="int3"), "unknown scheme 'int3'"),
        (lambda t, h: h.update(stacks=[]), "describes no model"),
        (lambda t, h: h.update(version=1), "header fails its checksum"),
    ],
)
def test_damage_is_named_and_changes_nothing(edit, message, path):
    checkpoint.save(trained_experts("swiglu", "nvfp4"), path)
    rewrite(path, edit)
    target = experts_of("swiglu")
    before = snapshot(target)
    for frozen in (False, True):
        with pytest.raises(ValueError, match=rf"m\.safetensors.*{message}"):
            checkpoint.load(target, path, frozen=frozen)
        assert_same_state(snapshot(target), before)
    with pytest.raises(ValueError, match=message):
        checkpoint.load_dequantized(path)


def test_shared_and_parametrized_experts_are_saved_as_their_values(path, tmp_path):
    plain = trained_experts("gpt_oss", "rowwise")
    experts = copy.deepcopy(plain)
    parametrize.register_parametrization(experts, "down_proj", nn.Tanh())
    plain.down_proj.data.tanh_()
    checkpoint.save(nn.ModuleList([plain, plain]), tmp_path / "plain")
    checkpoint.save(nn.ModuleList([experts, experts]), path)
    assert path.read_bytes() == (tmp_path / "plain").read_bytes()
    assert open_file(path)[1]["tied"]["1.down_proj"] == "0.down_proj"
    with pytest.raises(ValueError, match=r"'0\.down_proj' cannot be written into a parametrized"):
        checkpoint.load(nn.ModuleList([experts, experts]), path)
    checkpoint.load(nn.ModuleList([experts, experts]), path, frozen=True)
    checkpoint.save(nn.ModuleList([experts, experts]), path)
    assert path.read_bytes() == (tmp_path / "plain").read_bytes()


def test_a_module_that_holds_only_some_of_its_experts_is_refused(path):
    experts = trained_experts("swiglu", "delayed")
    experts.down_proj = nn.Parameter(experts.down_proj[:2])
    with pytest.raises(ValueError, match=r"\[2, 48, 40\], but was converted as \[5, 48, 40\]"):
        checkpoint.save(experts, path)
    assert not path.exists()


def fixture_model():
    model = nn.ModuleDict({name: Fp8GroupedLinear(2, 18, 3, recipe=name) for name in RECIPES})
    for layer in model.values():
        layer(torch.full((2, 18), 7.0), torch.tensor([2, 0])).sum().backward()
        layer.weight.data = torch.arange(108.0).view(2, 3, 18).remainder(13) - 6
    torch.optim.SGD(model.parameters(), lr=0.0).step()
    return model


def test_a_committed_file_of_version_2_opens_and_is_still_what_save_writes(path):
    model, loaded = fixture_model(), checkpoint.load_dequantized(FIXTURE)
    for name, layer in model.items():
        assert_close(loaded[f"{name}.weight"], layer.weight, name)
    checkpoint.save(model, path)
    (new, header), (old, old_header) = open_file(path), open_file(FIXTURE)
    assert_same_state(new, old)
    for one in (header, old_header):  # a recipe may gain fields
        one["header_checksum"] = None
        for fields in one["stacks"].values():
            fields["recipe"] = fields["recipe"]["name"]
    assert json.dumps(header) == json.dumps(old_header)
