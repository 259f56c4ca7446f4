"""Grouped layers whose parameters are DTensors, as torchtitan shards its experts."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fp8train
from fp8train.recipes import NVFP4, DelayedScaling
from tests.distributed.common import count_all_reduces, gradients, mesh, optimizer_for, snapshot
from tests.distributed.experts import (
    Grouped,
    Mixture,
    grouped,
    own_tokens,
    received,
    rows,
    shard_groups,
)
from tests.distributed.launch import on_ranks
from tests.distributed.test_resume import load, save
from tests.experts_support import routed
from tests.support import assert_same_state

GROUPS = 5
EXACT = ["delayed", DelayedScaling(cache_weight=True), "current", "rowwise", "blockwise", "mxfp8"]
EXACT.append(NVFP4(stochastic_rounding=False))


def own_groups():
    return [range(3), range(3, 5)][dist.get_rank()]


def backward(model, x, counts, grad):
    model(x.requires_grad_(), counts).backward(grad)


def train(model, optimizer, held=None, steps=range(3), groups=GROUPS):
    for step in steps:
        backward(model, *rows(step, groups, held))
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(model)


def in_one_process(recipe="delayed", groups=GROUPS):
    model = grouped(groups, recipe)
    return train(model, optimizer_for(model, attach=False), groups=groups)


@on_ranks(2)
def test_uneven_shards_equal_one_process():
    for recipe in EXACT:
        model = shard_groups(grouped(GROUPS, recipe), mesh())
        assert_same_state(train(model, optimizer_for(model), own_groups()), in_one_process(recipe))


@on_ranks(2)
def test_a_large_amax_reaches_no_other_expert_in_the_one_all_reduce_of_a_step():
    model = shard_groups(Grouped(GROUPS), mesh())
    fp8train.convert(model)
    optimizer = optimizer_for(model)
    with count_all_reduces() as all_reduce:
        state = train(model, optimizer, own_groups())
    assert all_reduce.call_count == 3
    amaxes = state["up.input.e4m3.history"].amax(1)
    assert amaxes[4] > 1000 and amaxes[1] == 0 and all(1 < amaxes[g] < 10 for g in (0, 2, 3))


@on_ranks(2)
def test_without_attach_the_call_finds_its_groups():
    model = shard_groups(grouped(GROUPS), mesh())
    state, expected = train(model, optimizer_for(model, False), own_groups()), in_one_process()
    others = [group for group in range(GROUPS) if group not in own_groups()]
    for key in expected:
        if key.endswith(("gain", "history")):
            expected[key][others] = 0
    assert_same_state(state, expected)


@on_ranks(2)
def test_rows_from_an_all_to_all_give_the_gradients_of_one_process_in_fp8_and_without():
    for build in (grouped, Grouped):
        model, single = shard_groups(build(GROUPS), mesh()), build(GROUPS)
        (x, counts, grad), everything = rows(0, GROUPS, own_groups()), rows(0, GROUPS)
        model(received(x.requires_grad_()), counts).backward(grad)
        backward(single, *everything)
        assert_same_state(gradients(model), gradients(single))
        start = int(everything[1][: own_groups().start].sum())
        assert torch.equal(x.grad, everything[0].grad[start : start + len(x)])


@on_ranks(2)
def test_a_compiled_layer_equals_one_process_and_compiles_once_as_its_rows_change():
    torch.compiler.reset()
    model = shard_groups(grouped(GROUPS), mesh())
    optimizer, counter = optimizer_for(model), CompileCounterWithBackend("aot_eager")
    model.up.compile(backend=counter, fullgraph=True)
    model.register_forward_pre_hook(lambda _, args: torch._dynamo.maybe_mark_dynamic(args[0], 0))
    assert_same_state(train(model, optimizer, own_groups()), in_one_process())
    assert counter.frame_count == 1


@on_ranks(2)
def test_a_run_resumes_exactly_on_the_same_ranks_and_in_one_process(tmp_path):
    model = shard_groups(grouped(GROUPS), mesh())
    optimizer = optimizer_for(model)
    train(model, optimizer, own_groups(), range(2))
    save(model, optimizer, tmp_path)
    expected = train(model, optimizer, own_groups(), range(2, 4))
    for held in (own_groups(), None):
        resumed = shard_groups(grouped(GROUPS), mesh()) if held else grouped(GROUPS)
        optimizer = optimizer_for(resumed, attach=bool(held))
        load(resumed, optimizer, tmp_path)
        assert_same_state(train(resumed, optimizer, held, range(2, 4)), expected)


@on_ranks(2)
def test_transformers_experts_take_dtensors_and_local_ids():
    model, single = Mixture("gpt_oss"), Mixture("gpt_oss")
    for one in (model, single):
        fp8train.convert(one)
    held = own_groups()
    shard_groups(model, mesh()).experts.num_experts = len(held)
    x, ids, weights, grad = routed(24)
    model((x, ids - held.start, weights)).backward(grad)
    single((x, ids, weights)).backward(grad)
    assert_same_state(gradients(model), gradients(single))
    fp8train.update_scales(model)
    optimizer = torch.optim.SGD(single.parameters(), 0)
    optimizer.step()
    assert_same_state(snapshot(model), snapshot(single))


@on_ranks(2)
def test_what_would_be_ambiguous_is_refused_on_every_rank():
    x, counts, _ = rows(0, GROUPS, own_groups())
    for placement in (Replicate(), Shard(1)):
        with pytest.raises(ValueError, match=r"'up' takes weights that are Shard\(0\)"):
            shard_groups(grouped(GROUPS), mesh(), [placement])(x, counts)
    with pytest.raises(ValueError, match="groups in one run"):
        optimizer_for(shard_groups(grouped(4), mesh(), [_StridedShard(0, split_factor=2)]))
    with pytest.raises(ValueError, match=r"splits into \[1, 0\]"):
        shard_groups(grouped(1), mesh())(x, counts)
    for model in (grouped(GROUPS), shard_groups(grouped(GROUPS), mesh())):
        with pytest.raises(TypeError, match="rows as a plain tensor"):
            model(distribute_tensor(torch.ones(4, 48), mesh(), [Shard(0)]), counts)
    model.up.bias = grouped(GROUPS).up.bias
    with pytest.raises(ValueError, match="bias sharded as its weight"):
        model(x, counts)

    model = shard_groups(Mixture(), mesh())
    fp8train.convert(model)
    model.experts.down_proj = Mixture().experts.down_proj
    with pytest.raises(ValueError, match="weights sharded alike"):
        model(own_tokens(0)[0])


@on_ranks(2)
def test_plain_local_experts_keep_their_own_scales_within_their_group():
    model = grouped(len(own_groups()))
    with pytest.raises(ValueError, match="plain local experts"):
        optimizer_for(model)
    optimizer = optimizer_for(model, group=mesh(same=1, ep=2)["same"].get_group())
    amaxes = train(model, optimizer, own_groups())["up.input.e4m3.history"]
    assert torch.equal(amaxes, in_one_process()["up.input.e4m3.history"][list(own_groups())])


@on_ranks(4)
def test_fsdp2_on_top_and_two_mesh_dimensions_equal_one_process():
    grid, expected = mesh(dp=2, ep=2), in_one_process(groups=8)
    for convert_first in (True, False):
        model = shard_groups(grouped(8) if convert_first else Grouped(8), grid["ep"])
        fully_shard(model, mesh=grid["dp"], reshard_after_forward=True)
        if not convert_first:
            fp8train.convert(model)
        first = 4 * grid.get_local_rank("ep")
        # Both replicas get the same rows, so the mean of their gradients is exact.
        state = train(model, optimizer_for(model), range(first, first + 4), groups=8)
        assert_same_state(state, expected)

    model, first = shard_groups(grouped(8), grid), 2 * dist.get_rank()
    assert_same_state(
        train(model, optimizer_for(model), range(first, first + 2), groups=8), expected
    )
