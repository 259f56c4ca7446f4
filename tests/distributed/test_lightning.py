"""`FP8Callback` under Lightning's distributed strategies."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from fp8train import FP8Callback, checkpoint
from fp8train.recipes import DelayedScaling
from tests.distributed.common import (
    Net,
    assert_ranks_agree,
    batch,
    converted,
    mesh,
    optimizer_for,
    shard,
    snapshot,
    tensor_parallel,
    train,
)
from tests.distributed.launch import on_ranks
from tests.support import assert_same_state

STEPS = 2  # per epoch


class Running(LightningEnvironment):
    """The ranks exist already, and must outlive the Trainer."""

    main_port = 1

    def teardown(self):
        pass


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.sharded = False

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy) and not self.sharded:
            self.sharded, grid = True, self.device_mesh
            parallelize(self.net, grid["data_parallel"], grid["tensor_parallel"])

    def training_step(self, data):
        inputs, targets = data
        return (self.net(inputs) - targets).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return optimizer_for(self, attach=False)


def parallelize(net, data_mesh, tensor_mesh):
    if tensor_mesh.size() > 1:
        tensor_parallel(net, tensor_mesh, sequence=True)
    if data_mesh.size() > 1:
        shard(net, data_mesh)
    return net


def data_for(tensor_ranks):
    parts = dist.get_world_size() // tensor_ranks
    return lambda step: batch(step % STEPS, dist.get_rank() // tensor_ranks, parts)


def fit(recipe, tensor_ranks, path, epochs, ckpt_path=None):
    """`tensor_ranks` is None for DDP."""
    if tensor_ranks is None:
        strategy = DDPStrategy(cluster_environment=Running())
    else:
        strategy = ModelParallelStrategy(dist.get_world_size() // tensor_ranks, tensor_ranks)
        strategy.cluster_environment = Running()
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        callbacks=[FP8Callback(recipe), pl.callbacks.ModelCheckpoint(path, "{epoch}")],
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    batches = [data_for(tensor_ranks or 1)(step) for step in range(STEPS)]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    module = Module()
    trainer.fit(module, loader, loader, ckpt_path=ckpt_path)
    return module.net


def check(recipe, tensor_ranks, path):
    """The fit equals a plain loop without validation, resumes exactly, and leaves its FP8 file."""
    size = tensor_ranks or 1
    grid = mesh(dp=dist.get_world_size() // size, tp=size)
    plain = parallelize(converted(recipe), grid["dp"], grid["tp"])
    train(plain, optimizer_for(plain), range(2 * STEPS), data_for(size))

    fit(recipe, tensor_ranks, path, epochs=1)
    net = fit(recipe, tensor_ranks, path, epochs=2, ckpt_path=path / "epoch=0.ckpt")
    assert_same_state(snapshot(net), snapshot(plain))
    assert_ranks_agree(net)

    checkpoint.save(plain, path / "plain.safetensors")
    dist.barrier()
    written = checkpoint.load_dequantized(path / "epoch=1.fp8.safetensors")
    written = {key.removeprefix("net."): value for key, value in written.items()}
    assert_same_state(written, checkpoint.load_dequantized(path / "plain.safetensors"))


@on_ranks(2)
def test_ddp_strategy(tmp_path):
    check("delayed", None, tmp_path)


@pytest.mark.parametrize("fp8_all_gather", [False, True])
@on_ranks(2)
def test_model_parallel_strategy_with_fsdp2(fp8_all_gather, tmp_path):
    check(DelayedScaling(fp8_all_gather=fp8_all_gather), 1, tmp_path)


@on_ranks(2)
def test_model_parallel_strategy_with_tensor_parallelism(tmp_path):
    check("delayed", 2, tmp_path)


@on_ranks(4)
def test_model_parallel_strategy_in_two_dimensions(tmp_path):
    check(DelayedScaling(fp8_all_gather=True), 2, tmp_path)
