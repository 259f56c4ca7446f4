"""Whole experts on every rank while they run: DDP and FSDP."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8train
from fp8train.recipes import DelayedScaling
from tests.distributed.common import (
    count_all_reduces,
    mesh,
    optimizer_for,
    saved_tensors,
    snapshot,
    train,
)
from tests.distributed.experts import Mixture, own_tokens, tokens
from tests.distributed.launch import on_ranks
from tests.distributed.test_resume import assert_resumes_exactly
from tests.support import RECIPES, assert_same_state


def converted(recipe="delayed", kind="swiglu"):
    model = Mixture(kind)
    fp8train.convert(model, recipe)
    return model


def sharded(model, **options):
    fully_shard(model.experts, mesh=mesh(), **options)
    return fully_shard(model, mesh=mesh())


def trained(model, wrap=lambda model: model):
    train(wrap(model), optimizer_for(model), data=own_tokens)
    return snapshot(model)


@on_ranks(2)
def test_ddp_equals_one_process_though_experts_are_idle():
    for kind in ("swiglu", "gpt_oss"):
        model, single = converted(kind=kind), converted(kind=kind)
        wrapped, optimizer = DistributedDataParallel(model), optimizer_for(model)
        with count_all_reduces() as all_reduce:
            train(wrapped, optimizer, data=own_tokens)
        assert all_reduce.call_count == 3

        optimizer = optimizer_for(single, attach=False)
        for step in range(3):
            for inputs, targets in (tokens(step, 0), tokens(step, 1)):
                ((single(inputs) - targets).square().mean() / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        state, expected = snapshot(model), snapshot(single)
        for key in expected:  # DDP halves the gradients only after backward
            if ".grad." in key:
                expected[key] = expected[key] * (0.5 if key.endswith("gain") else 2)
        assert_same_state(state, expected)
        history = state["experts.gate_up_proj.input.e4m3.history"]
        assert history.count_nonzero(dim=1).tolist() == [3, 0, 3, 3, 3]


@on_ranks(2)
def test_fsdp2_equals_ddp():
    for recipe in RECIPES:
        expected = trained(converted(recipe), DistributedDataParallel)
        assert_same_state(trained(sharded(converted(recipe))), expected)


@on_ranks(2)
def test_fsdp2_converted_after_sharding_or_checkpointed_equals_ddp():
    expected = trained(converted(kind="gpt_oss"), DistributedDataParallel)
    after = sharded(Mixture("gpt_oss"))
    fp8train.convert(after)
    assert_same_state(trained(after), expected)

    checkpointed = converted(kind="gpt_oss")
    checkpointed.experts = checkpoint_wrapper(checkpointed.experts)
    assert_same_state(trained(sharded(checkpointed)), expected)


@on_ranks(2)
def test_fsdp2_in_mixed_precision_follows_bf16_and_saves_no_quantized_weight():
    model = sharded(converted(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    (x, ids, weights), _ = own_tokens(0)
    plain = converted().bfloat16()
    with saved_tensors() as saved:
        out = model((x, ids, weights))
    with saved_tensors() as saved_unsharded:
        expected = plain((x.bfloat16(), ids, weights.bfloat16()))
    assert out.dtype == torch.bfloat16 and torch.equal(out, expected)
    quantized = [sum(t.element_size() == 1 for t in some) for some in (saved, saved_unsharded)]
    assert quantized[0] == quantized[1] - 2
    for one in (out, expected):
        one.sum().backward()
    total = plain.experts.down_proj.grad.float()
    torch.distributed.all_reduce(total)
    assert torch.equal(model.experts.down_proj.grad.full_tensor(), total / 2)


@on_ranks(2)
def test_fp8_all_gather_says_that_experts_are_gathered_in_high_precision():
    recipe = DelayedScaling(fp8_all_gather=True)
    expected = trained(sharded(converted()))
    for model in (Mixture(), sharded(Mixture())):
        notes = " ".join(fp8train.convert(model, recipe).notes)
        assert "gathers 2 weights in high precision: the weight is a group of matrices" in notes
    assert_same_state(trained(model), expected)


@on_ranks(2)
def test_fsdp2_resumes_exactly(tmp_path):
    assert_resumes_exactly(lambda: sharded(converted()), own_tokens, tmp_path)


@on_ranks(2)
def test_calling_sharded_experts_outside_their_unit_says_so():
    model = fully_shard(converted(), mesh=mesh())
    with pytest.raises(ValueError, match=r"num_experts is 5.*under FSDP"):
        model.experts(*own_tokens(0)[0])


@on_ranks(2)
def test_fsdp1_equals_ddp():
    reference = converted()
    wrapped = DistributedDataParallel(reference)
    losses = train(wrapped, optimizer_for(reference), data=own_tokens)
    for use_orig_params in (True, False):
        model = FullyShardedDataParallel(
            converted(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        assert train(model, optimizer_for(model), data=own_tokens) == losses
        assert_same_state(fp8train.fp8_state_dict(model), fp8train.fp8_state_dict(reference))
