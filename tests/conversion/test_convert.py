"""`convert` and `revert`: what they keep, and what they refuse."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import fp8train
from fp8train import Fp8Linear, convert, fp8_state_dict, revert
from fp8train.recipes import DelayedScaling
from tests.support import RECIPES, assert_close, assert_same_bits, assert_same_state


class Lm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(48, 32)
        self.q_proj, self.k_proj, self.frozen = (nn.Linear(32, 32) for _ in range(3))
        self.lm_head = nn.Linear(32, 48, bias=False)
        self.lm_head.weight = self.embed.weight
        self.frozen.requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.lm_head(self.frozen(self.q_proj(x) + self.k_proj(x)))


TOKENS = torch.arange(40)


def step(model, x=TOKENS, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def steps_seen(model, name=""):
    key = ".".join(filter(None, (name, "input.e4m3.history")))
    return int(fp8_state_dict(model)[key].count_nonzero())


@pytest.mark.parametrize("recipe", RECIPES)
def test_ties_and_frozen_parameters_survive_convert_step_and_reload(recipe):
    model = Lm()
    frozen, embedding = model.frozen.weight.clone(), model.embed.weight.clone()
    convert(model, recipe, include="lm_head")
    step(model)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    reloaded = Lm()
    convert(reloaded, recipe, include="lm_head")
    reloaded.load_state_dict(torch.load(file))
    for one in (model, reloaded):
        assert isinstance(one.lm_head, Fp8Linear) and one.lm_head.weight is one.embed.weight
        assert not torch.equal(one.embed.weight, embedding)
        assert isinstance(one.frozen, Fp8Linear) and not one.frozen.weight.requires_grad
        assert torch.equal(one.frozen.weight, frozen)


@pytest.mark.parametrize("recipe", RECIPES)
def test_plain_and_converted_state_dicts_load_strictly_both_ways(recipe):
    plain, model = Lm(), Lm()
    convert(model, recipe)
    model.load_state_dict(plain.state_dict(), strict=True)
    assert_close(model(TOKENS), plain(TOKENS), recipe)
    step(model)
    plain.load_state_dict(model.state_dict(), strict=True)
    assert_same_state(plain.state_dict(), model.state_dict())


def test_modules_parameters_hooks_and_an_earlier_optimizer_survive():
    model, calls = Lm(), []
    before = [*model.modules(), *model.parameters()]
    weight = model.q_proj.weight.clone()
    model.q_proj.register_forward_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    convert(model)
    assert all(a is b for a, b in zip(before, [*model.modules(), *model.parameters()], strict=True))
    step(model, optimizer=optimizer)
    assert calls == [1] and not torch.equal(model.q_proj.weight, weight)
    assert steps_seen(model, "q_proj") == 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_converting_on_meta_equals_converting_later(recipe):
    model = Lm()
    with torch.device("meta"):
        empty = Lm()
        convert(empty, recipe)
        assert empty(torch.arange(5)).shape == (5, 48)
    empty.to_empty(device="cpu")
    empty.lm_head.weight = empty.embed.weight
    empty.load_state_dict(model.state_dict())
    convert(model, recipe)
    for one in (model, empty, model, empty):
        step(one)
    assert_same_state(empty.state_dict(), model.state_dict())
    assert_same_state(fp8_state_dict(empty), fp8_state_dict(model))


def test_converting_in_inference_mode_leaves_a_model_that_trains():
    model = Lm()
    with torch.inference_mode():
        convert(model)
        convert(model, exclude="q_proj")
    step(model)
    assert steps_seen(model, "k_proj") == 1


def test_converting_again_changes_nothing():
    model = Lm()
    first = convert(model, include="lm_head")
    step(model)
    state, gain = fp8_state_dict(model), model.k_proj._casters["input"].slot.gain
    assert str(convert(model, include="lm_head")) == str(convert(model)) == str(first)
    assert_same_state(fp8_state_dict(model), state)
    assert model.k_proj._casters["input"].slot.gain is gain  # a CUDA graph holds its address


def test_converting_again_applies_new_options_and_keeps_the_other_histories():
    model = Lm()
    convert(model)
    step(model)
    report = convert(model, exclude="frozen", overrides={"q_proj": DelayedScaling(margin=2)})
    assert type(model.frozen) is nn.Linear and report.skipped["frozen"] == "excluded"
    step(model)
    assert (steps_seen(model, "q_proj"), steps_seen(model, "k_proj")) == (1, 2)


def test_a_layer_built_by_hand_keeps_its_recipe_unless_overridden():
    model = nn.Sequential(Fp8Linear(8, 8, recipe="mxfp8"), nn.Linear(8, 8))
    assert convert(model).converted == {"0": "mxfp8", "1": "delayed"}
    assert convert(model, overrides={"0": "current"}).converted["0"] == "current"


@pytest.mark.parametrize("fuse", [False, True])
def test_revert_leaves_no_trace(fuse):
    model = nn.Sequential(
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16)),
        nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0),
    )
    plain, x = copy.deepcopy(model), torch.randn(4, 16)
    convert(model, fuse=fuse)
    assert not torch.equal(model(x), plain(x))
    revert(model)
    revert(model)
    assert b"fp8train" not in pickle.dumps(model)
    for got, expected in zip(model.modules(), plain.modules(), strict=True):
        assert type(got) is type(expected) and vars(got).keys() == vars(expected).keys()
    assert_same_bits(model(x), plain(x))
    step(model, x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_state_and_keeps_its_groups(clone):
    model = Lm()
    convert(model)
    step(model)
    twin = clone(model)
    step(twin)
    assert (steps_seen(model, "q_proj"), steps_seen(twin, "q_proj")) == (1, 2)
    assert twin.q_proj._casters["input"] is twin.k_proj._casters["input"]


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm"])
def test_parametrized_weights(kind, convert_first):
    def build(converted):
        torch.manual_seed(0)
        layer = nn.Linear(48, 40)
        if converted and convert_first:
            convert(layer, DelayedScaling(cache_weight=True))
        getattr(parametrizations, kind)(layer)
        if converted and not convert_first:
            convert(layer, DelayedScaling(cache_weight=True))
        return layer

    layer, plain, x, grad = build(True), build(False), torch.randn(64, 48), torch.randn(64, 40)
    for one in (layer, plain):
        one(x).backward(grad)
    for got, expected in zip(layer.parameters(), plain.parameters(), strict=True):
        assert_close(got.grad, expected.grad, "delayed")
    assert_same_state(layer.state_dict(), plain.state_dict())  # one power iteration each

    twin = copy.deepcopy(layer)
    step(twin, x)
    assert (steps_seen(layer), steps_seen(twin)) == (0, 1)
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is Fp8Linear


def test_reverting_a_parametrized_layer_keeps_the_parametrization():
    layer, x = parametrizations.weight_norm(nn.Linear(8, 8)), torch.randn(2, 8)
    expected = layer(x)
    convert(layer)
    revert(layer)
    assert parametrize.is_parametrized(layer) and not isinstance(layer, Fp8Linear)
    assert_same_bits(copy.deepcopy(layer)(x), expected)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"recipe": "fp7"}, ValueError, "unknown recipe 'fp7'; choose from delayed"),
        ({"backend": "cpu"}, ValueError, "unknown backend 'cpu'; choose from auto"),
        ({"overrides": {"q_proj": "fp7"}}, ValueError, "unknown recipe 'fp7'"),
        ({"overrides": ["q_proj"]}, TypeError, "overrides must map patterns to recipes"),
        ({"include": 0}, TypeError, "include takes a glob pattern or a list of them, got 0"),
        ({"exclude": [nn.Linear]}, TypeError, "exclude takes a glob pattern or a list of them"),
        ({"min_features": -1}, ValueError, "min_features must be an integer of 0 or more"),
        ({"tokens": 0}, ValueError, "tokens must be an integer of 1 or more"),
        ({"fuse": "no"}, TypeError, "fuse must be true or false, got 'no'"),
        ({"include": "mlp.*"}, ValueError, r"include pattern 'mlp\.\*' matches no linear layer"),
        ({"exclude": ["q_proj", "embed"]}, ValueError, "exclude pattern 'embed' matches no"),
        ({"overrides": {"v_proj": "current"}}, ValueError, "overrides pattern 'v_proj' matches no"),
        ({"exclude": "*"}, ValueError, r"no linear layer was converted: all were skipped \(excl"),
        ({"min_features": 64}, ValueError, "narrower than min_features=64; output head"),
    ],
)
def test_bad_options_say_so_and_leave_the_model_alone(options, error, message):
    model = Lm()
    with pytest.raises(error, match=message):
        convert(model, **options)
    assert not any(isinstance(module, Fp8Linear) for module in model.modules())


def test_data_parallel_replicas_are_refused():
    with pytest.raises(RuntimeError, match="use DistributedDataParallel"):
        Fp8Linear(8, 8)._replicate_for_data_parallel()


def test_a_model_without_linear_layers_or_no_model():
    with pytest.raises(ValueError, match="no linear layer was converted: the model has none"):
        convert(nn.Conv1d(2, 2, 1), exclude="head")
    for function in (convert, revert, fp8train.update_scales):
        with pytest.raises(TypeError, match=r"model must be an nn\.Module, got dict"):
            function({})
