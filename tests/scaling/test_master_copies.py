"""Optimizers that step copies of the weights. tests/distributed has DeepSpeed itself."""

import copy

import pytest
import torch
from torch import nn

from fp8train import attach, convert, fp8_state_dict, load_fp8_state_dict, update_scales
from fp8train.scaling import tracing
from tests.support import assert_same_state


def build(seed=0, dtype=torch.bfloat16, frozen=False, zeros=False, **fields):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32), nn.Linear(32, 32))
    convert(model.to(dtype), {"cache_weight": True, **fields}, exclude="3")
    if zeros:
        nn.init.zeros_(model[2].weight)
    model[:3].requires_grad_(not frozen)
    return model


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class Separate:
    def __init__(self, model):
        self.originals = trainable(model)
        self.masters = self.copies(model)
        self.optimizer = torch.optim.SGD(self.masters, 0.5)

    def copies(self, model):
        return [nn.Parameter(p.detach().float().clone()) for p in self.originals]

    def step(self):
        for master, original in zip(self.masters, self.originals, strict=True):
            master.grad = original.grad.float() / 2
        self.optimizer.step()
        for master, original in zip(self.masters, self.originals, strict=True):
            original.data.copy_(master)
            original.grad = None


class WholeModel(Separate):
    def copies(self, model):
        return trainable(copy.deepcopy(model).float())


class Mixed(Separate):
    """As in Megatron, some parameters are stepped directly."""

    def copies(self, model):
        return [*super().copies(model)[:-1], self.originals[-1]]

    def step(self):
        self.originals, self.masters = self.originals[:5], self.masters[:5]
        super().step()


class Flat(Separate):
    def copies(self, model):
        return [nn.Parameter(torch.cat([p.detach().float().flatten() for p in self.originals]))]

    def step(self):
        (master,) = self.masters
        master.grad = torch.cat([p.grad.float().flatten() for p in self.originals]) / 2
        self.optimizer.step()
        parts = master.split([p.numel() for p in self.originals])
        for part, original in zip(parts, self.originals, strict=True):
            original.data.copy_(part.view_as(original))
            original.grad = None


def backward(model, step):
    dtype = next(model.parameters()).dtype
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(step)).to(dtype)
    (model(x) - x).float().square().mean().backward()


def train(model, stepper, steps, after=lambda model: None):
    for step in steps:
        backward(model, step)
        stepper.step()
        after(model)


def everything(model):
    return {**model.state_dict(), **fp8_state_dict(model)}


def steps_seen(model):
    return int(fp8_state_dict(model)["0.weight.e4m3.history"].count_nonzero())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Separate, {}),
        (Separate, {"dtype": torch.float32}),
        (Separate, {"dtype": torch.float16}),
        (Separate, {"frozen": True}),
        (Separate, {"zeros": True}),
        (WholeModel, {}),
        (Mixed, {}),
        (Flat, {}),
        (Flat, {"frozen": True}),
    ],
)
def test_training_is_that_of_a_loop_that_ends_its_steps_by_hand(
    kind, options, attached, monkeypatch
):
    monkeypatch.setattr(tracing, "has_compiled", False)
    model, expected = build(**options), build(**options, cache_weight=False)
    stepper = kind(model)
    if attached:
        attach(model, stepper.optimizer)
    for step in range(3):
        train(model, stepper, [step])
        assert steps_seen(model) == step + 1
    got = copy.deepcopy(everything(model))
    train(expected, kind(expected), range(3), update_scales)
    assert_same_state(got, everything(expected))


@pytest.mark.parametrize("kind", [Separate, Flat])
def test_a_compiled_model_advances_too(kind):
    torch.compiler.reset()
    model = build()
    train(torch.compile(model, backend="aot_eager", fullgraph=True), kind(model), range(3))
    assert steps_seen(model) == 3


@pytest.mark.parametrize("kind", [Separate, Flat])
def test_resuming_is_exact(kind):
    model, resumed = build(dtype=torch.float32), build(1, dtype=torch.float32)
    train(model, stepper := kind(model), range(2))
    resumed.load_state_dict(model.state_dict())
    load_fp8_state_dict(resumed, fp8_state_dict(model))
    train(model, stepper, range(2, 4))
    train(resumed, kind(resumed), range(2, 4))
    assert_same_state(everything(resumed), everything(model))


@pytest.mark.parametrize("kind", [Separate, Flat])
def test_two_models_of_one_shape_each_follow_their_own_copies(kind):
    actor, critic = build(0), build(1)
    steppers = kind(actor), kind(critic)
    for step in range(3):
        critic(torch.ones(4, 32).bfloat16())
        train(actor, steppers[0], [step])
        assert (steps_seen(actor), steps_seen(critic)) == (step + 1, step)
        train(critic, steppers[1], [step])


def test_a_plain_model_is_no_copy_even_if_it_starts_as_one():
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Linear(32, 32))
    model, stranger = copy.deepcopy(twin), nn.Sequential(nn.Linear(32, 32))
    convert(model)
    for one in (model, twin, stranger):
        backward(one, 0)
    for parameters in (twin.parameters(), stranger.parameters(), [nn.Parameter(torch.ones(9))]):
        torch.optim.SGD(parameters).step()
    assert steps_seen(model) == 0


@pytest.mark.parametrize("kind", [Separate, Flat])
def test_copies_take_over_from_an_optimizer_that_has_stopped(kind):
    model = build()
    train(model, own := torch.optim.SGD(model.parameters(), 0.0), [0])
    train(model, kind(model), range(4))
    assert steps_seen(model) == 4
    train(model, own, [0])
    assert steps_seen(model) == 5


@pytest.mark.parametrize("other", ["twin", "vectors"])
def test_a_model_that_accumulates_is_not_taken_over(other):
    model = build()
    twin = [nn.Parameter(p.detach().float()) for p in model.parameters()]
    other = torch.optim.SGD(twin if other == "twin" else nn.LayerNorm(1000).parameters())
    own = torch.optim.SGD(model.parameters(), 0.0)
    other.step()
    for step in range(3):
        train(model, own, [step])
        train(model, other, range(4))
        assert steps_seen(model) == step + 1


def test_two_models_that_wait_together_are_told_apart_later():
    models = build(0), build(1)
    steppers = [Flat(model) for model in models]
    for model in models:
        backward(model, 0)
    for stepper in steppers:
        stepper.step()
    train(models[1], steppers[1], range(2))
    backward(models[1], 0)
    train(models[0], steppers[0], range(3))
    assert [steps_seen(model) for model in models] == [4, 3]


def test_a_flat_copy_of_part_of_a_model_advances_it():
    model = build()
    train(model, Flat(model[0]), range(2))
    assert steps_seen(model) == 2
