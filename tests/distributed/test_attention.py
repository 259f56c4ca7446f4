"""Converted `nn.MultiheadAttention` under FSDP2."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fp8train
from fp8train.recipes import DelayedScaling
from tests.distributed.common import WIDTH, optimizer_for, shard, snapshot, train
from tests.distributed.launch import on_ranks
from tests.support import assert_same_state


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([nn.TransformerDecoderLayer(WIDTH, 2, WIDTH, dropout=0.0)])
        self.pool = nn.MultiheadAttention(WIDTH, 2, kdim=16, vdim=16)

    def forward(self, x):
        x = self.blocks[0](x, x.flip(0))
        return self.pool(x, x[..., :16], x[..., 16:])[0]


@pytest.mark.parametrize("fp8_all_gather", [False, True])
@on_ranks(2)
def test_fsdp2_equals_ddp(fp8_all_gather):
    sharded, whole = shard(Attending()), Attending()
    report = fp8train.convert(sharded, DelayedScaling(fp8_all_gather=fp8_all_gather))
    fp8train.convert(whole)
    train(sharded, optimizer_for(sharded))
    train(DistributedDataParallel(whole), optimizer_for(whole))
    assert_same_state(snapshot(sharded), snapshot(whole))
    assert "FSDP gathers 2 weights in high precision" in str(report) or not fp8_all_gather
    assert ("FSDP gathers 8 weights in FP8" in str(report)) == fp8_all_gather
