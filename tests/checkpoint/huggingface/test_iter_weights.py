import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from fp8train import checkpoint, fp8_state_dict, quantize
from fp8train.checkpoint import quantizing
from tests.checkpoint.helpers import llama, snapshot, step, tokens, trained_llama
from tests.checkpoint.huggingface.support import export
from tests.checkpoint.huggingface.test_experts import small
from tests.distributed.common import mesh
from tests.distributed.launch import on_ranks
from tests.support import RECIPES, assert_same_bits, assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = [(recipe, {}) for recipe in RECIPES]
CASES += [("blockwise", {"format": "deepseek"}), ("nvfp4", {"format": "bf16"})]
CASES += [("delayed", {"recipe": "mxfp8"})]


@pytest.mark.parametrize(("recipe", "options"), CASES)
def test_it_yields_what_export_writes_and_changes_nothing(recipe, options, tmp_path):
    model = trained_llama(recipe, small("mixtral"))
    before = snapshot(model) | fp8_state_dict(model)
    pairs = list(checkpoint.iter_weights(nn.ModuleDict({"policy": model}), **options))
    export(model, tmp_path, **options)
    assert len(dict(pairs)) == len(pairs)
    assert_same_state(dict(pairs), load_file(tmp_path / "model.safetensors"))
    assert all(tensor.is_contiguous() and not tensor.requires_grad for _, tensor in pairs)
    assert_same_state(snapshot(model) | fp8_state_dict(model), before)


def test_it_follows_training_and_keeps_each_block_together():
    model = trained_llama(
        "rowwise", llama(num_hidden_layers=11, hidden_size=32, intermediate_size=32)
    )
    first = {name: tensor.clone() for name, tensor in checkpoint.iter_weights(model)}
    step(model, 100 * model(tokens(), labels=tokens()).loss)
    second = dict(checkpoint.iter_weights(model))
    assert list(first) == list(second)
    for name in (name for name in first if name.endswith("_proj.weight")):
        weight = quantize(model.get_parameter(name), "rowwise")
        assert_same_bits(second[name], weight.data)
    assert any(not torch.equal(first[n].float(), second[n].float()) for n in first if "_proj" in n)
    blocks = [name.split(".")[2] for name in second if ".layers." in name]
    assert blocks == sorted(blocks)


def test_it_holds_one_group_at_a_time(monkeypatch):
    model = trained_llama("rowwise", llama(num_hidden_layers=4))
    alive, peak = weakref.WeakSet(), 0

    def counted(*args, **options):
        nonlocal peak
        alive.add((cast := quantize(*args, **options)).data.untyped_storage())
        peak = max(peak, len(alive))
        return cast

    monkeypatch.setattr(quantizing, "quantize", counted)
    assert sum(1 for _ in checkpoint.iter_weights(model)) > 50
    assert 1 <= peak <= 2


def test_bad_input_raises_at_the_call():
    with pytest.raises(ValueError, match=r"needs one transformers model.*got a Linear"):
        checkpoint.iter_weights(nn.Linear(32, 32))
    with pytest.raises(ValueError, match="unknown format 'gguf'"):
        checkpoint.iter_weights(llama(), format="gguf")
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got str"):
        checkpoint.iter_weights("model.safetensors")


@on_ranks(2)
def test_every_rank_of_a_sharded_model_gets_whole_tensors(tmp_path):
    from torch.distributed.fsdp import fully_shard

    for recipe in ("delayed", "nvfp4"):
        model = trained_llama(recipe, small("mixtral"))
        expected = {name: tensor.clone() for name, tensor in checkpoint.iter_weights(model)}
        model.save_pretrained(folder := tmp_path / f"{recipe}-plain")
        fully_shard(model.model.layers[0], mesh=mesh())
        fully_shard(model, mesh=mesh())
        assert_same_state(dict(checkpoint.iter_weights(model)), expected)
        checkpoint.export(model, tmp_path / recipe)
        assert_same_state(load_file(tmp_path / recipe / "model.safetensors"), expected)
        dist.barrier()
        for parameter in model.parameters():
            parameter.data.zero_()
        checkpoint.load(model, folder)
        assert_same_state(dict(checkpoint.iter_weights(model)), expected)
