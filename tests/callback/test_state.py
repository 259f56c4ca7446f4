"""A callback's state, restored into a model that is wrapped differently."""

import peft
import pytest
import torch
from torch import nn

from fp8train import convert, fp8_state_dict, update_scales
from fp8train.callback import state


def model(wrapper, recipe="delayed"):
    net = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    if wrapper == "peft":
        net = peft.get_peft_model(net, peft.LoraConfig(target_modules=["0"], modules_to_save=["2"]))
    convert(net, recipe)
    return nn.ModuleDict({"_forward_module": net}) if wrapper == "fabric" else net


@pytest.mark.parametrize("wrapper", ["peft", "fabric"])
@pytest.mark.parametrize("order", [1, -1], ids=["unwrapping", "wrapping"])
def test_a_wrapper_is_no_change_of_recipe(wrapper, order):
    before, after = (wrapper, None)[::order]
    trained, fresh = model(before), model(after)
    getattr(trained, "_forward_module", trained)(torch.ones(4, 16)).sum().backward()
    update_scales(trained)
    saved = state.capture(trained)
    assert state.restore(fresh, saved) is None
    histories = [v for k, v in fp8_state_dict(fresh).items() if "input.e4m3.history" in k]
    assert sum(bool(history.any()) for history in histories) == 3
    assert "Layers go from delayed to rowwise. " in state.restore(model(after, "rowwise"), saved)
