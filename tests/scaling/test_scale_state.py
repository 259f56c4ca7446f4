"""The guard, the history, and the state's life from step to step."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8train import Fp8Linear, fp8_state_dict, load_fp8_state_dict, update_scales
from fp8train.recipes import DelayedScaling
from tests.layer_support import pair, results, train
from tests.support import (
    BACKENDS,
    RECIPES,
    assert_close,
    assert_same_bits,
    assert_same_state,
    relative_error,
)

every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def network(recipe):
    torch.manual_seed(1)
    return nn.Sequential(
        Fp8Linear(32, 48, recipe=recipe), nn.Tanh(), Fp8Linear(48, 16, recipe=recipe)
    )


def everything(model):
    return {**model.state_dict(), **fp8_state_dict(model)}


def feed(layer, *amaxes):
    """One step for each amax of the input."""
    for amax in amaxes:
        layer(torch.full((1, layer.in_features), float(amax), device=layer.weight.device))
        update_scales(layer)
    state = fp8_state_dict(layer)
    return state["input.e4m3.gain"].item(), state["input.e4m3.history"][0].tolist()


@pytest.mark.parametrize(
    ("earlier", "input_size", "grad_size"),
    [([], 1, 1e-6), ([1], 30, 1), ([1, 1e5, 1], 1, 1)],
    ids=["first step", "input grows", "after a spike"],
)
def test_the_guard_is_right_where_classic_delayed_scaling_is_not(earlier, input_size, grad_size):
    errors = {}
    for name, recipe in (
        ("guarded", "delayed"),
        ("classic", {"guard": False}),
        ("current", "current"),
    ):
        torch.manual_seed(0)
        layer, plain = pair(256, 256, recipe)
        x, grad = torch.randn(2, 256, 256)
        for size in earlier:
            results(layer, x * size, grad)
            update_scales(layer)
        operands = x * input_size, grad * grad_size
        errors[name] = relative_error(results(layer, *operands)[2], results(plain, *operands)[2])
    assert errors["classic"] > 0.5 and errors["guarded"] < 0.065
    assert errors["guarded"] == pytest.approx(errors["current"], rel=0.05)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("amax", "frozen"), [(2.0, True), (2.01, False), (2 / 64, True), (1.99 / 64, False)]
)
def test_the_edges_of_the_window(backend, amax, frozen):
    device = BACKENDS[backend]
    layer = Fp8Linear(4, 4, recipe={"guard_window": 64}, backend=backend, device=device)
    feed(layer, 1)
    cast = layer._casters["input"].cast(torch.full((1, 4), amax, device=device), True, False, True)
    assert cast.rowwise.scales.item() == pytest.approx(1 / 224 if frozen else amax / 448, rel=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("fields", "gain"),
    [
        ({}, 224 / 8),
        ({"margin": 3}, 56 / 8),
        ({"amax_rule": "most_recent"}, 224 / 4),
        ({"amax_rule": torch.sum}, 224 / 14),
    ],
)
def test_the_gain_follows_the_history(backend, fields, gain):
    recipe = DelayedScaling(history_length=3, **fields)
    layer = Fp8Linear(4, 4, recipe=recipe, backend=backend, device=BACKENDS[backend])
    assert feed(layer, 100, 8, 2, 4) == (gain, [4, 2, 8])
    update_scales(layer)
    assert feed(layer) == (gain, [4, 2, 8])


def test_the_whole_model_updates_in_one_launch(launches):
    model = nn.Sequential(*(Fp8Linear(4, 4, backend="triton") for _ in range(3))).to(
        BACKENDS["triton"]
    )
    model(torch.ones(1, 4, device=BACKENDS["triton"])).sum().backward()
    launches.clear()
    torch.optim.SGD(model.parameters()).step()
    assert launches == ["update_gains"]
    assert all(gain > 0 for key, gain in fp8_state_dict(model).items() if key.endswith("gain"))


@every_recipe
def test_microbatches_share_a_frozen_scale_and_each_is_close(recipe):
    layer, plain = pair(64, 48, recipe)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    for _ in range(2):
        gains = {key: t for key, t in fp8_state_dict(layer).items() if key.endswith("gain")}
        for amax in (100, 1, 1):
            x, grad = torch.randn(32, 64), torch.randn(32, 48)
            x *= amax / x.abs().max()
            for got, expected in zip(results(layer, x, grad), results(plain, x, grad), strict=True):
                assert_close(got, expected, recipe)
        assert all(torch.equal(fp8_state_dict(layer)[key], gain) for key, gain in gains.items())
        optimizer.step()
    if recipe == "delayed":
        assert feed(layer)[0] == pytest.approx(2.24)


@every_recipe
def test_two_forwards_before_one_backward(recipe):
    layer, plain = pair(64, 64, recipe)
    first, second, grad = torch.randn(3, 32, 64)
    for module in (layer, plain):
        ((module(first * 5) * grad).sum() + (module(second) * grad * 7).sum()).backward()
    assert_close(layer.weight.grad, plain.weight.grad, recipe)
    if recipe == "delayed":
        state = fp8_state_dict(layer)
        assert state["input.e4m3.pending"] == (first * 5).abs().max()
        assert state["grad.e5m2.pending"] == (grad * 7).abs().max()


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        x = x.requires_grad_()
        if self.reentrant is None:
            return self.inner(x)
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@every_recipe
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_changes_nothing(recipe, reentrant):
    models = [Checkpointed(network(recipe), mode) for mode in (reentrant, None)]
    for model in models:
        train(model, range(4))
    assert_same_state(*map(everything, models))


@every_recipe
def test_validation_changes_nothing_and_ignores_the_history(recipe):
    validated, untouched, x = network(recipe), network(recipe), torch.randn(5, 32) * 50
    for step in range(4):
        train(validated.train(), [step])
        with torch.no_grad():
            out = validated.eval()(x)
    train(untouched, range(4))
    assert_same_state(everything(validated), everything(untouched))
    fresh = network(recipe).eval()
    fresh.load_state_dict(validated.state_dict())
    assert_same_bits(fresh(x), out)


def test_resuming_in_a_new_process_is_exact(tmp_path):
    halves = {}
    for recipe in RECIPES:
        train(model := network(recipe), range(5))
        halves[recipe] = model.state_dict(), fp8_state_dict(model)
    torch.save(halves, tmp_path / "half.pt")
    program = """
