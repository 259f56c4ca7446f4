"""Choosing a recipe from one batch."""

import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8train import Fp8Linear, convert, fp8_state_dict
from fp8train.health import compare_recipes
from fp8train.recipes import DelayedScaling
from tests.health.helpers import blocks, train
from tests.support import RECIPES, assert_same_state, relative_error


def three_layers():
    return nn.Sequential(
        nn.Linear(32, 48), nn.ReLU(inplace=True), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 16)
    )


def square(model, batch):
    return model(batch).square().mean()


@pytest.mark.parametrize("recipe", RECIPES)
def test_errors_are_those_of_a_layer_run_by_hand(recipe):
    plain, layer = nn.Linear(40, 24, bias=False), Fp8Linear(40, 24, bias=False, recipe=recipe)
    layer.load_state_dict(plain.state_dict())
    x, grad = torch.randn(3, 11, 40, requires_grad=True), torch.randn(3, 11, 24) * 1e-25

    def products(module):
        out = module(x)
        return out, *torch.autograd.grad(out, (x, module.weight), grad)

    products(layer)
    torch.optim.SGD(layer.parameters(), lr=0).step()
    expected = list(map(relative_error, products(layer), products(plain)))
    result = compare_recipes(plain, x, loss=lambda m, b: (m(b) * grad).sum(), recipes=[recipe])
    assert list(result.errors[""][recipe]) == pytest.approx(expected, rel=1e-3)
    assert x.grad is None


def test_per_tensor_errors_match_a_product_of_torch_casts():
    def rounded(x, dtype):
        gain = torch.finfo(dtype).max / x.abs().max()
        return (x * gain).to(dtype).double() / gain

    model, x = three_layers(), torch.randn(4, 10, 32)
    errors = compare_recipes(model, x, loss=square, recipes="current").errors["0"]["current"]
    x, hidden = x.flatten(0, 1), model[0](x).flatten(0, 1)
    (grad,) = torch.autograd.grad(square(model[2:], hidden.relu()), hidden)
    qx, qw = (rounded(t, torch.float8_e4m3fn) for t in (x, model[0].weight))
    output = relative_error(qx @ qw.t(), x @ model[0].weight.t())
    grad_weight = relative_error(rounded(grad, torch.float8_e5m2).t() @ qx, grad.t() @ x)
    assert errors.grad_input is None
    assert (errors.output, errors.grad_weight) == pytest.approx((output, grad_weight), rel=1e-3)


def test_classic_delayed_scaling_is_measured_with_a_history():
    recipes = ["delayed", DelayedScaling(guard=False)]
    result = compare_recipes(nn.Linear(32, 32), torch.randn(20, 32) * 1e-6, recipes=recipes)
    assert result.errors[""]["delayed(guard=False)"] == result.errors[""]["delayed"]


def test_a_model_in_training_is_left_as_it_was():
    model = blocks("nvfp4", reentrant=True).extend([nn.BatchNorm1d(24), nn.Dropout()])
    train(model, None, 1)
    x = torch.randn(20, 24, requires_grad=True)
    square(model, x).backward()

    def state():
        grads = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
        values = {**model.state_dict(), **fp8_state_dict(model), **grads, "x": x.grad}
        return {"rng": torch.get_rng_state(), **{k: v.clone() for k, v in values.items()}}

    before = state()
    with torch.no_grad():
        result = compare_recipes(model, x, recipes=["mxfp8"])
    assert_same_state(state(), before)
    assert len(result.errors) == 4
    assert all(0.02 < e < 0.06 for layer in result.errors.values() for e in layer["mxfp8"])
    assert type(model[0].inner[0].linear) is Fp8Linear


class Branches(nn.Module):
    """Per-tensor scales fail `rows`, and every recipe fails `columns`."""

    def __init__(self):
        super().__init__()
        names = ("fine", "rows", "columns", "unused", "lm_head")
        for name in names:
            self.add_module(name, nn.Linear(32, 32, bias=False))
        self.columns.weight.data[:, 0] = 0
        self.requires_grad_(False)

    def forward(self, x):
        self.columns(torch.cat([x[:, :1] * 0 + 1e9, x[:, 1:]], dim=1))
        self.rows(torch.cat([torch.eye(32)[:1] * 1e9, x[1:]]))
        return self.lm_head(self.fine(x))


