"""Exporting from and loading into a model of DTensors, on gloo ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fp8train import Fp8GroupedLinear, checkpoint, convert
from tests.checkpoint.helpers import (
    largest_allocation,
    llama,
    mlp,
    trained,
    trained_experts,
    trained_llama,
)
from tests.distributed.common import mesh, whole
from tests.distributed.launch import on_ranks
from tests.support import assert_same_state


def shard(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh())


@on_ranks(2)
def test_a_sharded_model_exports_what_one_process_does(tmp_path):
    model = trained_llama("nvfp4", llama())
    if dist.get_rank() == 0:
        checkpoint.export(model, tmp_path / "single")
    checkpoint.export(shard(model), tmp_path / "sharded")
    for name in ("model.safetensors", "config.json"):
        assert len({(tmp_path / out / name).read_bytes() for out in ("single", "sharded")}) == 1


@on_ranks(2)
def test_a_failure_on_rank_zero_reaches_every_rank(tmp_path):
    model = shard(trained("delayed"))
    with pytest.raises(OSError if dist.get_rank() == 0 else RuntimeError, match="is a folder"):
        checkpoint.save(model, tmp_path)


@on_ranks(2)
def test_ranks_that_hold_different_tensors_are_refused(tmp_path):
    model = shard(trained("delayed"))
    model.register_buffer(f"of_stage_{dist.get_rank()}", torch.ones(1))
    with pytest.raises(ValueError, match="the ranks hold different tensors"):
        checkpoint.save(model, tmp_path / "m.safetensors")


@on_ranks(2)
def test_load_fills_a_sharded_model(tmp_path):
    checkpoint.save(shard(trained("mxfp8")), path := tmp_path / "m.safetensors")
    convert(model := mlp())
    checkpoint.load(shard(model), path)
    loaded = {key: whole(value) for key, value in model.state_dict().items()}
    assert_same_state(loaded, checkpoint.load_dequantized(path))
    with pytest.raises(ValueError, match="belongs to a sharded layer"):
        checkpoint.load(model, path, frozen=True)


def split(module, over, *placements):
    """Split the stacked weights, as expert or tensor parallelism does."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        own = placements if parameter.dim() == 3 else [Replicate()] * len(placements)
        setattr(module, name, nn.Parameter(distribute_tensor(parameter.data, over, own)))


def assert_saves_and_loads_as_one_process(model, place, folder):
    """`place` shards the model."""
    single = folder / f"single-{dist.get_rank()}"
    checkpoint.save(model, single)
    place(model)
    checkpoint.save(model, folder / "sharded")
    assert (folder / "sharded").read_bytes() == single.read_bytes()
    checkpoint.load(model, single)
    loaded = {key: whole(value) for key, value in model.state_dict().items()}
    assert_same_state(loaded, checkpoint.load_dequantized(single))


@on_ranks(2)
def test_sharded_experts_save_and_load_as_in_one_process(tmp_path):
    """Five experts divide unevenly. A negative zero must keep its sign."""
    places = [shard, *(lambda m, d=dim: split(m, mesh(), Shard(d)) for dim in range(3))]
    for place, recipe in zip(places, ["nvfp4", "delayed", "blockwise", "mxfp8"], strict=True):
        experts = trained_experts("gpt_oss", recipe)
        experts.down_proj.data[:, 0, 0] = -0.0
        assert_saves_and_loads_as_one_process(experts, place, tmp_path)


@on_ranks(4)
def test_experts_under_fsdp2_and_expert_parallelism(tmp_path):
    from torch.distributed.fsdp import fully_shard

    grid = mesh(dp=2, ep=2)

    def place(layer, dim):
        split(layer, grid["ep"], Shard(0))
        fully_shard(layer, mesh=grid["dp"], shard_placement_fn=lambda _: Shard(dim))

    for groups, dim in ((8, 0), (6, 0), (2, 0), (4, 1)):
        layer = Fp8GroupedLinear(groups, 20, 6)
        assert_saves_and_loads_as_one_process(layer, lambda m, d=dim: place(m, d), tmp_path)
    assert_saves_and_loads_as_one_process(Fp8GroupedLinear(3, 20, 6), shard, tmp_path)


@on_ranks(2)
def test_no_rank_holds_a_whole_stack(tmp_path):
    layer, path = shard(Fp8GroupedLinear(16, 32, 32)), tmp_path / "m.safetensors"
    matrix = 32 * 32 * 4
    assert largest_allocation(lambda: checkpoint.save(layer, path, shard_size=1000)) <= 2 * matrix
    assert largest_allocation(lambda: checkpoint.load(layer, path)) == 8 * matrix
