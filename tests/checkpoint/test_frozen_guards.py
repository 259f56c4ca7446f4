"""What other libraries do with frozen models: `save_pretrained`, and adapting experts."""

import copy
import os
import pickle
import subprocess
import sys
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fp8train import checkpoint, convert
from tests.checkpoint.helpers import llama, tokens
from tests.experts_support import mixture
from tests.support import assert_same_state

REFUSAL = r"save_pretrained cannot write frozen weights .* fp8train\.checkpoint\.export"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def freeze(model, part="", **options):
    convert(inner := model.get_submodule(part), "rowwise", **options)
    checkpoint.save(inner, "m.safetensors")
    checkpoint.load(inner, "m.safetensors", frozen=True)
    return model


def diffuser():
    from diffusers import PriorTransformer

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "embedding_dim": 16}
    return PriorTransformer(num_layers=1, num_embeddings=4, **sizes)


def on_the_hub():
    from huggingface_hub import PyTorchModelHubMixin

    return type("Net", (nn.Sequential, PyTorchModelHubMixin), {})(nn.Linear(32, 32))


MODELS = {
    "whole": lambda: freeze(llama()),
    "submodule": lambda: freeze(llama(), "model.layers.0.mlp"),
    "experts": lambda: freeze(mixture(num_hidden_layers=1), "model.layers.0.mlp.experts"),
    "deepcopy": lambda: copy.deepcopy(freeze(llama())),
    "diffusers": lambda: freeze(diffuser()),
    "hub": lambda: freeze(on_the_hub()),
}


@pytest.mark.parametrize("kind", MODELS)
def test_save_pretrained_is_refused_before_it_writes(kind):
    with pytest.raises(RuntimeError, match=REFUSAL):
        MODELS[kind]().save_pretrained("out")
    assert os.listdir() == ["m.safetensors"]


def test_a_given_state_dict_is_saved_only_if_it_has_the_weights():
    model = freeze(llama(tie_word_embeddings=False))
    with pytest.raises(RuntimeError, match=REFUSAL):
        model.save_pretrained("out", True, model.state_dict())
    model.save_pretrained("out", state_dict=checkpoint.load_dequantized("m.safetensors"))
    loaded = type(model).from_pretrained("out").state_dict()
    assert_same_state(loaded, checkpoint.load_dequantized("m.safetensors"))


def test_the_trainer_saves_adapters_and_refuses_the_rest():
    from transformers import Trainer, TrainingArguments

    model, arguments = freeze(llama()), TrainingArguments("run", use_cpu=True, report_to=[])
    with pytest.raises(RuntimeError, match=REFUSAL):
        Trainer(model, arguments).save_model("whole")
    assert not os.listdir("whole")
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    Trainer(adapted, arguments).save_model("adapter")
    checkpoint.load(base := llama(), "m.safetensors", frozen=True)
    again = peft.PeftModel.from_pretrained(base, "adapter")
    assert torch.equal(again(tokens()).logits, adapted(tokens()).logits)


def test_only_transformers_leaves_the_base_out_once_it_has_adapters():
    (model := freeze(llama())).add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained("adapter")
    assert all("lora_" in key for key in load_file("adapter/adapter_model.safetensors"))
    (model := freeze(diffuser())).add_adapter(peft.LoraConfig(target_modules=["to_q"]))
    with pytest.raises(RuntimeError, match=REFUSAL):
        model.save_pretrained("out")


@pytest.mark.slow
def test_an_unpickled_layer_guards_a_library_that_is_imported_later(pytestconfig):
    with open("layer.pickle", "wb") as file:
        pickle.dump(freeze(nn.Sequential(nn.Linear(32, 32))), file)
    script = (
        "import pickle, sys, torch\n"
        "layers = pickle.load(open('layer.pickle', 'rb'))\n"
        "assert 'huggingface_hub.hub_mixin' not in sys.modules\n"
        "from huggingface_hub import PyTorchModelHubMixin\n"
        "class Net(torch.nn.Sequential, PyTorchModelHubMixin): pass\n"
        "Net(layers).save_pretrained('out')"
    )
    env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert "cannot write frozen weights such as '0.0.weight'" in result.stderr


@pytest.mark.parametrize(
    ("options", "missed"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, None),
        ({"target_modules": "all-linear"}, r"experts\.\w+' as it is \(2 in all"),
        ({"target_modules": ["q_proj", "down_proj"]}, r"experts\.down_proj' as it is \(1 in all"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]}, r"o_proj\.modules_to_save"),
    ],
)
def test_a_frozen_weight_that_peft_cannot_adapt_is_named(options, missed):
    model = freeze(mixture(num_hidden_layers=1))
    if missed:
        with pytest.warns(UserWarning, match=f"{missed}.*without frozen=True"):
            peft.get_peft_model(model, peft.LoraConfig(**options))
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            peft.get_peft_model(model, peft.LoraConfig(**options))