def test_the_proposal_meets_the_budget_and_convert_takes_it():
    model = Branches()
    model.rows.weight.data[:, 0] = 0
    result = compare_recipes(model, torch.randn(20, 32), recipes=["current", "nvfp4", "mxfp8"])
    options = result.propose(0.06)
    assert options == {"recipe": "current", "overrides": {"rows": "mxfp8"}, "exclude": ["columns"]}
    assert result.propose(0.3, "nvfp4")["overrides"] == {"rows": "mxfp8"}
    converted = convert(model, **options).converted
    assert converted == {"fine": "current", "rows": "mxfp8", "unused": "current"}
    title, header, fine, *_, no_gradient, unreached = str(result).splitlines()
    assert title.startswith("Relative error in %") and len(header) == len(fine)
    assert fine.split()[:5] == [
        "fine",
        "|",
        f"{100 * result.errors['fine']['current'].output:.1f}",
        "-",
        "-",
    ]
    assert "only outputs" in no_gradient and unreached == "The batch never reached unused."


def test_the_proposal_keeps_the_selection():
    model, selection = Branches(), {"include": ["lm_head", "col*"], "exclude": "r*"}
    result = compare_recipes(model, torch.randn(20, 32), recipes=["mxfp8"], **selection)
    assert list(convert(model, **result.propose(0.06)).converted) == ["fine", "unused", "lm_head"]


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = three_layers()

    def forward(self, x, target):
        out = checkpoint(self.layers, x, use_reentrant=False)
        return {"loss": (out - target).square().mean(), "logits": out}


def test_batches_as_arguments_or_keywords_and_the_models_own_loss():
    model, x, target = WithLoss(), torch.randn(20, 32), torch.randn(20, 16)
    results = [
        compare_recipes(model, (x, target), recipes=["rowwise"]),
        compare_recipes(model, {"target": target, "x": x}, recipes=["rowwise"]),
        compare_recipes(model, x, loss=lambda m, b: m(b, target)["loss"], recipes=["rowwise"]),
    ]
    assert results[0].errors == results[1].errors == results[2].errors
    assert "Gaussian" not in str(results[0])
    assert "Gaussian gradient" in str(compare_recipes(model.layers, x, recipes=["rowwise"]))


def test_under_autocast_and_in_bfloat16():
    model, x = three_layers(), torch.randn(40, 32)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = compare_recipes(model, x, recipes=["mxfp8"])
    for result in (mixed, compare_recipes(model.bfloat16(), x.bfloat16(), recipes=["mxfp8"])):
        assert all(0.03 < error < 0.05 for error in result.errors["2"]["mxfp8"])


def test_bad_arguments():
    model, x = three_layers(), torch.randn(8, 32)
    for error, text, arguments in (
        (TypeError, "must be an nn.Module", {"model": None}),
        (ValueError, "0.weight is on the meta device", {"model": three_layers().to("meta")}),
        (ValueError, "no linear layer", {"model": nn.ReLU()}),
        (ValueError, "recipes is empty", {"recipes": []}),
        (ValueError, "unknown recipe 'fp7'", {"recipes": ["fp7"]}),
        (ValueError, "matches no linear layer", {"exclude": "typo"}),
        (TypeError, "loss must be a function", {"loss": x.sum()}),
        (TypeError, r"one element, got shape \[8, 16\]", {"loss": lambda m, b: m(b)}),
        (ValueError, "reached none of the layers", {"batch": x[:0]}),
        (ValueError, "input of layer '0' is not finite", {"batch": x * math.inf}),
    ):
        with pytest.raises(error, match=text):
            compare_recipes(**{"model": model, "batch": x, "recipes": ["current"], **arguments})
    result = compare_recipes(model, x, recipes=["current"])
    for text, arguments in (
        ("between 0 and 1, such as 0.05, got 5", (5,)),
        ("no layer stays within a budget of 0.001", (0.001,)),
        ("mxfp8 was not compared", (0.1, "mxfp8")),
    ):
        with pytest.raises(ValueError, match=text):
            result.propose(*arguments)


def test_a_comparison_that_was_pickled_before_experts_still_proposes():
    comparison = compare_recipes(nn.Sequential(nn.Linear(64, 64)), torch.randn(64, 64))
    expected = comparison.propose(0.1), repr(comparison)
    del vars(comparison)["experts"], vars(comparison)["_siblings"]
    loaded = pickle.loads(pickle.dumps(comparison))
    assert (loaded.propose(0.1), repr(loaded)) == expected
