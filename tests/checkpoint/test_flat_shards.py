"""Saving and exporting under FSDP1 and ZeRO-3. The oracle is the same model before sharding."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.utils import parametrize

from fp8train import Fp8GroupedLinear, checkpoint, convert
from fp8train.checkpoint import flat_shards
from fp8train.checkpoint.saving import needs_every_rank
from tests.checkpoint.helpers import trained_llama
from tests.checkpoint.huggingface.test_experts import small
from tests.distributed.common import (
    Block,
    converted,
    deepspeed_on_cpu,
    optimizer_for,
    own_batch,
    shard,
    train,
)
from tests.distributed.launch import on_ranks
from tests.support import RECIPES, assert_same_state

ENGINES = ["fsdp1", "fsdp1 with flat parameters", "zero3"]


def sharded(model, engine, units=(Block,), **options):
    if engine == "zero3":
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        return deepspeed_on_cpu().initialize(model=model, config=config)[0]
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy(units),
        device_id=torch.device("cpu"),
        use_orig_params=engine == "fsdp1",
        **options,
    )


def saved(model, folder):
    """The bytes that `save` writes, when it is called as `needs_every_rank` says."""
    path = folder / "model.safetensors"
    dist.barrier()
    if needs_every_rank(model) or dist.get_rank() == 0:
        checkpoint.save(model, path)
    dist.barrier()
    return path.read_bytes()


def random_model(seed, engine):
    """Odd sizes, a tie, a parametrization, experts, a buffer, channels-last and a negative zero."""
    draw = random.Random(seed)
    # DeepSpeed itself fails on a parameter that is not contiguous.
    layout = torch.contiguous_format if engine == "zero3" else torch.channels_last
    a, b, c = (draw.randint(1, 40) for _ in range(3))
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(b, a),
            "tied": nn.Linear(a, b),
            "unit": nn.Sequential(nn.Linear(b, c), nn.BatchNorm1d(c), nn.Linear(c, 1)),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(a, c)),
            "experts": Fp8GroupedLinear(draw.randint(1, 5), a, c, bias=True),
            "image": nn.Conv2d(2, 3, 2).to(memory_format=layout),
        }
    )
    model.tied.weight = model.table.weight
    model.tied.bias.data[0] = -0.0
    convert(model, draw.choice(RECIPES), include="*")
    return model


@pytest.mark.parametrize("engine", ENGINES)
@on_ranks(2)
def test_the_file_of_any_model_is_that_of_one_process(engine, tmp_path):
    for seed in range(6):
        model = random_model(seed, engine)
        assert not needs_every_rank(model)
        expected = saved(model, tmp_path)
        model = sharded(model, engine, [nn.Sequential])
        assert needs_every_rank(model)
        assert saved(model, tmp_path) == expected, seed
        # Asking a layer for its device must not run a parametrization on shards.
        normed = next(m for m in model.modules() if parametrize.is_parametrized(m))
        with mock.patch.object(
            normed.parametrizations.weight, "forward", side_effect=AssertionError
        ):
            assert normed._device().type == "cpu"


@pytest.mark.parametrize("engine", ENGINES)
@on_ranks(2)
def test_export_and_iter_weights_give_what_one_process_does(engine, tmp_path):
    model = trained_llama("rowwise", small("mixtral"))
    expected = {name: tensor.clone() for name, tensor in checkpoint.iter_weights(model)}
    if dist.get_rank() == 0:
        checkpoint.export(model, tmp_path / "single")
    model = sharded(model, engine, [type(model.model.layers[0])])
    assert_same_state(dict(checkpoint.iter_weights(model)), expected)
    checkpoint.export(model, tmp_path / "sharded")
    for name in ("model.safetensors", "config.json"):
        assert len({(tmp_path / out / name).read_bytes() for out in ("single", "sharded")}) == 1


@pytest.mark.parametrize("engine", ENGINES)
@on_ranks(2)
def test_each_tensor_is_gathered_once_and_alone(engine, tmp_path):
    model = converted()
    sizes = sorted(parameter.nbytes for parameter in model.parameters())
    model = sharded(model, engine)
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as ours,
        mock.patch("torch.distributed.fsdp._flat_param.FlatParamHandle.unshard") as theirs,
    ):
        saved(model, tmp_path)
    assert sorted(call.args[0].nbytes for call in ours.call_args_list) == sizes
    assert not theirs.called


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"])
@on_ranks(2)
def test_mixed_precision_saves_master_weights_even_between_forward_and_backward(strategy, tmp_path):
    def build():
        model = converted("rowwise")
        model.register_buffer("halves", torch.full([3], 0.5))
        return model

    precision = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    options = {"mixed_precision": precision, "sharding_strategy": ShardingStrategy[strategy]}
    model, twin = (sharded(build(), "fsdp1", **options) for _ in range(2))
    assert needs_every_rank(model) == (strategy != "NO_SHARD")
    output = model(own_batch(0)[0])
    assert saved(model, tmp_path) == saved(build(), tmp_path)
    (0 * output.sum()).backward()
    assert train(model, optimizer_for(model)) == train(twin, optimizer_for(twin))


@pytest.mark.parametrize("engine", ENGINES)
@on_ranks(2)
def test_one_rank_is_enough_while_the_caller_holds_the_weights_whole(engine, tmp_path):
    expected, model = saved(converted(), tmp_path), sharded(converted(), engine)
    if engine == "zero3":
        whole = deepspeed_on_cpu().zero.GatheredParameters(list(model.parameters()))
    else:
        whole = FullyShardedDataParallel.summon_full_params(model)
    with whole:
        assert not needs_every_rank(model)
        assert saved(model, tmp_path) == saved(model.module, tmp_path) == expected


@on_ranks(2)
def test_deepspeed_itself_gathers_partitions_that_are_not_in_memory(tmp_path):
    expected = saved(model := random_model(0, "zero3"), tmp_path)
    with mock.patch.object(flat_shards, "_is_in_memory", return_value=False):
        assert saved(sharded(model, "zero3"), tmp_path) == expected


@on_ranks(2)
def test_fsdp2_needs_every_rank_even_while_it_shows_gathered_weights():
    model = shard(converted(), reshard_after_forward=False)
    assert needs_every_rank(model)
    model(own_batch(0)[0])
    assert needs_every_rank(model)


@pytest.mark.parametrize("engine", ENGINES[:2])
@on_ranks(2)
def test_shards_are_never_written_as_weights(engine, tmp_path):
    model, path = sharded(converted(), engine), tmp_path / "model.safetensors"
    for part in (model.module, model.module.stem):
        with pytest.raises(ValueError, match=r"holds only shards.*pass that wrapper"):
            checkpoint.save(part, path)
    with FullyShardedDataParallel.summon_full_params(model, writeback=False, rank0_only=True):
        if dist.get_rank() == 1:
            with pytest.raises(ValueError, match="this rank has only shards"):
                checkpoint.save(model, path)

    def halve(module, state, prefix, metadata):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] / 2

    hook = model.module.stem.register_state_dict_post_hook(halve)
    with hook, pytest.raises(ValueError, match="a state-dict hook computes it from a shard"):
        checkpoint.save(model, path)
    assert not path.exists()
    assert saved(model, tmp_path) == saved(converted(), tmp_path)


@on_ranks(2)
def test_zero_gathers_on_the_accelerator_though_the_module_was_moved_to_the_cpu():
    """As Lightning moves it after a fit. NCCL would refuse a CPU tensor."""
    model = sharded(converted(), "zero3").module.cpu()
    accelerator = deepspeed_on_cpu().get_accelerator()
    with mock.patch.object(accelerator, "current_device_name", return_value="meta"):
        shards = flat_shards.FlatShards(model)
    with shards.standing_in(), mock.patch.object(dist, "all_reduce") as reduce:
        shards.read(model.stem.weight)
    assert reduce.call_args.args[0].is_meta
