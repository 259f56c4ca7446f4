"""FSDP2 with weights gathered in FP8."""

import functools
import warnings
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor import Shard

import fp8train
from fp8train.distributed.gathered_weight import GatheredWeight
from tests.distributed.common import (
    Net,
    backward,
    converted,
    count_all_reduces,
    gradients,
    mesh,
    optimizer_for,
    own_batch,
    saved_tensors,
    shard,
    snapshot,
    train,
)
from tests.distributed.launch import on_ranks
from tests.support import assert_same_bits, assert_same_state

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def recipe_of(name="delayed", gather=True, **fields):
    return {"name": name, "fp8_all_gather": gather, **fields}


def pair(name="delayed", sizes=(), fuse=False, **sharding):
    """A model that gathers in FP8 and one that does not, each with its optimizer."""
    models = [converted(recipe_of(name, gather), *sizes, fuse=fuse) for gather in (True, False)]
    return [(shard(model, **sharding), optimizer_for(model)) for model in models]


def assert_gathers_in_fp8(model):
    model.unshard()
    assert type(model.stem.weight) is GatheredWeight
    model.reshard()


def evaluate(model, width=32):
    with torch.inference_mode():
        return model.eval()(own_batch(9, width)[0])


@pytest.mark.parametrize(
    "name, sizes, options",
    [
        ("delayed", (32, 64), {}),
        ("delayed", (33, 1), {}),  # uneven shards, an empty one, and padded rows
        ("delayed", (32, 64), {"mp_policy": BF16}),
        ("delayed", (32, 64), {"reshard_after_forward": False}),
        ("delayed", (32, 64), {"fuse": True}),
        ("current", (32, 64), {}),
        ("current", (33, 50), {"mp_policy": BF16}),
        ("blockwise", (256, 255), {}),
        ("nvfp4", (32, 63), {}),
    ],
)
@on_ranks(2)
def test_gathering_in_fp8_changes_no_bit(name, sizes, options):
    runs, results = pair(name, sizes, **options), []
    data = functools.partial(own_batch, width=sizes[0])
    for model, optimizer in runs:
        train(model, optimizer, range(2), data)
        validation = evaluate(model, sizes[0])
        train(model.train(), optimizer, range(2, 4), data)
        results.append({"validation": validation, **snapshot(model)})
    assert_same_state(*results)
    assert_gathers_in_fp8(runs[0][0])


class CountingAllGather(DefaultAllGather):
    bytes = 0

    def __call__(self, output_tensor, **arguments):
        self.bytes += output_tensor.nbytes
        return super().__call__(output_tensor, **arguments)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("delayed", 256 * 128 + 2 * 4),  # a scale from each rank
        ("current", 256 * 128 + 2 * 4),
        ("blockwise", 256 * 128 + 2 * 4),  # a scale for each block
        ("nvfp4", 256 * 128 // 2 + 16 * 8 + 2 * 4),
        ("rowwise", 256 * 128 * 2),
        ("mxfp8", 256 * 128 * 2),
    ],
)
@on_ranks(2)
def test_bytes_gathered_against_two_per_weight_for_bf16(name, expected):
    layer = fp8train.Fp8Linear(128, 256, bias=False, recipe=recipe_of(name))
    fully_shard(layer, mesh=mesh(), mp_policy=BF16)
    layer.set_custom_all_gather(counter := CountingAllGather())
    optimizer_for(layer)
    layer(torch.randn(4, 128))
    assert counter.bytes == expected


@pytest.mark.parametrize("name", ["delayed", "current"])
@on_ranks(2)
def test_the_weight_amaxes_ride_on_the_steps_one_all_reduce(name):
    (model, optimizer), _ = pair(name)
    with count_all_reduces() as all_reduce:
        backward(model, *own_batch(0))
        assert all_reduce.call_count == 1  # first use
        optimizer.step()
        train(model, optimizer, range(3))
    assert all_reduce.call_count == 5


