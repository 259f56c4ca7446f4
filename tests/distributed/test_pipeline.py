"""A real zero-bubble schedule, which splits each backward pass in two."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.nn.functional import mse_loss

import fp8train
from tests.distributed.launch import on_ranks
from tests.split_backward_support import ROWS, WIDTH, Stage, counted, keep_graphs, outcome
from tests.support import assert_same_state

STAGES, MICROBATCHES = 4, 2


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
@on_ranks(2)
def test_a_zero_bubble_schedule_runs_three_gemms_and_equals_one_process(recipe):
    whole = torch.nn.Sequential(*(Stage(recipe) for _ in range(STAGES)))
    own = {i: keep_graphs(copy.deepcopy(whole[i])) for i in range(dist.get_rank(), STAGES, 2)}
    # Given examples, a stage makes no pass of its own to find the shapes.
    stages = [
        pipelining.PipelineStage(
            module,
            i,
            STAGES,
            torch.device("cpu"),
            input_args=torch.empty(ROWS, WIDTH, requires_grad=i > 0),
            output_args=torch.empty(ROWS, WIDTH, requires_grad=True),
        )
        for i, module in own.items()
    ]
    pipeline = pipelining.ScheduleInterleavedZeroBubble(
        stages, MICROBATCHES, mse_loss, scale_grads=False
    )
    alone = dist.new_subgroups(1)[0]
    for _ in range(2):
        x, target = torch.randn(2, MICROBATCHES * ROWS, WIDTH)
        with counted() as counts:
            pipeline.step(*([x] if 0 in own else []), target=target if 3 in own else None)
        for rows, expected in zip(x.split(ROWS), target.split(ROWS), strict=True):
            mse_loss(whole(rows), expected).backward()

        calls = MICROBATCHES * len(own) * Stage.LAYERS
        first = MICROBATCHES if 0 in own else 0  # the first layer's input has no gradient
        assert counts == {"gemms": 3 * calls - first, "rowwise": calls - first, "columnwise": calls}
        for i, module in own.items():
            assert_same_state(outcome(module), outcome(whole[i]))
        for module in (whole, *own.values()):
            fp8train.update_scales(module, alone)
            module.zero_grad()