import sys, torch
from tests.scaling.test_scale_state import *
done = {}
for recipe, (weights, state) in torch.load(sys.argv[1]).items():
    model = network(recipe)
    model.load_state_dict(weights)
    load_fp8_state_dict(model, state)
    train(model, range(5, 10))
    done[recipe] = everything(model)
torch.save(done, sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "half.pt"], check=True)
    for recipe, resumed in torch.load(tmp_path / "half.pt").items():
        train(model := network(recipe), range(10))
        assert_same_state(resumed, everything(model))


@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
@pytest.mark.parametrize(
    "change",
    [
        nn.Module.bfloat16,
        nn.Module.half,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to("meta").to_empty(device="cpu"),
    ],
)
def test_the_state_stays_intact_and_fp32_and_goes_on(recipe, change):
    train(model := network(recipe), range(2))
    before, weights = fp8_state_dict(model), copy.deepcopy(model.state_dict())
    changed = change(model)
    assert_same_state(fp8_state_dict(changed), before)
    changed.float().load_state_dict(weights)
    train(changed, [2])
    (key,) = [key for key in before if key.startswith("0.input") and key.endswith("history")]
    assert (fp8_state_dict(changed)[key][0] > 0).sum() == 3


def test_state_is_real_on_meta_and_under_inference_mode_and_resets():
    layer = Fp8Linear(32, 4, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    fresh = fp8_state_dict(layer)
    train(layer, [0])
    assert feed(layer)[0] > 0
    layer.reset_parameters()
    assert_same_state(fp8_state_dict(layer), fresh)
    with torch.inference_mode():
        assert not Fp8Linear(4, 4)._casters["input"].slot.pending.is_inference()


def test_nvfp4_draws_fresh_noise_without_touching_torchs_stream():
    layer, (x, grad) = Fp8Linear(32, 32, recipe="nvfp4"), torch.randn(2, 32, 32)
    stream, state = torch.get_rng_state(), fp8_state_dict(layer)
    first, second = (results(layer, x, grad)[1] for _ in range(2))
    load_fp8_state_dict(layer, state)
    assert not torch.equal(first, second)
    assert_same_bits(results(layer, x, grad)[1], first)
    assert torch.equal(torch.get_rng_state(), stream)


def test_each_optimizer_advances_its_own_layers():
    first, second = Fp8Linear(4, 4), Fp8Linear(4, 4)
    second(first(torch.ones(1, 4)))
    torch.optim.SGD(first.parameters()).step()
    assert feed(first)[0] > 0 and feed(second)[0] == 0


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", torch.tensor(2), "version 2.*upgrade fp8train"),
        ("9.input.e4m3.gain", torch.ones(1), "'9.input.e4m3.gain' belongs to no FP8 layer"),
        ("0.input.e4m3.history", torch.ones(1, 999), r"got torch.float32 \[1, 999\]"),
        ("0.input.e4m3.gain", torch.tensor([torch.nan]), "non-finite"),
    ],
)
def test_unfit_state_is_refused_and_changes_nothing(key, value, message):
    train(model := network("delayed"), [0])
    before = fp8_state_dict(model)
    with pytest.raises(ValueError, match=message):
        load_fp8_state_dict(model, {**fp8_state_dict(network("delayed")), key: value})
    assert_same_state(fp8_state_dict(model), before)


def test_missing_state_means_no_history_and_lenient_loading_says_what_it_drops():
    train(model := network("delayed"), [0])
    state = fp8_state_dict(model)
    dropped = load_fp8_state_dict(network({"formats": "e4m3"}), state, strict=False)
    assert dropped == [key for key in state if ".grad." in key]
    load_fp8_state_dict(model, {})
    assert_same_state(fp8_state_dict(model), fp8_state_dict(network("delayed")))
