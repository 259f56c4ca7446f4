"""Scale state between a bare model and the same one in other libraries' wrappers."""

import itertools

import lightning
import peft
import pytest
import torch
from torch import nn

import fp8train
from fp8train import Fp8Linear, fp8_state_dict, load_fp8_state_dict
from fp8train.scaling.state_keys import match_keys
from tests.experts_support import mixture
from tests.layer_support import train
from tests.support import assert_same_state


def network():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    fp8train.convert(model, "nvfp4")
    return model


def fabric(model):
    return lightning.Fabric(accelerator="cpu").setup(model)


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], modules_to_save=["2"]))


WRAPPERS = {
    "bare": lambda model: model,
    "fabric": fabric,
    "lora": lora,
    "both": lambda model: fabric(lora(model)),
    "averaged": torch.optim.swa_utils.AveragedModel,  # as DDP does, it adds `module`
}


def state_of_what_runs(model):
    """Each layer's state in the order of the calls, which owes nothing to names."""
    called = []
    for layer in model.modules():
        if isinstance(layer, Fp8Linear):
            layer.register_forward_pre_hook(lambda layer, _: called.append(layer))
    with torch.no_grad():
        model.eval()(torch.ones(1, 32))
    assert len(called) == 3
    return fp8_state_dict(nn.Sequential(*called))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(WRAPPERS, 2)))
def test_state_loads_across_wrappers(source, target):
    saved, fresh = WRAPPERS[source](network()), WRAPPERS[target](network())
    train(saved, [0])
    assert load_fp8_state_dict(fresh, fp8_state_dict(saved)) == []
    expected = state_of_what_runs(saved)
    assert all(expected[f"{index}.input.e2m1.gain"].any() for index in range(3))
    assert_same_state(state_of_what_runs(fresh), expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_a_language_model_takes_its_state_into_peft_and_back(config):
    fp8train.convert(model := mixture())
    model(ids := torch.arange(8)[None], labels=ids).loss.backward()
    fp8train.update_scales(model)
    expected = fp8_state_dict(model)
    wrapped = peft.get_peft_model(model, config)
    load_fp8_state_dict(wrapped, {})
    load_fp8_state_dict(wrapped, expected)
    fp8train.convert(bare := mixture())
    load_fp8_state_dict(bare, fp8_state_dict(wrapped))
    assert_same_state(fp8_state_dict(bare), expected)


def test_the_copies_of_two_adapters_are_refused_by_the_bare_model():
    wrapped = lora(network())
    wrapped.add_adapter("second", wrapped.peft_config["default"])
    with pytest.raises(ValueError, match=r"2\..*belongs to no FP8 layer"):
        load_fp8_state_dict(network(), fp8_state_dict(wrapped))
    dropped = load_fp8_state_dict(network(), fp8_state_dict(wrapped), strict=False)
    assert any("second" in key for key in dropped) and all(".2." in key for key in dropped)


def test_a_models_own_names_are_not_taken_for_wrappers():
    assert match_keys(["a.gain"], ["module.a.gain", "a.gain"]) == {"a.gain": ["a.gain"]}
    assert match_keys(["module.a.gain", "a.gain"], ["a.gain"]) == {"a.gain": ["a.gain"]}
    assert match_keys(["b.module.a.gain", "my_base_layer.gain"], ["b.a.gain", "my_gain"]) == {}


def test_ddp_within_fabric():
    key = "_forward_module.module.0.grad.counter"
    assert match_keys([key], ["0.grad.counter"]) == {key: ["0.grad.counter"]}
