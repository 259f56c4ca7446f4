"""Real DeepSpeed on two gloo ranks. Its optimizers step flat fp32 copies of the weights."""

import pytest
import torch
import torch.distributed as dist

import fp8train
from tests.distributed.common import converted, deepspeed_on_cpu, own_batch
from tests.distributed.launch import on_ranks
from tests.support import assert_same_state


def train(stage, recipe, end_steps):
    deepspeed = deepspeed_on_cpu()
    model = converted(recipe)
    groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (1, 2)]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5},
    }
    optimizer = torch.optim.AdamW(groups, 1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if end_steps == "attach":
        fp8train.attach(engine, engine.optimizer)
    losses = []
    for microbatch in range(8):
        x = own_batch(microbatch % 2)[0].bfloat16()
        loss = (engine(x) - x).float().square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    engine.destroy()
    return losses, fp8train.fp8_state_dict(model)


@pytest.mark.parametrize("end_steps", ["by itself", "attach"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@on_ranks(2)
def test_scales_advance_and_cached_weights_follow_the_steps(stage, end_steps):
    losses, state = train(stage, {"cache_weight": True}, end_steps)
    histories = [value for key, value in state.items() if key.endswith("history")]
    assert {int(history.count_nonzero()) for history in histories} == {4}
    assert losses == train(stage, "delayed", end_steps)[0] and losses[-2] < 0.7 * losses[0]
    if end_steps == "attach":
        states = [None, None]
        dist.all_gather_object(states, state)
        assert_same_state(*states)