def assert_saves_only_freed_weights(model):
    with saved_tensors() as saved:
        model(own_batch(0)[0])
    weights = [t for t in saved if t.numel() == 32 * 96]
    assert [t.untyped_storage().nbytes() for t in weights] == [0] * 6


@on_ranks(2)
def test_nothing_of_the_weight_outlives_forward():
    model = shard(converted(recipe_of(), 32, 96))
    optimizer_for(model)
    assert_saves_only_freed_weights(model)


@pytest.mark.parametrize(
    "swap", ["load", "in place", "data for eval", "data in eval", "data then update"]
)
@on_ranks(2)
def test_swapped_weights_get_a_fresh_scale(swap):
    outputs = []
    for model, optimizer in pair():
        train(model, optimizer, range(2))
        if swap == "data for eval":
            model.eval()
        if swap == "data in eval":
            evaluate(model)
            model.reshard()
        with torch.no_grad():
            if swap == "load":
                model.load_state_dict({k: 9 * v for k, v in model.state_dict().items()})
            for parameter in model.parameters() if swap != "load" else ():
                (parameter if swap == "in place" else parameter.data).mul_(9)
        if swap == "data then update":
            fp8train.update_scales(model)
        outputs.append(model(own_batch(0)[0]))
    assert_same_bits(*outputs)


@on_ranks(2)
def test_an_unannounced_change_that_would_break_the_scale_raises():
    (model, optimizer), _ = pair()
    train(model, optimizer)
    model.stem.weight.data.mul_(9)
    with pytest.raises(RuntimeError, match=r"'stem': the ranks disagree.*update_scales"):
        model(own_batch(0)[0])


@pytest.mark.parametrize(
    "middle", ["", "m" * 60, "m" * 300, "層" * 30, "x" + "層" * 90, "層" * 90 + "x"], ids=len
)
@on_ranks(2)
def test_the_scale_check_fits_cudas_message_limit_and_names_the_layer(middle):
    name = f"first{middle}_17_proj"
    model = nn.ModuleDict({name: fully_shard(nn.Linear(32, 32), mesh=mesh())})
    fp8train.convert(model, recipe_of())
    with mock.patch.object(torch, "_assert_async", wraps=torch._assert_async) as check:
        model[name](torch.ones(2, 32))
    [(_, message)] = [call.args for call in check.call_args_list]
    assert len(message.encode()) < 255
    assert message.startswith("Fp8Linear 'first") and "_17_proj': the ranks disagree" in message
    assert name in message or len(name.encode()) > 100


@on_ranks(2)
def test_turning_it_on_and_off_in_a_running_model():
    runs = pair()
    switched, optimizer = runs[1]
    for model, own in runs:
        train(model, own, range(1))
    state = fp8train.fp8_state_dict(switched)
    assert "FSDP gathers 7 weights in FP8." in str(fp8train.convert(switched, recipe_of()))
    fp8train.load_fp8_state_dict(switched, state)
    assert train(switched, optimizer) == train(*runs[0])
    assert_gathers_in_fp8(switched)

    fp8train.revert(switched)
    plain = shard(Net())
    plain.load_state_dict(switched.state_dict())
    assert train(switched, optimizer, range(1)) == [backward(plain, *own_batch(0))]


@on_ranks(2)
def test_other_code_reads_the_rounded_weight_and_cannot_write_it():
    model = shard(converted(recipe_of("current")))
    optimizer_for(model)
    model.unshard()
    weight = Net().stem.weight.detach()
    gain = 448 / weight.abs().max()
    expected = (weight * gain).to(torch.float8_e4m3fn).float() / gain
    torch.testing.assert_close(model.stem.weight.clone(), expected)
    with torch.no_grad(), pytest.raises(RuntimeError, match="read-only; call reshard"):
        model.stem.weight.zero_()


