"""Exporting from and loading into a model of DTensors, on two gloo ranks."""

import pytest
import torch
import torch.distributed as dist

from fp8train import checkpoint, convert
from tests.checkpoint.helpers import llama, mlp, trained, trained_llama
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
