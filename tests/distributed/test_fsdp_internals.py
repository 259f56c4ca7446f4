"""FSDP's private names: each still exists, and one file has them all."""

import re
from pathlib import Path

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import _CHECKPOINT_WRAPPED_MODULE
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.distributed.tensor import Shard, distribute_tensor

import fp8train
from fp8train.distributed import fsdp_internals
from fp8train.scaling.scaled_module import plain_name
from tests.distributed.common import mesh
from tests.distributed.launch import on_ranks

SOURCE = Path(fsdp_internals.__file__)
NAMES = {
    "module": "_is_fsdp_managed_module _get_fsdp_state",
    "unit": "fsdp_params is_unsharded _training_state _to_sharded",
    "record": "_module_info sharded_param _orig_size padded_sharded_param_size mesh_info "
    "post_forward_mesh_info fsdp_placement all_gather_outputs _unsharded_param _init_extensions "
    "_sharded_local_tensor",
}


@on_ranks(2)
def test_torch_still_has_every_name_and_means_the_same_by_it():
    module = torch.nn.Linear(8, 5, bias=False)
    fully_shard(module, mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    module(torch.ones(8)).sum().backward()
    (found,) = fsdp_internals.sharded_parameters(module)
    for owner, names in zip((module, found._unit, found._record), NAMES.values(), strict=True):
        assert [name for name in names.split() if not hasattr(owner, name)] == []
    assert hasattr(type(found._unit._training_state), "PRE_BACKWARD")
    assert found._record.mesh_info.shard_mesh_size == found.group.size() == 2
    assert fsdp_internals.is_managed(module) and found.parameter is module.weight
    assert found.places == [(module, "weight")] and found.why_not_in_rows() == ""
    assert (found.shape, found.padded_shard_shape) == ((5, 8), (3, 8))
    assert (found.compute_dtype, found.compute_device.type) == (torch.bfloat16, "cpu")


@on_ranks(2)
def test_the_layout_of_a_gathered_parameter_is_the_one_before_sharding():
    grid, module = mesh(dp=1, tp=2), torch.nn.Linear(8, 6)
    module.weight = torch.nn.Parameter(distribute_tensor(module.weight, grid["tp"], [Shard(0)]))
    weight, bias = fsdp_internals.sharded_parameters(fully_shard(module, mesh=grid["dp"]))
    assert weight.gathered_layout == (grid["tp"], (Shard(0),)) and bias.gathered_layout is None


def test_no_other_file_has_one():
    names = [*" ".join(NAMES.values()).split(), "_unsharded_dtensor_spec", "_tp_spec"]
    names += ["_flat_param", "_param_infos", "_shard_param_infos", "_local_shard"]  # FSDP1's
    pattern = re.compile(rf"\b({'|'.join(names)})\b")
    files = Path(fp8train.__file__).parent.rglob("*.py")
    assert [file for file in files if pattern.search(file.read_text(encoding="utf-8"))] == [SOURCE]


def test_plain_names_drop_torchs_wrappers():
    assert plain_name(f"a.{FSDP_WRAPPED_MODULE}.{_CHECKPOINT_WRAPPED_MODULE}.b") == "a.b"
