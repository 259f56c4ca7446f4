"""`FP8Callback` under Lightning's FSDP and DeepSpeed strategies, made to run on CPU ranks."""

import contextlib
import os
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
)
from torch.distributed.fsdp.wrap import wrap

import fp8train
from fp8train import FP8Callback, checkpoint
from fp8train.modules.base import fp8_layers
from tests.distributed.common import (
    Block,
    Net,
    assert_ranks_agree,
    converted,
    deepspeed_on_cpu,
    optimizer_for,
    own_batch,
    snapshot,
    train,
)
from tests.distributed.launch import on_ranks
from tests.distributed.test_lightning import STEPS, Running
from tests.support import assert_same_state


class CpuFSDP(FSDPStrategy):
    """Lightning asks for a GPU only of `FSDPStrategy` itself."""


class CpuDeepSpeed(DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)  # DeepSpeed needs an index

    def setup_environment(self):
        self.set_world_ranks()
        deepspeed_on_cpu().init_distributed("gloo")


@contextlib.contextmanager
def on_cpu():
    """Make up for what FSDP assumes of a GPU, and undo DeepSpeed's patch of `F.linear`.

    Lightning names FSDP's device by its index, which a CPU lacks. And torch counts on offloading
    to copy what it gathers for a full checkpoint. On a CPU nothing is copied, so with or without
    FP8, Adam's second moment would overwrite the first, and torch 2.11 would read freed weights.
    """
    init = FullyShardedDataParallel.__init__

    def init_on_cpu(self, *args, **kwargs):
        init(self, *args, **kwargs | {"device_id": torch.device("cpu")})

    def not_offloaded(config):
        return lambda offload_to_cpu, rank0_only: config(False, rank0_only)

    weights, moments = map(not_offloaded, (FullStateDictConfig, FullOptimStateDictConfig))
    with (
        mock.patch.object(FullyShardedDataParallel, "__init__", init_on_cpu),
        mock.patch("torch.distributed.fsdp.FullStateDictConfig", weights),
        mock.patch("torch.distributed.fsdp.api.FullOptimStateDictConfig", moments),
        mock.patch("torch.nn.functional.linear", torch.nn.functional.linear),
    ):
        yield


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, data):
        inputs, targets = data
        return (self.net(inputs).float() - targets).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return optimizer_for(self.trainer.model, attach=False)


class WrappedByHand(Module):
    def configure_model(self):
        if not isinstance(self.net, FullyShardedDataParallel):
            self.net.blocks[0] = wrap(self.net.blocks[0])
            self.net.blocks[1].mlp.up_proj = wrap(self.net.blocks[1].mlp.up_proj)
            self.net = wrap(self.net)


class BuiltLate(Module):
    def __init__(self):
        pl.LightningModule.__init__(self)

    def configure_model(self):
        if not hasattr(self, "net"):
            self.net = Net()
            assert self.net.stem.weight.numel() == 0  # zero.Init has partitioned it


def fsdp(**options):
    return CpuFSDP(cluster_environment=Running(), **options)


def zero(stage):
    deepspeed_on_cpu()
    sizes = {"allgather_bucket_size": 10**5, "reduce_bucket_size": 10**5}
    strategy = CpuDeepSpeed(
        stage=stage, logging_batch_size_per_gpu=2, cluster_environment=Running(), **sizes
    )
    strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 100
    return strategy


def fit(module, strategy, path, epochs, ckpt_path=None, recipe="delayed", **options):
    last = pl.callbacks.ModelCheckpoint(path, "{epoch}", save_last="link")
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        callbacks=[FP8Callback(recipe), last],
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        **options,
    )
    loader = torch.utils.data.DataLoader([own_batch(step) for step in range(STEPS)], None)
    trainer.fit(module, loader, loader, ckpt_path=ckpt_path)
    return trainer


def whole_weights(trainer):
    """As the engine itself gathers them."""
    model = trainer.strategy.model
    if isinstance(trainer.strategy, FSDPStrategy):
        return model.state_dict()
    with deepspeed_on_cpu().zero.GatheredParameters(list(model.parameters())):
        return {key: value.clone() for key, value in model.module.state_dict().items()}


