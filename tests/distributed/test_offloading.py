"""Offloaded shards on a group that, like NCCL's, takes no CPU tensors.

The lazy device stands for the GPU. Gloo does the work, on copies.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

import fp8train
from fp8train import checkpoint
from fp8train.distributed import fsdp
from fp8train.recipes import DelayedScaling
from tests.distributed.common import converted, optimizer_for, shard, train
from tests.distributed.launch import on_ranks
from tests.second_device import second_device
from tests.support import assert_same_state


def offloaded(model):
    return shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False))


@contextlib.contextmanager
def mesh_on_the_second_device():
    """Yields the names of the collectives that ran."""
    device, calls = second_device(), []
    real_type, full_tensor, all_reduce = (
        DeviceMesh.device_type,
        DTensor.full_tensor,
        dist.all_reduce,
    )

    def check(name, tensor):
        assert tensor.device == device, f"{name} got a tensor on {tensor.device}"
        calls.append(name)

    def checked_full_tensor(tensor):
        check("full_tensor", tensor._local_tensor)
        with mock.patch.object(DeviceMesh, "device_type", real_type):
            return full_tensor(tensor.cpu())

    def checked_all_reduce(tensor, *args):
        check("all_reduce", tensor)
        all_reduce(copy := tensor.cpu(), *args)
        tensor.copy_(copy)

    module = SimpleNamespace(current_device=lambda: device.index)
    with (
        mock.patch.object(DeviceMesh, "device_type", device.type),
        mock.patch.object(torch, "get_device_module", return_value=module),
        mock.patch.object(DTensor, "full_tensor", checked_full_tensor),
        mock.patch.object(dist, "all_reduce", checked_all_reduce),
    ):
        yield calls


class Centered(nn.Module):
    """Stands for any parametrization that needs the other ranks' shards."""

    def forward(self, weight):
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        return whole - whole.mean(0)


@pytest.mark.parametrize("parametrized", [False, True])
@on_ranks(2)
def test_saving_gathers_on_the_device_of_the_mesh(parametrized, tmp_path):
    model = converted()
    if parametrized:
        parametrize.register_parametrization(model.stem, "weight", Centered())
    if dist.get_rank() == 0:
        checkpoint.save(model, tmp_path / "single.safetensors")
    offloaded(model)
    with mesh_on_the_second_device() as calls:
        checkpoint.save(model, tmp_path / "offloaded.safetensors")
    assert calls.count("full_tensor") >= len(model.state_dict())
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}


@on_ranks(2)
def test_scales_are_reduced_on_the_device_of_the_mesh():
    model, expected = (offloaded(converted(DelayedScaling(fp8_all_gather=True))) for _ in range(2))
    for one in (model, expected):
        train(one, optimizer_for(one), range(1))
    with mesh_on_the_second_device() as calls:
        optimizer_for(model)
        fp8train.update_scales(model)
    assert calls == ["all_reduce"] * 2
    state = {key: value.cpu() for key, value in fp8train.fp8_state_dict(model).items()}
    assert_same_state(state, fp8train.fp8_state_dict(expected))


def test_amaxes_of_offloaded_and_resident_shards_go_into_one_message():
    device, shards = second_device(), [torch.tensor([1.0, -3.0]), torch.tensor([2.0])]
    weights = [SimpleNamespace(shard=shards[0]), SimpleNamespace(shard=shards[1].to(device))]
    amaxes = fsdp.local_amaxes(weights, device)
    assert amaxes.device == device and amaxes.tolist() == [3, 2]
