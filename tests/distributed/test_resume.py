"""Resuming sharded runs, and the files that a sharded model writes."""

import re
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor

import fp8train
from fp8train import checkpoint
from fp8train.recipes import NVFP4, DelayedScaling
from tests.distributed.common import (
    assert_ranks_agree,
    batch,
    converted,
    mesh,
    optimizer_for,
    own_batch,
    shard,
    snapshot,
    tensor_parallel,
    train,
    whole,
)
from tests.distributed.launch import on_ranks
from tests.support import RECIPES, assert_same_state

GATHERED = DelayedScaling(fp8_all_gather=True)


def save(model, optimizer, path):
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "fp8": fp8train.fp8_state_dict(model)}
    dcp.save(state, checkpoint_id=path)


def load(model, optimizer, path):
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "fp8": fp8train.fp8_state_dict(model)}
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    fp8train.load_fp8_state_dict(model, state["fp8"])


def assert_resumes_exactly(build, data, path):
    model = build()
    optimizer = optimizer_for(model)
    train(model, optimizer, range(2), data)
    save(model, optimizer, path)
    train(model, optimizer, range(2, 4), data)

    resumed = build()
    optimizer = optimizer_for(resumed)
    load(resumed, optimizer, path)
    train(resumed, optimizer, range(2, 4), data)
    assert_same_state(snapshot(resumed), snapshot(model))


@pytest.mark.parametrize("recipe", ["delayed", GATHERED, NVFP4(fp8_all_gather=True)])
@on_ranks(2)
def test_fsdp2_resumes_exactly(recipe, tmp_path):
    assert_resumes_exactly(lambda: shard(converted(recipe)), own_batch, tmp_path)


def run_the_docs(block, model, optimizer, path):
    """Block 0 of "Resuming" saves and block 1 resumes. Returns what it printed."""
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text(encoding="utf-8")
    code = re.findall(r"```python\n(.*?)```", page.partition("## Resuming")[2], re.DOTALL)[block]
    said = []
    names = {**globals(), "model": model, "optimizer": optimizer, "print": said.append}
    exec(code.replace('"run"', repr(str(path))), names)
    return "".join(said)


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("delayed", "delayed", "e[45]m"),
        ("delayed", "rowwise", None),
        ("rowwise", "delayed", None),
        ("delayed", "nvfp4", None),
        ("delayed", DelayedScaling(history_length=4), None),
        ("delayed", DelayedScaling(formats="e4m3"), "e4m3"),
    ],
)
@on_ranks(2)
def test_the_documented_resume_keeps_what_fits_and_names_the_rest(old, new, kept, tmp_path):
    model, resumed = shard(converted(old)), shard(converted(new))
    train(model, optimizer := optimizer_for(model), range(1))
    run_the_docs(0, model, optimizer, tmp_path)
    saved, fresh = fp8train.fp8_state_dict(model), fp8train.fp8_state_dict(resumed)
    said = run_the_docs(1, resumed, optimizer_for(resumed), tmp_path)

    fitting = {key: value for key, value in saved.items() if kept and re.search(kept, key)}
    assert_same_state(fp8train.fp8_state_dict(resumed), fresh | fitting)
    assert {key for key in saved if key in said} == saved.keys() - fitting.keys() - {"version"}
    for got, expected in zip(resumed.parameters(), model.parameters(), strict=True):
        assert torch.equal(got.to_local(), expected.to_local())


@on_ranks(2)
def test_tensor_parallelism_resumes_exactly(tmp_path):
    assert_resumes_exactly(lambda: tensor_parallel(converted(), sequence=True), batch, tmp_path)


def two_dimensional(recipe):
    grid = mesh(dp=2, tp=2)
    return shard(tensor_parallel(converted(recipe), grid["tp"], sequence=True), grid["dp"])


