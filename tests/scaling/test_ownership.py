"""Which optimizers advance a layer."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from fp8train import Fp8Linear, attach, convert, fp8_state_dict, revert
from tests.support import assert_same_state


def frozen_then_trainable(first=nn.Linear, second=nn.Linear):
    return nn.Sequential(first(8, 8).requires_grad_(False), second(8, 8))


def converted(model=None):
    model = frozen_then_trainable() if model is None else model
    convert(model)
    return model


def backbone():
    return converted(nn.Sequential(nn.Linear(8, 8)).requires_grad_(False))


def sgd(*modules):
    return torch.optim.SGD([p for m in modules for p in m.parameters() if p.requires_grad])


def run(forward):
    forward(torch.randn(4, 8, requires_grad=True)).sum().backward()


def steps_seen(model):
    """By the model's first layer."""
    state = fp8_state_dict(model)
    return next(int(state[k].count_nonzero()) for k in state if k.endswith("weight.e4m3.history"))


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def used(model):
    with torch.no_grad():
        model.eval()(torch.randn(4, 8))
    return model.train()


def hand_built():
    return frozen_then_trainable(Fp8Linear, Fp8Linear)


def adapter_added_later():
    return backbone().append(nn.Linear(8, 8))


MODELS = {
    "converted": converted,
    "hand-built": hand_built,
    "hand-built copy": lambda: copy.deepcopy(used(hand_built())),
    "adapter added later": adapter_added_later,
    "plain head outside": lambda: nn.Sequential(backbone(), nn.Linear(8, 8)),
    "converted head outside": lambda: nn.Sequential(backbone(), Fp8Linear(8, 8)),
    "compiled": lambda: compiled(converted()),
    "compiled copy": lambda: compiled(copy.deepcopy(converted())),
    "compiled pickle": lambda: compiled(pickle.loads(pickle.dumps(converted()))),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_a_frozen_layer_follows_the_optimizers_of_its_own_model_only(build):
    mine, others = build(), [build(), nn.Linear(8, 8)]
    run(mine)
    before = fp8_state_dict(mine)
    for other in others:
        optimizer = sgd(other)
        for _ in range(3):
            run(other)
            optimizer.step()
    assert_same_state(fp8_state_dict(mine), before)
    sgd(mine).step()
    assert (steps_seen(mine), steps_seen(others[0])) == (1, 3)


def test_a_copy_and_its_original_are_two_models():
    original = converted()
    twin = copy.deepcopy(original)
    run(original), run(twin)
    sgd(twin).step()
    assert (steps_seen(original), steps_seen(twin)) == (0, 1)


def test_a_model_accumulates_while_another_steps():
    slow, fast = converted(), converted()
    optimizers = sgd(slow), sgd(fast)
    for step in range(1, 9):
        run(slow), run(fast)
        optimizers[1].step()
        if step % 4 == 0:
            optimizers[0].step()
    assert (steps_seen(slow), steps_seen(fast)) == (2, 8)


@pytest.mark.parametrize("head", [nn.Linear, Fp8Linear])
def test_a_model_with_nothing_to_train_follows_any_optimizer(head):
    base, head = backbone(), head(8, 8)
    run(lambda x: head(base(x)))
    sgd(head).step()
    assert steps_seen(base) == 1


def test_attach_names_the_optimizer_of_a_model_with_nothing_to_train():
    base, optimizer = backbone(), sgd(nn.Linear(8, 8))
    attach(base, optimizer)
    run(base)
    sgd(nn.Linear(8, 8)).step()
    assert steps_seen(base) == 0
    optimizer.step()
    assert steps_seen(base) == 1


def test_a_model_frozen_for_anothers_steps_waits_for_its_own():
    generator, critic = converted(nn.Sequential(nn.Linear(8, 8))), nn.Linear(8, 8)
    own, other = sgd(generator), sgd(critic)
    for steps in (1, 2):
        run(generator.requires_grad_(True))
        own.step()
        for _ in range(3):
            run(generator.requires_grad_(False))
            other.step()
        assert steps_seen(generator) == steps


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_a_lone_prompt_advances_a_deep_frozen_model_at_every_step(wrap):
    model = converted(nn.Sequential(*(nn.Linear(8, 8) for _ in range(17))).requires_grad_(False))
    prompt, first = nn.Parameter(torch.randn(4, 8)), wrap(model[0])
    optimizer = torch.optim.SGD([prompt])
    for step in range(1, 4):
        first(prompt).sum().backward()
        optimizer.step()
        assert steps_seen(model) == step


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(model.state_dict(), assign=True),
        lambda model: model[1]._parameters.update(copy.deepcopy(model[1]._parameters)),
        lambda model: parametrizations.weight_norm(model[1]),
    ],
    ids=["assigned", "swapped behind torch's back", "parametrized"],
)
def test_new_parameters_and_their_new_optimizer_are_found(change):
    model = converted()
    run(model)
    (old := sgd(model)).step()
    change(model)
    run(model)
    sgd(model).step()
    assert fp8_state_dict(model)["1.weight.e4m3.history"].count_nonzero() == 2
    assert steps_seen(model) == 2 and old.param_groups


def test_an_optimizer_joins_a_model_by_gaining_its_parameters():
    model, optimizer = converted(), sgd(nn.Linear(8, 8))
    run(model)
    optimizer.step()
    optimizer.add_param_group({"params": model[1].parameters()})
    optimizer.step()
    assert steps_seen(model) == 1


def test_models_are_not_walked_at_every_step():
    model, idle = converted(), backbone()
    optimizer = sgd(model)
    run(model), run(idle)
    optimizer.step()
    with mock.patch.object(nn.Sequential, "named_modules", side_effect=AssertionError):
        run(model)
        optimizer.step()
    assert steps_seen(model) == 2


def test_nothing_keeps_a_model_alive_or_drags_it_into_a_layers_pickle():
    model = converted()
    optimizer, layer = sgd(model), model[0]
    run(model)
    optimizer.step()
    assert b"Sequential" not in pickle.dumps(layer)
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_a_reverted_model_pickles_without_fp8train():
    model = nn.Sequential(converted())
    revert(model)
    assert b"fp8train" not in pickle.dumps(model)


def test_a_backbone_that_gets_no_gradient_follows_a_loose_head():
    base, head = backbone().append(nn.LayerNorm(8)), nn.Linear(8, 8)
    run(lambda x: head(torch.no_grad()(base)(x)))
    sgd(head).step()
    assert steps_seen(base) == 1