def check(kind, strategy, path, recipe="delayed", **options):
    """The run resumes exactly, and keeps one FP8 file, which is that of one process."""
    unbroken = fit(kind(), strategy(), path / "unbroken", 2, None, recipe, **options)
    weights, scales = whole_weights(unbroken), fp8train.fp8_state_dict(unbroken.lightning_module)
    assert_ranks_agree(unbroken.lightning_module)
    assert scales["net.stem.input.e4m3.history"].count_nonzero() == 2 * STEPS

    fit(kind(), strategy(), path / "run", 1, None, recipe, **options)
    resumed = fit(kind(), strategy(), path / "run", 2, path / "run/epoch=0.ckpt", recipe, **options)
    assert_same_state(whole_weights(resumed), weights)
    assert_same_state(fp8train.fp8_state_dict(resumed.lightning_module), scales)

    dist.barrier()
    names = [stem + end for stem in ("epoch=1", "last") for end in (".ckpt", ".fp8.safetensors")]
    assert sorted(os.listdir(path / "unbroken")) == names
    alone = Module()
    alone.load_state_dict(weights, assign=True)
    fp8train.convert(alone, recipe)
    fp8train.load_fp8_state_dict(alone, scales)
    checkpoint.save(alone, expected := path / f"{dist.get_rank()}.safetensors")
    for file in ("run/epoch=1", "unbroken/last"):
        assert (path / f"{file}.fp8.safetensors").read_bytes() == expected.read_bytes()
    return alone.net


BLOCKS = {"auto_wrap_policy": {Block}}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Module, {}),
        (Module, {**BLOCKS, "state_dict_type": "sharded", "sharding_strategy": "SHARD_GRAD_OP"}),
        (Module, {**BLOCKS, "activation_checkpointing_policy": {Block}}),
        (Module, {**BLOCKS, "use_orig_params": False, "state_dict_type": "sharded"}),
        (WrappedByHand, {}),
    ],
    ids=["default", "sharded state", "checkpointing", "flat parameters", "wrapped by hand"],
)
@on_ranks(2)
@on_cpu()
def test_fsdp_strategy(kind, options, tmp_path):
    net = check(kind, lambda: fsdp(**options), tmp_path)
    plain = converted()
    wrapped = torch.nn.parallel.DistributedDataParallel(plain)
    train(wrapped, optimizer_for(plain), range(2 * STEPS), lambda step: own_batch(step % STEPS))
    assert_same_state(snapshot(net), snapshot(plain))


@on_ranks(2)
@on_cpu()
def test_fsdp_strategy_in_mixed_precision(tmp_path):
    net = check(Module, lambda: fsdp(**BLOCKS), tmp_path, precision="bf16-mixed")
    assert net.stem.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("stage", "kind", "precision", "recipe"),
    [
        (1, Module, "32-true", "delayed"),
        (2, Module, "bf16-mixed", "delayed"),
        (3, Module, "32-true", "delayed"),
        (3, BuiltLate, "bf16-true", {"name": "delayed", "recompute_weight": True}),
    ],
    ids=["1", "2", "3", "3 under zero.Init"],
)
@on_ranks(2)
@on_cpu()
def test_deepspeed_strategy(stage, kind, precision, recipe, tmp_path):
    check(kind, lambda: zero(stage), tmp_path, recipe, precision=precision)


@pytest.mark.parametrize("stage", [None, 2, 3], ids=["fsdp", "stage 2", "stage 3"])
@on_ranks(2)
@on_cpu()
def test_a_failure_on_rank_0_reaches_the_others(stage, tmp_path):
    trainer = fit(Module(), zero(stage) if stage else fsdp(**BLOCKS), tmp_path, 1)
    (tmp_path / "blocked.fp8.safetensors").mkdir(exist_ok=True)
    with pytest.raises(RuntimeError if dist.get_rank() else IsADirectoryError, match="is a folder"):
        trainer.save_checkpoint(tmp_path / "blocked.ckpt")
    trainer.save_checkpoint(tmp_path / "free.ckpt")
    written = (tmp_path / f"{stem}.fp8.safetensors" for stem in ("free", "epoch=0"))
    assert len({file.read_bytes() for file in written}) == 1


@pytest.mark.parametrize("stage", [None, 3], ids=["fsdp", "stage 3"])
@on_ranks(2)
@on_cpu()
def test_validating_after_a_fit_keeps_the_layers_and_their_scales(stage, tmp_path):
    module = BuiltLate() if stage else WrappedByHand()
    trainer = fit(module, zero(stage) if stage else fsdp(), tmp_path, 1)
    scales = fp8train.fp8_state_dict(module)
    trainer.validate(module, trainer.val_dataloaders, verbose=False)
    assert_same_state(fp8train.fp8_state_dict(module), scales)
    assert trainer.callbacks[0].report.converted.keys() == {
        f"net.{name}" for name in fp8_layers(converted())
    }


@on_ranks(2)
@on_cpu()
def test_averaged_weights_are_not_swapped_for_the_live_shards(tmp_path):
    trainer = fit(Module(), fsdp(), tmp_path, 1)
    averaged = {"state_dict": {}, "current_model_state": {}}  # as `WeightAveraging` leaves it
    with pytest.raises(ValueError, match="averaged weights under FSDPStrategy or ZeRO stage 3"):
        trainer.strategy.save_checkpoint(averaged, tmp_path / "averaged.ckpt")
    assert not (tmp_path / "averaged.fp8.safetensors").exists()