def dp_batch(step):
    return batch(step, dist.get_rank() // 2, 2)


@on_ranks(4)
def test_fsdp2_with_tensor_parallelism_resumes_exactly(tmp_path):
    assert_resumes_exactly(lambda: two_dimensional(GATHERED), dp_batch, tmp_path)


@on_ranks(2)
def start_on_two_ranks(path):
    model = shard(converted(GATHERED))
    optimizer = optimizer_for(model)
    train(model, optimizer, range(2))
    save(model, optimizer, path / "run")
    saved = snapshot(model)
    train(model, optimizer, range(2, 4))
    if dist.get_rank() == 0:
        torch.save(saved, path / "saved.pt")
    finish(model, path / "two.pt")


@on_ranks(4)
def continue_on_four_ranks(path):
    model = shard(converted(GATHERED))
    optimizer = optimizer_for(model)
    load(model, optimizer, path / "run")
    assert_same_state(snapshot(model), torch.load(path / "saved.pt"))
    train(model, optimizer, range(2, 4))
    assert_ranks_agree(model)
    finish(model, path / "four.pt")


def finish(model, path):
    state = snapshot(model)
    if dist.get_rank() == 0:
        torch.save(state, path)


def test_a_run_resumes_on_another_number_of_ranks(tmp_path):
    start_on_two_ranks(path=tmp_path)
    continue_on_four_ranks(path=tmp_path)
    saved, two, four = (torch.load(tmp_path / f"{name}.pt") for name in ("saved", "two", "four"))
    key = "blocks.0.mlp.up_proj.weight"
    assert (four[key] - two[key]).norm() < 0.1 * (two[key] - saved[key]).norm()


def assert_writes_what_one_process_does(model, recipe, path):
    single = converted(recipe)
    single.load_state_dict({name: whole(tensor) for name, tensor in model.state_dict().items()})
    fp8train.load_fp8_state_dict(single, fp8train.fp8_state_dict(model))
    checkpoint.save(model, path / "sharded.safetensors")
    if dist.get_rank() == 0:
        checkpoint.save(single, path / "single.safetensors")
        files = [(path / f"{name}.safetensors").read_bytes() for name in ("sharded", "single")]
        assert files[0] == files[1]
    return single


@pytest.mark.parametrize("recipe", RECIPES)
@on_ranks(2)
def test_the_fp8_file_of_a_sharded_model_is_that_of_one_process(recipe, tmp_path):
    model = shard(converted(recipe))
    train(model, optimizer_for(model), range(1))
    assert_writes_what_one_process_does(model, recipe, tmp_path)


@on_ranks(2)
def test_the_fp8_file_is_right_while_the_root_is_still_gathered(tmp_path):
    model = shard(converted(GATHERED))
    train(model, optimizer_for(model), range(1))
    assert_writes_what_one_process_does(model, GATHERED, tmp_path)
    with torch.no_grad():
        model.eval()(own_batch(0)[0])
    checkpoint.save(model, tmp_path / "later.safetensors")
    if dist.get_rank() == 0:
        files = [(tmp_path / f"{name}.safetensors").read_bytes() for name in ("later", "single")]
        assert files[0] == files[1]


@on_ranks(4)
def test_the_fp8_file_of_a_model_sharded_in_two_dimensions(tmp_path):
    model = two_dimensional(GATHERED)
    train(model, optimizer_for(model), range(1), dp_batch)
    assert_writes_what_one_process_does(model, GATHERED, tmp_path)


@on_ranks(2)
def test_saving_holds_one_whole_weight_at_a_time(tmp_path):
    model, gather, alive, most = shard(converted()), DTensor.full_tensor, [], 0

    def full_tensor(self):
        nonlocal most
        tensor = gather(self)
        if tensor.dim() == 2:
            alive.append(weakref.ref(tensor))
            most = max(most, sum(reference() is not None for reference in alive))
        return tensor

    with mock.patch.object(DTensor, "full_tensor", full_tensor):
        checkpoint.save(model, tmp_path / "model.safetensors")
    assert len(alive) == 7
    assert most <= 2  # the next is gathered before the loop's variable lets go of the last
