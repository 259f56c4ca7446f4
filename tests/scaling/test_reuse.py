"""Casting less: shared inputs, the weight cache, and recomputed weights."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8train import Fp8Linear, Fp8SwiGLU, convert, fp8_state_dict
from fp8train.kernels import dispatch
from fp8train.kernels.interface import as_matrix
from fp8train.scaling import shared_casts
from tests.layer_support import results, saved_tensors, train
from tests.support import RECIPES, assert_same_bits, assert_same_state

every_recipe = pytest.mark.parametrize("recipe", RECIPES)
GROUPED, UNGROUPED = ("q_proj", "k_proj", "v_proj"), ("a", "b", "c")


@pytest.fixture
def casts(monkeypatch):
    """The shape of each matrix that is cast."""
    shapes, cast = [], dispatch.cast
    monkeypatch.setattr(
        dispatch, "cast", lambda x, *a, **k: shapes.append(as_matrix(x).shape) or cast(x, *a, **k)
    )
    return shapes


class Siblings(nn.ModuleDict):
    def __init__(self, names, recipe, mode="plain"):
        torch.manual_seed(2)
        super().__init__({name: nn.Linear(32, 16) for name in names})
        self.mode = mode
        # Stochastic rounding is keyed by the layer's name, which differs between the two models.
        convert(
            self, {"name": recipe, "stochastic_rounding": False} if recipe == "nvfp4" else recipe
        )

    def body(self, x):
        first, second, third = self.values()
        x = x * 1.0
        out = first(x)
        if self.mode == "edit":
            x.neg_()
        return out * second(x) + third(x)

    def forward(self, x):
        if self.mode in ("plain", "edit"):
            return self.body(x)
        return checkpoint(self.body, x.requires_grad_(), use_reentrant=self.mode == "reentrant")


@every_recipe
def test_a_group_casts_and_saves_its_input_once(casts, recipe):
    model, x = Siblings(GROUPED, recipe), torch.randn(2, 64, 32)
    for _ in range(2):
        casts.clear()
        _, saved = saved_tensors(lambda: model(x))
        assert casts.count((128, 32)) == 1
        data = [t for t in saved if t.dim() == 2 and len(t) == 32 and t.element_size() == 1]
        assert len(data) == 3 and len({t.data_ptr() for t in data}) == 1
        assert shared_casts.current() is None


@every_recipe
@pytest.mark.parametrize("mode", ["plain", "edit", "reentrant", "non-reentrant"])
def test_a_group_equals_separate_layers(recipe, mode):
    models = [Siblings(names, recipe, mode) for names in (GROUPED, UNGROUPED)]
    for model in models:
        train(model, range(3), torch.optim.SGD(model.parameters(), lr=1e-3))
    for got, expected in zip(*(model.parameters() for model in models), strict=True):
        assert_same_bits(got, expected)


def test_a_member_that_is_fed_another_tensor_casts_that_one():
    model, (x, y) = Siblings(GROUPED, "current"), torch.randn(2, 4, 32)
    expected = model.k_proj(y)
    model.q_proj(x)
    assert_same_bits(model.k_proj(y), expected)
    with torch.inference_mode():
        edited = x.clone()
        model.q_proj(edited)
        assert_same_bits(model.k_proj(edited.copy_(y)), expected)


@every_recipe
@pytest.mark.parametrize("field", ["cache_weight", "recompute_weight"])
def test_neither_option_changes_training_with_a_fused_optimizer(casts, recipe, field):
    outcomes = []
    for chosen in (False, True):
        torch.manual_seed(0)
        layer = Fp8Linear(32, 16, recipe={"name": recipe, field: chosen})
        optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True)
        casts.clear()
        for _ in range(3):
            for _ in range(4):
                x = torch.randn(8, 32, requires_grad=True)
                layer(x).square().mean().backward()
            optimizer.step()
        outcomes.append({**layer.state_dict(), **fp8_state_dict(layer), "input": x.grad})
        assert casts.count((16, 32)) == (12 if not chosen else 3 if field == "cache_weight" else 24)
    assert_same_state(*outcomes)


@every_recipe
@pytest.mark.parametrize("cache", [False, True])
def test_swapped_weights_are_never_stale(recipe, cache):
    layer = Fp8Linear(32, 16, recipe={"name": recipe, "cache_weight": cache}, bias=False)
    x, average = torch.randn(8, 32), copy.deepcopy(layer)
    average.reset_parameters()
    layer(x)
    layer.eval().weight.data.copy_(average.weight)
    assert_same_bits(layer(x), average.eval()(x))
    assert_same_bits(layer.train()(x), average.train()(x))
    layer.load_state_dict({"weight": -average.weight})
    assert torch.equal(layer(x), -average(x))


def test_a_recomputed_weight_saves_only_the_parameter():
    layer = Fp8Linear(64, 32, recipe={"recompute_weight": True}).requires_grad_(False)
    _, saved = saved_tensors(lambda: layer(torch.randn(4, 64, requires_grad=True)))
    assert [tensor.data_ptr() for tensor in saved] == [layer.weight.data_ptr()]


def test_offloading_saved_tensors_changes_nothing():
    layer, (x, grad) = Fp8Linear(130, 130, recipe="blockwise"), torch.randn(2, 130, 130)
    expected = results(layer, x, grad)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
        for got, tensor in zip(results(layer, x, grad), expected, strict=True):
            assert_same_bits(got, tensor)


class Edited(nn.Module):
    """Calls two of three siblings, through a container that is itself never called."""

    def __init__(self, fail=False):
        super().__init__()
        self.layers, self.fail = nn.ModuleDict({n: nn.Linear(32, 16) for n in GROUPED}), fail
        convert(self, "current")

    def forward(self, x):
        out = self.layers["q_proj"](x) + self.layers["k_proj"](x)
        if self.fail:
            raise ZeroDivisionError
        return out


@pytest.mark.parametrize("how", ["call", "failed call", "no call"])
def test_a_shared_cast_does_not_outlive_the_parents_call(casts, how):
    model, x = Edited(fail=how == "failed call"), torch.randn(8, 32)
    with contextlib.suppress(ZeroDivisionError):
        model.layers["q_proj"](x) if how == "no call" else model(x)
    assert casts.count((8, 32)) == 1
    x.numpy()[:] *= -1  # leaves the version counter alone
    assert_same_bits(model.layers["v_proj"](x), model.layers["v_proj"](x.clone()))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("build", [Edited, lambda: Fp8SwiGLU(32, 16)])
def test_a_copy_still_casts_once(casts, build, clone):
    clone(build())(torch.randn(8, 32))
    assert casts.count((8, 32)) == 1


def by_hand(layer):
    layer.weight.data -= 0.5 * layer.weight.grad
    layer.weight.grad.data.zero_()


def through_an_unrecognisable_copy(layer):
    master = nn.Parameter(layer.weight.detach().t().clone())
    master.grad, layer.weight.grad = layer.weight.grad.t().clone(), None
    torch.optim.SGD([master], 0.5).step()
    layer.weight.data.copy_(master.t())


@pytest.mark.parametrize(
    ("write", "stepped_before"),
    [
        (by_hand, False),
        (by_hand, True),
        (through_an_unrecognisable_copy, False),
        (through_an_unrecognisable_copy, True),
        (lambda layer: layer.weight.data.copy_(layer.weight.roll(1, 0)), False),
        (lambda layer: layer.weight.data.copy_(layer.weight.roll(1, 1)), False),
    ],
)
def test_no_cached_weight_outlives_a_step_however_it_is_written(write, stepped_before):
    outputs = []
    for cache in (False, True):
        torch.manual_seed(0)
        layer = Fp8Linear(32, 16, recipe={"name": "rowwise", "cache_weight": cache})
        if stepped_before:
            train(layer, [0])
        for x in torch.randn(3, 8, 32):
            (out := layer(x)).square().mean().backward()
            write(layer)
        outputs.append(out)
    assert_same_bits(*outputs)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_teacher_with_cached_weights_follows_its_average(frozen):
    student, x = Fp8Linear(32, 16, recipe={"name": "rowwise", "cache_weight": True}), torch.ones(32)
    teacher = copy.deepcopy(student).requires_grad_(not frozen)
    for step in range(3):
        train(student, [step])
        teacher.weight.data.lerp_(student.weight.data, 0.5)
        with torch.no_grad():
            assert_same_bits(teacher(x), copy.deepcopy(teacher)(x))
