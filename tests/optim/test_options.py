"""`Fp8AdamW` among torch's tools, and what it refuses."""

import inspect

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.optim import AdamW, lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode

import fp8train
from fp8train.optim import Fp8AdamW
from tests.optim.support import (
    assert_same_run,
    exact_weight,
    give_gradients,
    members,
    parameters,
    run,
    snapshot,
)
from tests.support import assert_same_state, relative_error

TWO = [(32, 128), (40,)]


def test_it_has_adamws_arguments_and_defaults():
    theirs, ours = (inspect.signature(kind).parameters.values() for kind in (AdamW, Fp8AdamW))
    described = [[(one.name, one.kind, one.default) for one in side] for side in (theirs, ours)]
    assert described[1][: len(theirs)] == described[0]


@pytest.mark.parametrize("rate", [float, torch.tensor, lambda value: torch.tensor([value])])
def test_groups_a_scheduler_and_missing_gradients_work_as_in_adamw(rate):
    def trained(kind, dtype, rate):
        own = parameters(dtype, TWO * 2)
        optimizer = kind([{"params": own[:2], "weight_decay": 0.5}], lr=rate(0.01))
        optimizer.add_param_group({"params": own[2:], "lr": rate(0.1), "eps": 0.5})
        # This one also cycles the first beta.
        schedule = lr_scheduler.OneCycleLR(optimizer, [0.02, 0.1], total_steps=8)
        for step in range(7):
            give_gradients(own, step)
            own[step % 4].grad = None
            optimizer.step()
            schedule.step()
        return optimizer

    ours, oracle = trained(Fp8AdamW, torch.bfloat16, rate), trained(AdamW, torch.float64, float)
    starts = parameters(torch.float64, TWO * 2)
    for got, expected, start in zip(members(ours), members(oracle), starts, strict=True):
        error = relative_error(exact_weight(ours, got) - start, expected - start)
        assert error < (0.04 if got.dim() == 2 else 1e-4)
        assert ours.state[got]["step"] == oracle.state[expected]["step"]


def test_a_parameter_without_a_gradient_gets_no_state_and_no_decay():
    frozen = nn.Parameter(torch.ones(4, dtype=torch.int8), requires_grad=False)
    optimizer = Fp8AdamW([*parameters(shapes=TWO), frozen])
    before = snapshot(optimizer)
    optimizer.step()
    assert_same_state(snapshot(optimizer), before)


def test_a_grad_scaler_unscales_clips_and_skips():
    def trained(scaler, overflows):
        optimizer = Fp8AdamW(own := parameters(torch.float32, TWO))
        for size in (1.0, *[torch.inf] * overflows, 3.0):
            optimizer.zero_grad()
            scaler.scale(sum(parameter.sin().sum() for parameter in own) * size).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(own, 100.0)
            scaler.step(optimizer)
            scaler.update()
        return optimizer

    plain = trained(torch.GradScaler("cpu", enabled=False), False)
    assert_same_run(trained(torch.GradScaler("cpu"), True), plain)


def test_a_closure_runs_with_gradients_and_a_stale_graph_is_noticed():
    [weight] = parameters(shapes=TWO[:1])
    optimizer, stale = Fp8AdamW([weight]), weight.square().sum()

    def closure():
        (loss := weight.sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).requires_grad and weight in optimizer.state
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_compiled_step_autocast_and_defaults_change_no_bit():
    optimizer = Fp8AdamW(parameters(shapes=TWO))
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    torch.set_default_dtype(torch.float64)
    try:
        for step in range(3):
            torch.set_default_dtype(torch.float32)
            give_gradients(members(optimizer), step)
            torch.set_default_dtype(torch.float64)
            with torch.autocast("cpu"), torch.device("meta"):
                optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_run(optimizer, run(Fp8AdamW(parameters(shapes=TWO))))


def test_a_step_reads_no_value_on_the_host():
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten._local_scalar_dense.default
            return func(*args, **(kwargs or {}))

    betas = torch.tensor(0.9), torch.tensor(0.99)
    optimizer = Fp8AdamW(parameters(shapes=TWO), torch.tensor(0.1), betas)
    with NoReads():
        run(optimizer)
    assert [int(state["step"]) for state in optimizer.state.values()] == [3, 3]


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode])
def test_tensors_without_values_get_their_state(mode):
    with mode():
        weight = nn.Parameter(torch.empty(64, 256, dtype=torch.bfloat16))
        weight.grad = torch.empty_like(weight)
        (optimizer := Fp8AdamW([weight])).step()
    assert optimizer.state[weight]["exp_avg_sq_spans"].shape == (64, 2)


def test_its_step_advances_scales_and_ends_cached_casts():
    def trained(recipe):
        torch.manual_seed(0)
        layer = fp8train.Fp8Linear(128, 32, dtype=torch.bfloat16, recipe=recipe)
        optimizer = Fp8AdamW(layer.parameters(), lr=0.01)
        for x in torch.randn(3, 8, 128, dtype=torch.bfloat16):
            layer(x).square().sum().backward()
            optimizer.step()
        assert fp8train.fp8_state_dict(layer)["weight.e4m3.history"].count_nonzero() == 3
        return optimizer

    assert_same_run(trained({"cache_weight": True}), trained("delayed"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "no AMSGrad"),
        ({"differentiable": True}, "not differentiable"),
        ({"lr": -1.0}, "lr must be"),
        ({"lr": "1e-3"}, "lr must be"),
        ({"lr": torch.ones(2)}, "lr must be one number"),
        ({"eps": float("nan")}, "eps must be"),
        ({"weight_decay": -0.1}, "weight_decay must be"),
        ({"betas": (0.9, 1.0)}, "each of betas"),
        ({"betas": 0.9}, "two numbers"),
        ({"correction": "no"}, "True or False"),
        ({"seed": 0.5}, "integer"),
    ],
)
def test_a_bad_option_is_refused_in_a_group_too(options, message):
    first, second = parameters(shapes=TWO)
    with pytest.raises(ValueError, match=message):
        Fp8AdamW([first], **options)
    optimizer = Fp8AdamW([first])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [second], **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_that_it_cannot_update_are_refused():
    from torch.testing._internal.two_tensor import TwoTensor

    for tensor, message in [
        (torch.ones(4, dtype=torch.complex64), "no complex"),
        (torch.ones(4).to(torch.float8_e4m3fn), "not torch.float8"),
        (torch.ones(4).to_sparse(), "not torch.sparse"),
        (TwoTensor(torch.ones(4), torch.ones(4)), "inside a TwoTensor"),
    ]:
        with pytest.raises(TypeError, match=message):
            Fp8AdamW([nn.Parameter(tensor)])
    with pytest.raises(ValueError, match="listed twice"):
        Fp8AdamW(parameters(shapes=TWO) * 2)
    with pytest.raises(ValueError, match="unknown backend"):
        Fp8AdamW(parameters(shapes=TWO), backend="cuda")


def test_a_sparse_gradient_is_refused_before_anything_changes():
    embedding = nn.Embedding(64, 128, sparse=True)
    optimizer = run(Fp8AdamW([*parameters(shapes=TWO), embedding.weight]))
    embedding.zero_grad()
    embedding(torch.tensor([1])).sum().backward()
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match="sparse=False"):
        optimizer.step()
    assert_same_state(snapshot(optimizer), before)
