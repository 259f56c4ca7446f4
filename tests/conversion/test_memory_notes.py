"""What the report says of memory, against the bytes that real steps hold."""

import copy
import math
import re

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from fp8train import convert
from fp8train.bench.memory import saved_bytes
from fp8train.bench.mixtures import Mixture, plain_experts, route
from fp8train.conversion.saved_size import break_even
from fp8train.conversion.state_size import state_size
from fp8train.optim import Fp8AdamW
from fp8train.recipes import DelayedScaling


def note(report, start):
    return next((line for line in report.notes if line.startswith(start)), None)


def llama(dtype=torch.bfloat16):
    config = hf.LlamaConfig(
        hidden_size=64,
        intermediate_size=224,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=1,
        vocab_size=128,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config).to(dtype)


def added_bytes(plain, ours, tokens, autocast=False):
    """What FP8 leaves for backward, beyond what the plain model does."""
    ids = torch.zeros(tokens, 1, dtype=torch.long)
    with torch.autocast("cpu", enabled=autocast):
        return saved_bytes(ours, ids) - saved_bytes(plain, ids)


def pair(plain, *args, **options):
    ours = copy.deepcopy(plain)
    return ours, convert(ours, *args, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_state_is_what_a_step_leaves_with_tied_and_frozen_parameters(dtype):
    for field, optimizer_class in enumerate((torch.optim.AdamW, Fp8AdamW)):
        model = llama(dtype)
        model.model.layers[0].mlp.up_proj.requires_grad_(False)
        predicted = state_size(model)
        optimizer = optimizer_class(model.parameters())
        model(torch.zeros(1, 2, dtype=torch.long)).logits.sum().backward()
        optimizer.step()
        held = [*model.parameters(), *model.buffers()]
        held += [one.grad for one in model.parameters() if one.grad is not None]
        held += [t for state in optimizer.state.values() for k, t in state.items() if k != "step"]
        assert predicted[field] == sum(tensor.nbytes for tensor in held)


def test_the_line_suggests_bf16_only_to_a_model_that_lacks_it():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(31250, 32000, bias=False))  # 10^9 parameters
    assert note(convert(model), "Weights") == (
        "Weights, gradients and optimizer state take 16.0 GB with torch's AdamW, and 10.0 GB with "
        "fp8train.optim.Fp8AdamW (7.1 GB with bf16 weights)."
    )
    assert re.findall(r"\S+ GB", note(convert(model.bfloat16()), "Weights")) == ["8.0 GB", "7.1 GB"]
    report = convert(model.requires_grad_(False))
    assert not note(report, "Weights") and not note(report, "Warning")


def test_a_sharded_model_counts_this_ranks_part():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1024, 1024, bias=False))
    whole = state_size(model)
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    try:
        assert "16.8 MB before any sharding" in note(convert(copy.deepcopy(model)), "Weights")
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        assert state_size(model) == tuple(size // 4 for size in whole)
        report = convert(model)
        assert "4.2 MB on this rank" in note(report, "Weights") and not note(report, "Warning")
        # FSDP frees the plain layer's weight, so here even fp32 weights have a break-even.
        assert note(convert(model, DelayedScaling(recompute_weight=False)), "Warning")
    finally:
        dist.destroy_process_group()


def test_zero_3s_partitions_count_and_lazy_parameters_do_not():
    model = nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.LazyBatchNorm1d())
    whole, weight = state_size(model), model[0].weight
    weight.ds_shape, weight.ds_tensor = weight.shape, weight.data.flatten()[: weight.numel() // 2]
    weight.data = torch.empty(0)
    assert state_size(model) == pytest.approx([size / 2 for size in whole], abs=8)


@pytest.mark.parametrize(("fuse", "frozen"), [(False, None), (True, None), (True, "mlp")])
def test_the_break_even_is_where_the_saved_bytes_cross(fuse, frozen):
    plain = llama()
    if frozen:
        plain.model.layers[0].get_submodule(frozen).requires_grad_(False)
    ours, _ = pair(plain, fuse=fuse)
    # Saved rows are padded to 16 bytes, so the line is drawn through multiples of 16.
    few, many = (added_bytes(plain, ours, tokens) for tokens in (16, 272))
    assert break_even(ours) == pytest.approx(16 + 256 * few / (few - many), rel=0.01)


def test_the_break_even_of_a_fused_norm():
    plain = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 128)).bfloat16()
    ours, _ = pair(plain, fuse=True)
    tokens = round(break_even(ours))
    x = torch.zeros(tokens, 256, dtype=torch.bfloat16, requires_grad=True)
    assert saved_bytes(ours, x) == pytest.approx(saved_bytes(plain, x), rel=0.02)


def test_the_break_even_of_experts():
    mixture, meta = Mixture(0, 8, 2, 4096, 14336), torch.device("meta")
    plain = plain_experts(mixture, meta, torch.bfloat16)
    plain.top_k = mixture.choices
    ours, _ = pair(plain)

    def added(tokens):
        x = torch.zeros(tokens, mixture.hidden, dtype=torch.bfloat16, device=meta)
        ids, weights = route(mixture._replace(tokens=tokens), meta)
        inputs = x.requires_grad_(), ids, weights.bfloat16().requires_grad_()
        return saved_bytes(ours, *inputs) - saved_bytes(plain, *inputs)

    assert added(int(0.85 * break_even(ours))) > 0 > added(int(1.15 * break_even(ours)))


def test_the_warning_follows_the_tokens():
    model = llama()
    assert note(convert(model), "Warning") == (
        "Warning: below about 180 tokens per forward pass, they outweigh what FP8 spares in "
        "activations, and a step can need more memory than without FP8. Use "
        "recompute_weight=True, unless FSDP or activation checkpointing will be set up."
    )
    assert "pass, and so at 128, they" in note(convert(model, tokens=128), "Warning")
    assert not note(convert(model, tokens=256), "Warning")
    assert not note(convert(model, DelayedScaling(recompute_weight=True), tokens=1), "Warning")


def test_under_autocast_fp8_replaces_a_larger_copy_of_fp32_weights():
    plain = llama(torch.float32)
    ours, report = pair(plain, tokens=16)
    assert added_bytes(plain, ours, 16, autocast=True) < 0 and not note(report, "Warning")


def test_frozen_layers_spare_no_activations():
    plain = llama().requires_grad_(False)
    plain.model.embed_tokens.requires_grad_()
    ours, report = pair(plain, tokens=10**9)
    assert added_bytes(plain, ours, 16) == added_bytes(plain, ours, 256) > 0
    assert math.isinf(break_even(ours)) and "at any batch size" in note(report, "Warning")


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_checkpointed_layers_cause_no_warning():
    enabled, wrapped = llama(), llama()
    enabled.gradient_checkpointing_enable()
    wrapped.model.layers[0] = checkpoint_wrapper(wrapped.model.layers[0])
    assert not note(convert(enabled), "Warning") and not note(convert(wrapped), "Warning")
