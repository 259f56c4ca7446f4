"""`cached_weights` on sharded models, against the same sharding outside any block."""

from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import fp8train
from fp8train import cached_weights
from fp8train.distributed.fsdp import ShardedWeight
from fp8train.modules.base import fp8_weights
from tests.caching_support import counted_casts
from tests.distributed.common import (
    converted,
    count_all_reduces,
    mesh,
    optimizer_for,
    own_batch,
    shard,
    snapshot,
    tensor_parallel,
    train,
)
from tests.distributed.launch import on_ranks
from tests.distributed.test_transformers_experts import all_reducing
from tests.support import assert_same_bits, assert_same_state

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
SHARDINGS = {
    "fsdp": lambda: shard(converted(), mp_policy=BF16),
    "fsdp, kept gathered": lambda: shard(converted("rowwise"), reshard_after_forward=False),
    "fp8 gather": lambda: shard(converted({"fp8_all_gather": True})),
    "tensor parallel": lambda: tensor_parallel(converted(), mesh()),
}


def generate(model, passes=2):
    with torch.no_grad():
        return torch.stack([model(own_batch(step)[0]) for step in range(passes)])


@torch.no_grad()
def negate(model):
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    for parameter in model.parameters():
        parameter.neg_()


def rollouts_and_steps(model, optimizer):
    """Four sets of casts: in each mode, after a step, and after an edit."""
    outputs = [generate(model.eval()), generate(model.train())]
    train(model, optimizer, [1])
    outputs.append(generate(model))
    negate(model)
    return {"outputs": torch.cat([*outputs, generate(model)]), **snapshot(model)}


@pytest.mark.parametrize("sharding", SHARDINGS)
@on_ranks(2)
def test_no_bit_changes_and_each_weight_is_cast_once(sharding):
    (model, optimizer), plain = (
        (one := SHARDINGS[sharding](), optimizer_for(one)) for _ in range(2)
    )
    with cached_weights(model):
        got = rollouts_and_steps(model, optimizer)
    assert_same_state(got, rollouts_and_steps(*plain))

    staged = mock.patch.object(
        ShardedWeight, "_quantized", autospec=True, side_effect=ShardedWeight._quantized
    )
    with (
        counted_casts(model) as casts,
        staged as shards,
        count_all_reduces() as all_reduces,
        cached_weights(model.eval()),
    ):
        generate(model, 3)
    if sharding == "fp8 gather":
        assert (shards.call_count, all_reduces.call_count, casts) == (7, 1, {})
    else:
        assert casts == dict.fromkeys(fp8_weights(model), 1)


@on_ranks(2)
def test_a_write_to_a_shard_or_to_the_gathered_weight_raises():
    model = shard(converted("rowwise")).eval()
    for layer in (model.blocks[0].mlp.up_proj, model.stem):  # the root's unit stays gathered
        with pytest.raises(RuntimeError, match=r"1 weights.*unseen"), cached_weights(model):
            generate(model, 1)
            layer.weight.data.neg_()
    with pytest.warns(UserWarning, match="outside the given one"), cached_weights(model.stem):
        pass


@on_ranks(2)
def test_compiled_blocks_under_fsdp():
    torch.compiler.reset()
    model, plain = (shard(converted("rowwise")).eval() for _ in range(2))
    for block in model.blocks:
        block.mlp.up_proj.compile(backend="aot_eager", fullgraph=True)
    with counted_casts(model) as casts, cached_weights(model):
        assert_same_bits(generate(model), generate(plain))
    assert casts == dict.fromkeys(fp8_weights(model), 1)


@on_ranks(2)
def test_transformers_shows_a_running_module_its_local_tensors(tmp_path):
    model = all_reducing("qwen3_moe", tmp_path).eval()
    fp8train.convert(model, "rowwise", exclude="*self_attn*")
    ids = torch.arange(8)[None]
    with torch.no_grad():
        with counted_casts(model) as casts, cached_weights(model):
            model(ids)
            negate(model)
            got = [model(ids).logits for _ in range(2)]
        assert_same_bits(got[1], model(ids).logits)
    assert casts == dict.fromkeys(fp8_weights(model), 2)