@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
@on_ranks(2)
def test_compiled_blocks_compile_once_and_equal_eager_ones(name):
    torch.compiler.reset()
    compiled, eager = (shard(converted(recipe_of(name, on), 32, 96)) for on in (True, False))
    first, second = optimizer_for(compiled), optimizer_for(eager)
    for block in compiled.blocks:
        block.mlp.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert train(compiled, first) == train(eager, second)
    assert_same_state(snapshot(compiled), snapshot(eager))
    if name == "delayed":
        assert_saves_only_freed_weights(compiled)


@on_ranks(2)
def test_frozen_weights_and_gradient_accumulation():
    results = []
    for gather in (True, False):
        model = converted(recipe_of(gather=gather))
        model.blocks[0].requires_grad_(False)
        optimizer = optimizer_for(shard(model))
        for step in range(2):
            backward(model, *own_batch(5 + step))
            train(model, optimizer, [step])
        results.append(snapshot(model))
    assert_same_state(*results)


@pytest.mark.skipif(
    torch.cuda.is_available() or not find_spec("triton"),
    reason="the ranks need Triton's interpreter",
)
@on_ranks(2)
def test_the_triton_kernels_take_a_gathered_weight():
    results = []
    for gather in (True, False):
        torch.manual_seed(0)
        layer = fp8train.Fp8Linear(40, 33, recipe=recipe_of(gather=gather), backend="triton")
        optimizer_for(fully_shard(layer, mesh=mesh()))
        x = torch.randn(5, 40, requires_grad=True)
        out = layer(x)
        out.square().sum().backward()
        results.append({"out": out, "x": x.grad, **gradients(layer)})
    assert_same_state(*results)


@on_ranks(2)
def test_offloaded_shards():
    runs = pair(offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert train(*runs[0]) == train(*runs[1])
    assert_gathers_in_fp8(runs[0][0])


@pytest.mark.parametrize(
    "recipe, sharding, reason",
    [
        (recipe_of("rowwise"), {}, "rowwise quantizes the weight differently"),
        (recipe_of("nvfp4", square_weight_blocks=False), {}, "nvfp4 quantizes the weight"),
        (recipe_of(high_precision="grad_input"), {}, "a high-precision GEMM reads the weight"),
        (recipe_of(gather=False), {}, "the recipe field fp8_all_gather is off"),
        (recipe_of("blockwise"), {}, "shards of 32 rows split blocks of 128"),
        (recipe_of(), {"dim": 1}, "the weight is not sharded by rows"),
    ],
)
@on_ranks(2)
def test_the_report_says_what_is_gathered_in_high_precision(recipe, sharding, reason):
    def placement(parameter):
        return Shard(sharding.get("dim", 0) if parameter.dim() == 2 else 0)

    model = shard(Net(), shard_placement_fn=placement)
    assert f" weights in high precision: {reason}" in str(fp8train.convert(model, recipe))
    reference = shard(converted({**recipe, "fp8_all_gather": False}))
    assert train(model, optimizer_for(model)) == train(reference, optimizer_for(reference))


@on_ranks(2)
def test_attach_warns_of_what_the_report_could_not_know():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    assert "will gather 3 weights in FP8" in str(fp8train.convert(model, recipe_of()))
    fully_shard(model, mesh=mesh())
    with pytest.warns(UserWarning, match="2 weights, .* high precision: the weight is tied"):
        optimizer_for(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fp8train.update_scales(model)


@on_ranks(2)
def test_forgetting_attach_warns_and_stays_right():
    before, after = shard(converted(recipe_of())), shard(Net())
    fp8train.convert(after, recipe_of())
    losses = []
    for model in (before, after):
        with pytest.warns(UserWarning, match=r"fp8_all_gather needs attach\(model, optimizer\)"):
            losses.append(train(model, optimizer_for(model, attach=False)))
    assert losses[0] == losses[1]


@on_ranks(2)
def test_a_group_that_does_not_span_the_shards_is_refused():
    model = shard(converted(recipe_of()))
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(ValueError, match=r"gathered in FP8 from ranks \[0, 1\].*wider group"):
        optimizer_for(model, group=alone)
