"""The hook on all optimizers: its cost, threads, steps within backward, and missing steps."""

import copy
import cProfile
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8train import Fp8Linear, attach, convert, fp8_state_dict, revert, update_scales
from fp8train.scaling import caster
from tests.support import assert_same_state


def build(depth, frozen_every=0):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)))
    for layer in model[::frozen_every] if frozen_every else ():
        layer.requires_grad_(False)
    convert(model)
    return model


def one_optimizer_each(model):
    return {p: torch.optim.SGD([p], 0.1) for p in model.parameters() if p.requires_grad}


@pytest.mark.parametrize("kind", ["trained", "half frozen", "attached", "both", "beside"])
def test_one_optimizer_per_parameter_takes_linear_work(kind):
    def calls(depth):
        model = build(depth, {"half frozen": 2, "both": 2, "beside": 1}.get(kind, 0))
        plain = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))
        optimizers = one_optimizer_each(plain if kind == "beside" else model).values()
        for optimizer in optimizers if kind in ("attached", "both") else ():
            attach(model, optimizer)
        if kind in ("attached", "both"):  # an attachment walks its model once
            model.eval()(torch.ones(1, 8))
            model.train()
            for optimizer in optimizers:
                optimizer.step()
        profile = cProfile.Profile()
        for _ in range(2):
            model(torch.ones(1, 8))
            profile.runcall(lambda: [optimizer.step() for optimizer in optimizers])
        histories = [v for k, v in fp8_state_dict(model).items() if "weight.e4m3.history" in k]
        assert {int(history.count_nonzero()) for history in histories} == {2}
        revert(model)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)
    assert calls(102) < 3.3 * calls(34)


@pytest.mark.parametrize("attached", [False, True])
def test_steps_within_backward_end_with_it(attached):
    def train(model, optimizers):
        for x in torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(0)):
            for layer in model:
                x = checkpoint(layer, x, use_reentrant=False)
            x.square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return {**model.state_dict(), **fp8_state_dict(model)}

    model = build(5, frozen_every=2)
    optimizers = one_optimizer_each(model)
    for parameter in optimizers:
        if attached:
            attach(model, optimizers[parameter])
        parameter.register_post_accumulate_grad_hook(
            lambda p: optimizers[p].step() or optimizers[p].zero_grad()
        )
    expected = build(5, frozen_every=2)
    assert_same_state(train(model, []), train(expected, one_optimizer_each(expected).values()))


def test_threads_convert_copy_revert_and_train_at_once():
    def churn():
        for _ in range(20):
            model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8))).requires_grad_(False)
            convert(model)
            revert(copy.deepcopy(model))

    def train(model):
        optimizer = torch.optim.SGD(model[1].parameters(), 0.01)
        for step in range(40):
            model(torch.full((2, 8), 1.0 + step)).sum().backward()
            optimizer.step()
        return fp8_state_dict(model)

    models, interval = [build(2, frozen_every=2) for _ in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(churn), *(pool.submit(train, model) for model in models[1:])]
            _, *states = (job.result() for job in jobs)
    finally:
        sys.setswitchinterval(interval)
    expected = train(models[0])
    for state in states:
        assert_same_state(state, expected)


def stall_warnings(model, passes, after=lambda: None):
    """The number of each pass that warned, from 1."""
    found = []
    for number in range(1, passes + 1):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(model(torch.ones(1, 8))).sum().backward()
        found += [number for one in caught if "update_scales(model)" in str(one.message)]
        after()
    return found


@pytest.mark.parametrize("compiled", [False, True])
def test_scales_that_stand_still_warn_once(compiled, monkeypatch):
    monkeypatch.setattr(caster, "STALL_PASSES", 6)
    model = build(2)
    if compiled:
        torch.compiler.reset()
        model.compile(backend="aot_eager", fullgraph=True)
    assert stall_warnings(model, 6) == []
    update_scales(model)
    assert stall_warnings(model, 10) == [7]
    assert stall_warnings(model, 10, lambda: update_scales(model)) == []
    revert(model)
    assert stall_warnings(model, 10) == []


def test_steps_that_pass_a_layer_by_warn_sooner_than_accumulation_does():
    other = torch.optim.SGD(nn.Linear(2, 2).parameters())
    assert stall_warnings(build(1), 40, other.step) == [33]
    assert stall_warnings(build(1), 40) == []
    assert stall_warnings(Fp8Linear(8, 8, recipe="rowwise"), 40, other.step) == []


def test_the_hooks_take_other_peoples_unusual_optimizers():
    class Comparable(torch.optim.SGD):
        def __eq__(self, other):
            return self.defaults == other.defaults

    model, nested = build(1), torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    others = [*nn.LazyLinear(8).parameters(), nn.Parameter(nested)]
    optimizer = Comparable(model.parameters())
    optimizer.param_groups[0]["params"] += others
    model(torch.ones(1, 8)).sum().backward()
    optimizer.step()
    assert fp8_state_dict(model)["0.input.e4m3.history"].count_nonzero() == 1


def test_a_second_small_attached_optimizer_takes_the_frozen_layers_over():
    model = build(20, frozen_every=1)
    optimizers = [torch.optim.SGD([nn.Parameter(torch.ones(1))]) for _ in range(2)]
    for number, optimizer in enumerate(optimizers, 1):
        attach(model, optimizer)
        for _ in range(2):
            model(torch.ones(1, 8))
            optimizer.step()
        assert fp8_state_dict(model)["9.input.e4m3.history"].count_nonzero() == 2 * number
