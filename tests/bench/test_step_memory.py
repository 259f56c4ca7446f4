"""The count of a whole step's bytes, against what the CPU's allocator hands out for a real one."""

import gc
import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fp8train.bench import step_memory, suite
from fp8train.bench.step_memory import BASELINE, SETUPS, Llama
from fp8train.cli import main

pytestmark = pytest.mark.slow

# The logits put the peak at the loss, away from the reference backend's temporaries.
SMALL = Llama(2, 128, 256, 4, 2, vocabulary=1024, tied=False, length=64)
TINY = Llama(1, 64, 128, 2, 1, vocabulary=64, tied=True, length=16)


def allocated_on_the_cpu(setup, batch):
    """The peak of a second step on real tensors, with transformers' own attention."""

    def prepare(model):
        model.set_attn_implementation("sdpa")
        setup.prepare(model)

    cpu = torch.device("cpu")
    step_memory.training(TINY, setup, 1, cpu)()  # what a process allocates once does not count
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step = step_memory.training(SMALL, setup._replace(prepare=prepare), batch, cpu)
        step()
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("name", [BASELINE, "ours"])
def test_the_count_is_what_a_real_step_allocates(name):
    counted = step_memory.counted_peak(SMALL, SETUPS[name], 8)
    assert counted == pytest.approx(allocated_on_the_cpu(SETUPS[name], 8), rel=0.001)


def test_llama_3_8b_meets_the_target_where_state_and_activations_weigh_the_same():
    llama = step_memory.LLAMAS["Llama-3-8B"]
    # An eighth of its depth and of its vocabulary keep the proportions.
    llama = llama._replace(layers=llama.layers // 8, vocabulary=llama.vocabulary // 8)
    batch, state, activations = step_memory.balance(llama)
    assert activations == pytest.approx(state, rel=0.05)
    ours, baseline = (step_memory.counted_peak(llama, SETUPS[n], batch) for n in ("ours", BASELINE))
    assert ours <= 0.6 * baseline


def test_bench_prints_and_scores_the_whole_step(monkeypatch, capsys):
    rows = step_memory.peaks("cpu", TINY, "Llama-3-8B")
    stored, recomputed = (row["bytes"] for row in rows)
    assert list(stored) == ["ours", BASELINE, "bf16 AdamW", "torchao"]
    assert recomputed["ours"] < stored["ours"] < stored[BASELINE] == recomputed[BASELINE]
    ((target, mean, _),) = (scored for scored in suite.score(rows) if scored[2])
    assert (target.least, mean) == pytest.approx((1 / 0.6, stored[BASELINE] / stored["ours"]))

    monkeypatch.setattr(suite, "run_jobs", lambda jobs, **_: [(job, rows, None) for job in jobs])
    assert main(["bench", "--only", "whole step, Llama-3-8B"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("times the bytes of torchao, counted by storage") == 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU's allocator")
@pytest.mark.parametrize("name", [BASELINE, "ours"])
def test_the_count_is_what_a_gpu_allocates(name):
    llama = Llama(4, 1024, 3584, 8, 2, vocabulary=8192, tied=False)
    counted = step_memory.counted_peak(llama, SETUPS[name], 8)
    assert counted == pytest.approx(step_memory.allocated_peak(llama, SETUPS[name], 8), rel=0.1)
