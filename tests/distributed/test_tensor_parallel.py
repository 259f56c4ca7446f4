"""Tensor and sequence parallelism, alone and within FSDP2."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8train
from fp8train.distributed.fsdp import ShardedWeight
from fp8train.distributed.gathered_weight import GatheredWeight
from fp8train.kernels import reference
from fp8train.recipes import DelayedScaling
from tests.distributed.common import (
    Net,
    assert_ranks_agree,
    backward,
    batch,
    converted,
    count_all_reduces,
    gradients,
    mesh,
    optimizer_for,
    saved_tensors,
    shard,
    snapshot,
    tensor_parallel,
    train,
    whole,
)
from tests.distributed.launch import on_ranks
from tests.support import RECIPES, assert_close, assert_same_state, relative_error


def assert_gradients_match(model, expected, tolerance):
    got = gradients(model)
    for name, gradient in gradients(expected).items():
        assert relative_error(got[name], gradient) < tolerance, name


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("style", ["column", "row", "sequence", "replicated"])
@on_ranks(2)
def test_a_layer_is_close_to_nn_linear_and_has_its_placements(style, recipe):
    plain = nn.Linear(67, 35)  # uneven shards, whichever way
    if style in ("column", "row"):
        plan = ColwiseParallel if style == "column" else RowwiseParallel
        parallelize_module(plain, mesh(), plan())
    else:
        distribute_module(plain, mesh())
    layer = copy.deepcopy(plain)
    fp8train.convert(layer, recipe)
    placement = {"row": Shard(2), "sequence": Shard(0)}.get(style, Replicate())
    x, grad = torch.randn(4, 9, 67), torch.randn(4, 9, 35)

    results = []
    for module in (layer, plain):
        own = distribute_tensor(x, mesh(), [placement]).requires_grad_()
        out = module.forward(own)
        out.full_tensor().backward(grad)
        results.append((out, own.grad, module.weight.grad, module.bias.grad))
    for got, expected in zip(*results, strict=True):
        assert got.placements == expected.placements
        assert_close(whole(got), whole(expected), recipe)
    assert relative_error(whole(results[0][0]), whole(results[1][0])) > 1e-3


@on_ranks(2)
def test_inputs_in_other_placements_are_redistributed():
    plain = nn.Linear(32, 32)
    x = torch.randn(6, 32)
    for style in (ColwiseParallel(), RowwiseParallel()):
        layer = parallelize_module(copy.deepcopy(plain), mesh(), style)
        fp8train.convert(layer)
        for placement in (Replicate(), Shard(0), Shard(1), Partial()):
            local = x / 2 if placement.is_partial() else x
            own = distribute_tensor(local, mesh(), [placement if local is x else Replicate()])
            own = type(own).from_local(own.to_local(), mesh(), [placement])
            assert_close(whole(layer.forward(own)), plain(x), "delayed")


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("convert_first", [False, True])
@on_ranks(2)
def test_blocks_that_no_shard_splits_equal_one_process_up_to_summation_order(
    sequence, convert_first
):
    model = converted("mxfp8", 64, 64) if convert_first else Net(64, 64)
    fp8train.convert(tensor_parallel(model, sequence=sequence), "mxfp8", fuse=True)
    single = converted("mxfp8", 64, 64)
    assert backward(model, *batch(0, width=64)) == pytest.approx(
        backward(single, *batch(0, width=64)), rel=1e-5
    )
    assert_gradients_match(model, single, 1e-3)


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
@on_ranks(2)
def test_training_tracks_one_process_with_equal_scales_on_all_ranks(sequence, fuse):
    model, single = tensor_parallel(converted(fuse=fuse), sequence=sequence), converted(fuse=fuse)
    optimizer = optimizer_for(model)
    with count_all_reduces() as all_reduce:
        losses = train(model, optimizer, range(4), batch)
    assert all_reduce.call_count == 4
    assert losses == pytest.approx(train(single, optimizer_for(single), range(4), batch), rel=0.02)
    assert_ranks_agree(model)
    # The first step's weights are the same, so their global amax is too.
    key = "blocks.0.mlp.down_proj.weight.e4m3.history"
    assert snapshot(model)[key][0, 3] == Net().blocks[0].mlp.down_proj.weight.abs().max()


@pytest.mark.parametrize("sequence", [False, True])
@on_ranks(2)
def test_siblings_still_cast_and_save_their_input_once(sequence):
    mlp = tensor_parallel(converted("delayed", 32, 96), sequence=sequence).blocks[0].mlp
    x = torch.randn(2, 4 if sequence else 8, 32, requires_grad=True)
    with mock.patch.object(reference, "cast", wraps=reference.cast) as cast, saved_tensors() as all:
        mlp(x)
    assert [call.args[0].shape for call in cast.call_args_list].count((2, 8, 32)) == 1
    assert len({t.data_ptr() for t in all if t.element_size() == 1 and t.shape == (32, 16)}) == 1


@on_ranks(2)
def test_kernels_never_get_a_tensor_whose_collective_is_in_flight():
    model = nn.Sequential(*(fp8train.Fp8Linear(32, 32) for _ in range(4)))
    plan = {"1": ColwiseParallel(input_layouts=Shard(1))}
    parallelize_module(model, mesh(), {**plan, "2": RowwiseParallel(output_layouts=Shard(1))})
    with mock.patch.object(reference, "cast", wraps=reference.cast) as cast:
        backward(model, *batch(0))
    assert {type(call.args[0]) for call in cast.call_args_list} == {torch.Tensor, nn.Parameter}


@on_ranks(2)
def test_compiled_blocks_compile_once_and_equal_eager_ones():
    torch.compiler.reset()
    compiled, eager = (tensor_parallel(converted(), sequence=True) for _ in range(2))
    for block in compiled.blocks:
        block.mlp.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        train(compiled, optimizer_for(compiled), data=batch)
    train(eager, optimizer_for(eager), data=batch)
    assert_same_state(snapshot(compiled), snapshot(eager))


def two_dimensional(model, sequence=True):
    grid = mesh(dp=2, tp=2)
    return shard(tensor_parallel(model, grid["tp"], sequence), grid["dp"])


def dp_batch(step):
    return batch(step, dist.get_rank() // 2, 2)


@pytest.mark.parametrize("recipe", [*RECIPES, {"name": "delayed", "fp8_all_gather": True}])
@on_ranks(4)
def test_fsdp2_with_tensor_parallelism_is_close_to_fp32(recipe):
    model, plain = two_dimensional(converted(recipe, fuse=True)), Net()
    optimizer = optimizer_for(model)
    backward(model, *dp_batch(0))
    backward(plain, *batch(0))
    assert_close(whole(model.stem.weight.grad), plain.stem.weight.grad, recipe)
    with count_all_reduces() as all_reduce:
        optimizer.step()
        train(model, optimizer, range(1, 3), dp_batch)
    assert all_reduce.call_count == (3 if len(fp8train.fp8_state_dict(model)) > 1 else 0)
    assert_ranks_agree(model)


@on_ranks(4)
def test_fp8_all_gather_in_two_dimensions_uses_the_whole_weights_scale():
    model = two_dimensional(Net())
    fp8train.convert(model, {"name": "current", "fp8_all_gather": True})
    model.blocks[0].unshard()
    for name, dim in (("up_proj", 0), ("down_proj", 1)):
        gathered = model.blocks[0].mlp.get_submodule(name).weight._local_tensor
        weight = Net().blocks[0].mlp.get_submodule(name).weight.detach()
        gain = torch.tensor(448.0) / weight.abs().max()
        expected = (weight * gain).to(torch.float8_e4m3fn).chunk(2, dim)[dist.get_rank() % 2]
        assert type(gathered) is GatheredWeight
        assert torch.equal(gathered.codes.float(), expected.float())
        assert gathered.scales == 1 / gain


@on_ranks(4)
def test_hybrid_sharding_gathers_in_fp8_without_changing_a_bit():
    results = []
    for gather in (True, False):
        model = shard(converted(DelayedScaling(fp8_all_gather=gather)), mesh(dp=2, tp=2))
        train(model, optimizer_for(model))
        results.append(snapshot(model))
        assert isinstance(model.stem._shards.get("weight"), ShardedWeight) == gather
    assert_same_state(*results)


@on_ranks(4)
def test_a_numeric_reshard_after_forward_gathers_in_high_precision():
    model = shard(Net(), reshard_after_forward=2)
    report = fp8train.convert(model, DelayedScaling(fp8_all_gather=True))
    assert "7 weights in high precision: reshard_after_forward is a number" in str(report)
    train(model, optimizer_for(model))
    assert_ranks_agree(model)


@on_ranks(2)
def test_converting_again_reports_that_parallel_layers_run_unfused():
    model = Net()
    assert "SwiGLU fused" in str(fp8train.convert(model, fuse=True))
    report = str(fp8train.convert(tensor_parallel(model), fuse=True))
    assert "SwiGLU not fused" in report and "SwiGLU fused" not in report
