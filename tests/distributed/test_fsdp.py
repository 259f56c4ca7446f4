"""FSDP2 with weights gathered in high precision, and FSDP1."""

from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import fp8train
from fp8train.recipes import DelayedScaling
from fp8train.scaling import tracing
from tests.distributed.common import (
    Block,
    Net,
    assert_ranks_agree,
    converted,
    mesh,
    optimizer_for,
    own_batch,
    saved_tensors,
    shard,
    snapshot,
    train,
)
from tests.distributed.launch import on_ranks
from tests.second_device import leave_state_behind, second_device, state_devices
from tests.support import RECIPES, assert_same_state


def trained(model):
    train(model, optimizer_for(model))
    return snapshot(model)


def trained_with_ddp(model):
    train(DistributedDataParallel(model), optimizer_for(model))
    return snapshot(model)


@pytest.mark.parametrize("recipe", RECIPES)
@on_ranks(2)
def test_fsdp2_equals_ddp(recipe):
    assert_same_state(trained(shard(converted(recipe))), trained_with_ddp(converted(recipe)))


@pytest.mark.parametrize("fp8_all_gather", [False, True])
@on_ranks(2)
def test_converting_on_meta_before_or_after_sharding_is_the_same(fp8_all_gather):
    recipe = DelayedScaling(fp8_all_gather=fp8_all_gather)
    expected = trained_with_ddp(converted())

    after = shard(Net())
    parameters = list(after.parameters())
    fp8train.convert(after, recipe)
    assert all(a is b for a, b in zip(after.parameters(), parameters, strict=True))
    assert_same_state(trained(after), expected)

    for convert_first in (True, False):
        with torch.device("meta"):
            model = shard(converted(recipe) if convert_first else Net())
        fp8train.convert(model, recipe)
        model.to_empty(device="cpu")
        model.load_state_dict(shard(Net()).state_dict())
        assert_same_state(trained(model), expected)


@on_ranks(2)
def test_a_layer_that_is_its_own_unit_converts_and_reverts():
    model = Net()
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    for layer in layers:
        fully_shard(layer, mesh=mesh())
    fp8train.convert(shard(model))
    assert all(isinstance(x, FSDPModule) and isinstance(x, fp8train.Fp8Linear) for x in layers)
    assert len({type(layer) for layer in layers}) == 1
    assert_same_state(trained(model), trained_with_ddp(converted()))

    fp8train.revert(model)
    plain = shard(Net())
    plain.load_state_dict(model.state_dict())
    assert torch.equal(model(own_batch(0)[0]), plain(own_batch(0)[0]))


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_no_quantized_weight_is_saved_unless_asked_for(compiled):
    def saved_weights(recompute):
        model = shard(converted(DelayedScaling(recompute_weight=recompute), 32, 96))
        for block in model.blocks if compiled else ():
            block.mlp.compile(backend="aot_eager", fullgraph=True)
        with saved_tensors() as saved:
            model(own_batch(0)[0])
        return [t for t in saved if t.element_size() == 1 and t.numel() == 32 * 96]

    assert len(saved_weights(None)) == 0
    assert len(saved_weights(False)) == 6


@on_ranks(2)
def test_fused_and_checkpointed_blocks_equal_fused_ddp():
    model = converted(fuse=True)
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
    expected = trained_with_ddp(converted(fuse=True))
    assert_same_state(trained(shard(model)), expected)

    model = Net()
    for block in model.blocks:
        fully_shard(block.mlp, mesh=mesh())
    assert "SwiGLU fused" in str(fp8train.convert(shard(model), fuse=True))
    assert_same_state(trained(model), expected)


@on_ranks(2)
def test_attach_finds_the_layers_of_a_unit_that_is_still_gathered():
    model = shard(converted())
    optimizer = optimizer_for(model, attach=False)
    with torch.no_grad():
        model(own_batch(0)[0])
    assert type(model.stem.weight) is torch.nn.Parameter
    handle = fp8train.attach(model, optimizer)
    assert model.stem in handle.layers()
    train(model, optimizer)
    assert_ranks_agree(model)


@pytest.mark.parametrize("attach", [True, False])
@on_ranks(2)
def test_state_that_sharding_left_behind_is_moved_before_blocks_compile(attach):
    torch.compiler.reset()
    # `fully_shard` cannot move weights from the lazy device, so only the state starts there.
    model, expected = shard(leave_state_behind(converted())), shard(converted())
    counter = CompileCounterWithBackend("aot_eager")
    for block in model.blocks:
        block.mlp.compile(backend=counter, fullgraph=True)
    for one in (model, expected):
        train(one, optimizer_for(one, attach=attach))
    assert counter.frame_count == 1
    assert_same_state(fp8train.fp8_state_dict(model), fp8train.fp8_state_dict(expected))


@on_ranks(2)
def test_the_state_of_offloaded_shards_goes_to_the_device_of_their_mesh():
    device, model = second_device(), shard(converted())
    module = mock.Mock(current_device=lambda: device.index)
    with (
        mock.patch.object(DeviceMesh, "device_type", device.type),
        mock.patch.object(torch, "get_device_module", return_value=module),
    ):
        tracing.before_tracing(device)
        assert state_devices(model) == {"lazy"}
        tracing.before_tracing(torch.device("cpu"))
        assert state_devices(model) == {"lazy"}


@on_ranks(2)
def test_calling_a_sharded_layer_outside_its_unit_says_so():
    model = shard(converted())
    with pytest.raises(TypeError, match=r"'stem' got DTensors beside a plain input.*FSDP"):
        model.stem(own_batch(0)[0])


@pytest.mark.parametrize("use_orig_params", [True, False])
@on_ranks(2)
def test_fsdp1_equals_ddp(use_orig_params):
    model = FullyShardedDataParallel(
        converted(),
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
    )
    reference = converted()
    wrapped = DistributedDataParallel(reference)
    assert train(model, optimizer_for(model)) == train(wrapped, optimizer_for(reference))
    assert_same_state(fp8train.fp8_state_dict(model), fp8train.fp8_state_dict(reference))
