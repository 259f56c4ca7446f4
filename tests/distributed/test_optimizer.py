"""`Fp8AdamW` on several ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullOptimStateDictConfig, FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fp8train
from fp8train.optim import Fp8AdamW
from tests.distributed.common import (
    Net,
    converted,
    deepspeed_on_cpu,
    from_all_ranks,
    mesh,
    own_batch,
    shard,
    train,
)
from tests.distributed.launch import on_ranks
from tests.optim.support import assert_same_run, give_gradients, members, parameters, run, snapshot
from tests.support import assert_same_state, relative_error

SIZES = 32, 131  # shards of 66 and 65 rows, and rows that end in a ragged group


def sharded(shape, placements, over):
    [whole] = parameters(shapes=[shape])
    return nn.Parameter(distribute_tensor(whole.data, over, placements, src_data_rank=None))


def assert_equals_one_process(shape, placements, over, backend="auto"):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fp8AdamW")
        got = run(Fp8AdamW([sharded(shape, placements, over)], backend=backend), range(2))
    assert_same_run(got, expected := run(Fp8AdamW(parameters(shapes=[shape])), range(2)))
    ours, theirs = (one.master_weight(*members(one)) for one in (got, expected))
    assert torch.equal(ours.full_tensor(), theirs)


@on_ranks(2)
def test_any_sharding_gives_the_bits_of_one_process():
    for shape, placement in [
        ((33, 131), Shard(0)),
        ((1, 4096), Shard(0)),  # one rank has nothing
        ((16, 512), Shard(1)),
        ((3, 11, 136), Shard(0)),
        ((3, 11, 136), Shard(1)),
        ((3, 11, 256), Shard(2)),
        ((33, 16, 3, 3), Shard(0)),
        ((32, 128), Replicate()),
        ((41,), Shard(0)),
    ]:
        assert_equals_one_process(shape, [placement], mesh())
    assert_equals_one_process((3, 11, 256), [Shard(1)], mesh(), "triton")


@on_ranks(4)
def test_two_mesh_dimensions_give_the_bits_of_one_process():
    for shape, dims in [((3, 11, 136), (0, 1)), ((17, 256), (0, 1)), ((35, 128), (0, 0))]:
        assert_equals_one_process(shape, list(map(Shard, dims)), mesh(outer=2, inner=2))


@on_ranks(2)
def test_shards_that_would_split_groups_keep_fp32_state_and_say_so():
    whole = nn.ParameterList(parameters(shapes=[(32, 192)]))
    split = nn.ParameterList([sharded((32, 192), [Shard(1)], mesh())])
    saved, optimizer = run(Fp8AdamW(whole)), Fp8AdamW(split)
    full = StateDictOptions(full_state_dict=True)
    _, state = get_state_dict(whole, saved, options=full)
    with pytest.warns(UserWarning, match="would split groups of 128"):
        optimizer.load_state_dict(state)
    with pytest.raises(ValueError, match="straight to load_state_dict"):
        set_optimizer_state_dict(split, optimizer, state, options=full)
    for name in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(snapshot(optimizer)[0, name], saved.adamw_state_dict()["state"][0][name])
    assert snapshot(run(optimizer, [3]))[0, "step"] == 4


@on_ranks(2)
def test_a_partial_gradient_is_summed_first():
    [plain], weight = parameters(shapes=[(32, 128)]), sharded((32, 128), [Replicate()], mesh())
    give_gradients([plain], 0)
    weight.grad = DTensor.from_local(plain.grad / 2, mesh(), [Partial()])
    (optimizer := Fp8AdamW([weight])).step()
    assert_same_run(optimizer, run(Fp8AdamW([plain]), [0]))


def prepared(model):
    fp8train.attach(model, optimizer := Fp8AdamW(model.parameters(), lr=1e-2))
    return model, optimizer


def bf16_batch(step):
    inputs, targets = own_batch(step)
    return inputs.bfloat16(), targets


@on_ranks(2)
def test_ddp_replicas_stay_equal_and_fsdp2_equals_them():
    model = converted("delayed", *SIZES).bfloat16()
    model, optimizer = prepared(DistributedDataParallel(model, gradient_as_bucket_view=True))
    other = prepared(shard(converted("delayed", *SIZES).bfloat16()))
    torch.manual_seed(dist.get_rank())
    for pair in ((model, optimizer), other):
        train(*pair, data=bf16_batch)
    assert_same_state(*from_all_ranks(snapshot(optimizer)))
    assert_same_run(other[1], optimizer)


def restore(model, optimizer, folder, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.load(saved := {"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=saved["model"],
        optim_state_dict=saved["optimizer"],
        options=options,
    )
    return optimizer


def unconverted(over=None):
    model = Net(*SIZES).bfloat16()
    model = model if over is None else shard(model, over)
    return model, Fp8AdamW(model.parameters(), lr=1e-2)


@pytest.mark.parametrize("flatten", [False, True])
@on_ranks(4)
def test_a_sharded_run_resumes_exactly_on_any_number_of_ranks(flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    pairs = mesh(outer=2, inner=2)
    model, optimizer = unconverted(pairs)  # two replicas of two shards
    weights, state = get_state_dict(model, run(optimizer), options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    run(optimizer, [3, 4])
    for over in (pairs, mesh(), None):
        assert_same_run(run(restore(*unconverted(over), tmp_path, options), [3, 4]), optimizer)


@pytest.mark.parametrize("broadcast", [False, True])
@on_ranks(2)
def test_a_full_state_dict_loads_into_shards(broadcast):
    model, optimizer = unconverted(mesh())
    full = StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(model, run(optimizer), options=full)
    if broadcast and dist.get_rank():
        weights, state = {}, {}
    full.broadcast_from_rank0, fresh = broadcast, unconverted(mesh())
    set_model_state_dict(fresh[0], weights, options=full)
    set_optimizer_state_dict(*fresh, state, options=full)
    assert_same_run(fresh[1], optimizer)


@on_ranks(2)
def test_adamws_full_state_dict_loads_only_on_the_ranks_that_read_it():
    model, optimizer = unconverted(mesh())
    theirs = run(torch.optim.AdamW(model.parameters()))
    full = StateDictOptions(full_state_dict=True)
    _, state = get_state_dict(model, theirs, options=full)
    model.zero_grad()  # or torch makes no state to load into
    full.broadcast_from_rank0 = True
    if dist.get_rank():
        with pytest.raises(ValueError, match="without its moments"):
            set_optimizer_state_dict(model, optimizer, {}, options=full)
    else:
        set_optimizer_state_dict(model, optimizer, state, options=full)
    set_optimizer_state_dict(*(fresh := unconverted(mesh())), state, options=full)
    optimizer.load_state_dict(theirs.state_dict())
    for got, expected in zip(fresh[1].state.values(), optimizer.state.values(), strict=True):
        for name in {"exp_avg", "exp_avg_codes"} & expected.keys():
            assert torch.equal(got[name].full_tensor(), expected[name].full_tensor())


@on_ranks(2)
def test_sharded_state_goes_to_adamw_and_back():
    model, optimizer = unconverted(mesh())
    theirs = torch.optim.AdamW(model.parameters())
    theirs.load_state_dict(run(optimizer).adamw_state_dict())
    optimizer.load_state_dict(run(theirs, [3]).state_dict())
    for index, state in optimizer.adamw_state_dict()["state"].items():
        for name in ("exp_avg", "exp_avg_sq"):
            expected = theirs.state_dict()["state"][index][name].full_tensor()
            assert relative_error(state[name].full_tensor(), expected) < 0.06


@pytest.mark.parametrize("original", [False, True])
@on_ranks(2)
def test_fsdp1_keeps_fp32_state_that_it_can_gather(original):
    def wrapped():
        options = {"device_id": torch.device("cpu"), "use_orig_params": original}
        return prepared(FullyShardedDataParallel(converted("delayed", 32, 4100), **options))

    model, optimizer = wrapped()
    with pytest.warns(UserWarning, match="use fully_shard"):
        train(model, optimizer)
    # On a CPU, offloading copies nothing, and each gathered moment would overwrite the last.
    kept = FullOptimStateDictConfig(offload_to_cpu=False)
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, None, kept)
    saved = FullyShardedDataParallel.optim_state_dict(model, optimizer)
    other, fresh = wrapped()
    fresh.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(other, fresh, saved))
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_deepspeed_resumes_exactly_with_coded_partitions(stage, tmp_path):
    def engine():
        model = converted("current", 32, 800)
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6},
            "zero_allow_untested_optimizer": True,
        }
        optimizer = Fp8AdamW(model.parameters(), 1e-3)
        return deepspeed_on_cpu().initialize(model=model, optimizer=optimizer, config=config)[0]

    def losses(engine):
        found = []
        for _ in range(3):
            x = own_batch(0)[0].bfloat16()
            engine.backward(loss := (engine(x) - x).float().square().mean())
            engine.step()
            found.append(loss.item())
        return found

    before = losses(first := engine())
    first.save_checkpoint(tmp_path)
    expected = losses(first)
    assert all("exp_avg_codes" in state for state in first.optimizer.optimizer.state.values())
    first.destroy()
    (resumed := engine()).load_checkpoint(tmp_path)
    assert losses(resumed) == expected and expected[-1] < before[0]
    resumed.destroy()
