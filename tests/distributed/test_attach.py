"""`attach` and `update_scales` within one process. tests/distributed has the rest."""

import copy
import gc

import pytest
import torch
from torch import nn

from fp8train import attach, convert, fp8_state_dict, revert, update_scales
from fp8train.scaling import tracing


def build():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    convert(model)
    return model


def step(model, optimizer):
    model(torch.randn(4, 8, requires_grad=True)).sum().backward()
    optimizer.step()


def steps_seen(model):
    state = fp8_state_dict(model)
    return [int(state[key].count_nonzero()) for key in state if key.endswith("input.e4m3.history")]


def test_update_scales_ends_a_step_that_has_no_optimizer():
    model = build()
    model(torch.full((4, 8), 2.0))
    update_scales(model)
    update_scales(model)
    assert steps_seen(model) == [1, 1]
    assert fp8_state_dict(model)["0.input.e4m3.gain"] == 448 / 2 / 2


def test_layers_advance_again_once_the_attachment_is_gone():
    model = build()
    first, second = (torch.optim.SGD(model.parameters()) for _ in range(2))
    handle = attach(model, first)
    step(model, first)
    handle.remove()
    step(model, first)
    assert steps_seen(model) == [2, 2]

    attach(model, first)
    del first, handle
    gc.collect()
    step(model, second)
    assert steps_seen(model) == [3, 3]


def test_each_optimizer_advances_its_own_layers_even_while_the_others_are_frozen():
    model = build()
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in model]
    for optimizer in optimizers:
        attach(model, optimizer)
    model[1].requires_grad_(False)
    attach(model, optimizers[1])  # a new attachment makes the others look again
    step(model, optimizers[0])
    assert steps_seen(model) == [1, 0]


def test_an_attachment_follows_new_parameter_groups_and_conversions():
    model = build()
    optimizer = torch.optim.SGD(model[0].parameters())
    handle = attach(model, optimizer)
    optimizer.add_param_group({"params": model[1].parameters()})
    assert handle.layers() == list(model)
    convert(model, exclude="0")
    step(model, optimizer)
    assert steps_seen(model) == [1]
    revert(model)
    step(model, optimizer)


def test_a_step_that_raised_does_not_stop_later_updates():
    model = build()
    optimizer = torch.optim.SGD(model.parameters())
    attach(model, optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    step(model, optimizer)
    assert steps_seen(model) == [1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("attached", [False, True])
def test_a_layer_whose_weight_is_used_directly_warns_once(attached, monkeypatch):
    monkeypatch.setattr(tracing, "has_compiled", False)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    convert(model, "rowwise")
    optimizer = torch.optim.SGD(model.parameters())
    if attached:
        attach(model, optimizer)

    def forward(x):
        return model[0](x) @ model[1].weight.t()

    with pytest.warns(UserWarning, match="^Fp8Linear '1' got gradients but never ran"):
        step(forward, optimizer)
    step(forward, optimizer)


def test_bad_arguments():
    plain = nn.Linear(8, 8)
    with pytest.raises(ValueError, match=r"no Fp8Linear; call convert\(model\) first"):
        attach(plain, torch.optim.SGD(plain.parameters()))
    with pytest.raises(TypeError, match=r"must be a torch\.optim\.Optimizer, got list"):
        attach(build(), [])


def test_a_copy_that_one_rank_may_make_does_not_change_an_attachments_layers():
    model = build()
    model[0].requires_grad_(False)
    handle = attach(model, optimizer := torch.optim.SGD(model[1].parameters()))
    model[0].requires_grad_(True)
    copy.deepcopy(model)
    step(model, optimizer)
    assert handle.layers() == list(model)
