"""Data parallelism, and the one all-reduce that keeps scales equal."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import fp8train
from tests.distributed.common import (
    Net,
    assert_ranks_agree,
    backward,
    batch,
    converted,
    count_all_reduces,
    from_all_ranks,
    gradients,
    optimizer_for,
    own_batch,
    snapshot,
    train,
)
from tests.distributed.launch import on_ranks
from tests.support import RECIPES, assert_close, assert_same_state


@pytest.mark.parametrize("recipe", RECIPES)
@on_ranks(2)
def test_ddp_equals_one_process_that_accumulates_the_same_batches(recipe):
    if recipe == "nvfp4":  # one process would draw fresh noise for its second batch
        recipe = {"name": recipe, "stochastic_rounding": False}
    model, single = converted(recipe), converted(recipe)
    train(DistributedDataParallel(model), optimizer_for(model))

    optimizer = optimizer_for(single, attach=False)
    for step in range(3):
        for part in range(2):
            backward(single, *batch(step, part, 2))
        for parameter in single.parameters():
            parameter.grad /= 2
        optimizer.step()
        optimizer.zero_grad()
    assert_same_state(snapshot(model), snapshot(single))


@on_ranks(2)
def test_converting_after_wrapping_is_close_to_fp32():
    model, plain = Net(), Net()
    wrapped = DistributedDataParallel(model)
    fp8train.convert(wrapped, fuse=True)
    backward(wrapped, *own_batch(0))
    backward(plain, *batch(0))
    assert_close(model.stem.weight.grad, plain.stem.weight.grad, "delayed")
    assert not torch.allclose(model.stem.weight.grad, plain.stem.weight.grad, rtol=1e-3)


@pytest.mark.parametrize(
    "recipe, expected", [("delayed", 1), ("nvfp4", 1), ("current", 0), ("mxfp8", 0)]
)
@on_ranks(2)
def test_a_step_costs_at_most_one_all_reduce(recipe, expected):
    model = converted(recipe)
    optimizer = optimizer_for(model)
    fp8train.attach(model, optimizer)  # a second call replaces the first
    with count_all_reduces() as all_reduce:
        backward(model, *own_batch(0))
        backward(model, *own_batch(1))
        assert all_reduce.call_count == 0
        optimizer.step()
    assert all_reduce.call_count == expected


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
@on_ranks(2)
def test_a_rank_that_skips_a_layer_finishes_with_equal_scales(recipe):
    model = converted(recipe)
    used = model.blocks if dist.get_rank() else model
    train(used, optimizer_for(model))
    assert_ranks_agree(model)


@on_ranks(2)
def test_the_history_gets_the_largest_finite_amax_of_any_rank():
    layer = fp8train.Fp8Linear(16, 16)
    x = torch.ones(4, 16)
    x[0, :2] = torch.tensor([7.0, torch.nan] if dist.get_rank() else [3.0, torch.inf])
    layer(x)
    fp8train.update_scales(layer)
    state = fp8train.fp8_state_dict(layer)
    assert state["input.e4m3.history"][0, :2].tolist() == [7.0, 0.0]
    assert state["input.e4m3.gain"].item() == 448 / 2 / 7


@on_ranks(2)
def test_a_step_that_calls_super_step_reduces_once():
    class Nested(torch.optim.SGD):
        def step(self):
            super().step()

    model = converted()
    torch.optim.SGD(model.parameters())  # torch hooks a class's step when it is first built
    optimizer = Nested(model.parameters())
    fp8train.attach(model, optimizer)
    with count_all_reduces() as all_reduce:
        train(model, optimizer)
    assert all_reduce.call_count == 3
    assert_ranks_agree(model)


@on_ranks(2)
def test_an_optimizer_around_a_rank_local_one():
    model = converted()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    fp8train.attach(model, optimizer)
    train(DistributedDataParallel(model), optimizer)
    assert_ranks_agree(model)


@on_ranks(2)
def test_without_attach_or_after_remove_no_collective_runs():
    model = converted()
    optimizer = optimizer_for(model, attach=False)
    fp8train.attach(model, optimizer).remove()
    with count_all_reduces() as all_reduce:
        train(model, optimizer)
    assert all_reduce.call_count == 0
    first, second = from_all_ranks(fp8train.fp8_state_dict(model)["stem.input.e4m3.gain"].item())
    assert 0 < first != second > 0


@on_ranks(2)
def test_ranks_with_different_layers_are_refused_unless_they_are_separate_groups():
    model = converted(exclude="stem" if dist.get_rank() else None)
    optimizer = optimizer_for(model, attach=False)
    with pytest.raises(ValueError, match=r"different FP8 layers.*pipeline stages"):
        fp8train.attach(model, optimizer)
    stage, _ = dist.new_subgroups(1)
    fp8train.attach(model, optimizer, stage)
    train(model, optimizer)
    assert fp8train.fp8_state_dict(model)["blocks.0.mlp.up_proj.grad.e5m2.gain"] > 0


@on_ranks(2)
def test_compiled_ddp_equals_eager_ddp():
    results = []
    for compiled in (False, True):
        model = nn.Sequential(Net().stem, nn.ReLU(), Net().stem)
        fp8train.convert(model)
        wrapped = DistributedDataParallel(model)
        optimizer = optimizer_for(wrapped)
        wrapped = torch.compile(wrapped, backend="aot_eager") if compiled else wrapped
        train(wrapped, optimizer)
        backward(wrapped, *own_batch(3))
        results.append({**gradients(model), **fp8train.fp8_state_dict(model)})
    assert_same_state(*results)
