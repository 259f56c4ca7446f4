"""`FP8TrainerCallback` on two ranks, under the Trainer's DDP, FSDP2 and DeepSpeed."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fp8train import FP8TrainerCallback, checkpoint, fp8_state_dict
from fp8train.dtensors import is_dtensor
from fp8train.health.report.runs import load_runs
from tests.callback.huggingface.support import (
    DOWN,
    FP8_FILE,
    assert_same_export,
    llama,
    steps_in_history,
    trained,
)
from tests.distributed.common import assert_ranks_agree, deepspeed_on_cpu, whole
from tests.distributed.launch import on_ranks
from tests.distributed.test_lightning_sharding import on_cpu
from tests.support import assert_same_state


@contextlib.contextmanager
def launched():
    """torchrun's variables. accelerate shards only on accelerators, so a CPU is made to pass."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, GradientState, PartialState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    def set_device(state):
        state.device = torch.device("cpu")  # older versions say "cpu:0", which `torch.load` refuses

    def init(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if state.distributed_type == DistributedType.DEEPSPEED:
            PartialState().distributed_type = DistributedType.DEEPSPEED
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    original = AcceleratorState.__init__
    variables = {"RANK": str(dist.get_rank()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}

    try:
        with (
            mock.patch.dict(os.environ, variables, HF_HUB_OFFLINE="1"),
            mock.patch.object(AcceleratorState, "__init__", init),
            mock.patch.object(PartialState, "set_device", set_device),
        ):
            yield
    finally:
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def state_of(trainer):
    weights = {key: whole(value) for key, value in trainer.model.state_dict().items()}
    return weights | fp8_state_dict(trainer.model)


FSDP = {"version": 2, "activation_checkpointing": True}


@pytest.mark.parametrize(
    "fsdp",
    [None, FSDP, FSDP | {"state_dict_type": "SHARDED_STATE_DICT"}],
    ids=["ddp", "fsdp2", "fsdp2-sharded-files"],
)
@on_ranks(2)
def test_ranks_agree_resume_exactly_and_export(fsdp, tmp_path):
    def run(**changes):
        sharding = {"fsdp": True, "fsdp_config": dict(fsdp)} if fsdp else {}
        callback = FP8TrainerCallback(health_every=2)
        with launched():
            trainer = trained(tmp_path / "run", callback, ddp_backend="gloo", **sharding | changes)
        dist.barrier()
        return trainer

    first = run()
    assert is_dtensor(first.model.get_submodule(DOWN).weight) == bool(fsdp)
    assert_ranks_agree(first.model)
    assert steps_in_history(first.model) == 4
    [report] = load_runs([tmp_path / "run"])
    assert (report.ranks, report.columns) == (2, [2, 4])

    if fsdp or dist.get_rank() == 0:
        checkpoint.save(first.model, tmp_path / "expected.safetensors")
        checkpoint.export(first.model, tmp_path / "expected")
    if dist.get_rank() == 0:
        written = tmp_path / "run/checkpoint-4" / FP8_FILE
        assert written.read_bytes() == (tmp_path / "expected.safetensors").read_bytes()
        checkpoint.export(tmp_path / "run/checkpoint-4", tmp_path / "got")
        assert_same_export(tmp_path / "got", tmp_path / "expected")
    dist.barrier()

    # With `model_init`, the model is converted after it has been wrapped or sharded.
    resumed = run(resume=tmp_path / "run/checkpoint-2", extra={"model_init": lambda: llama()})
    assert_same_state(state_of(resumed), state_of(first))

    best = run(
        eval_strategy="steps", eval_steps=2, load_best_model_at_end=True, greater_is_better=True
    )
    assert steps_in_history(best.model) == best.state.best_global_step == 2
    assert_ranks_agree(best.model)


@on_ranks(2)
@on_cpu()
def test_zero3_is_saved_whole_and_resumes_exactly(tmp_path):
    def run(name, resume=None):
        deepspeed_on_cpu().init_distributed("gloo")
        zero = {"stage": 3, "reduce_bucket_size": 10**5, "stage3_param_persistence_threshold": 10}
        config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto"}
        with launched():
            trainer = trained(tmp_path / name, resume=resume, ddp_backend="gloo", deepspeed=config)
        dist.barrier()
        return trainer.model

    first, resumed = run("first"), run("resumed", tmp_path / "first/checkpoint-2")
    assert first.get_submodule(DOWN).weight.numel() == 0
    assert_ranks_agree(first)
    assert steps_in_history(first) == 4
    assert_same_state(fp8_state_dict(resumed), fp8_state_dict(first))
    file, again = (tmp_path / name / "checkpoint-4" / FP8_FILE for name in ("first", "resumed"))
    assert file.read_bytes() == again.read_bytes()
    checkpoint.load(llama(), file)
    checkpoint.export(first, tmp_path / "expected")
    if dist.get_rank() == 0:
        checkpoint.export(tmp_path / "first/checkpoint-4", tmp_path / "got")
        assert_same_export(tmp_path / "got", tmp_path / "expected")
