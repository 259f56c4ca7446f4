"""Backward passes that ask for some gradients only."""

import copy
import random
import warnings

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint

import fp8train
from fp8train import Fp8Linear, health
from fp8train.recipes import NVFP4, DelayedScaling
from fp8train.scaling import caster
from tests.experts_support import CHOICES, EXPERTS, HIDDEN, experts_of
from tests.split_backward_support import ROWS, WIDTH, Stage, counted, keep_graphs, outcome
from tests.support import DEVICE, RECIPES, assert_same_bits, assert_same_state

VARIANTS = [
    NVFP4(high_precision=["grad_input"]),
    NVFP4(high_precision=["grad_weight"]),
    DelayedScaling(high_precision=["forward"], recompute_weight=True),
]


def assert_splits_exactly(model, call, inputs, rows=(ROWS, WIDTH)):
    """Two microbatches through torch's own halves. Returns their counts, and an unsplit run's."""
    split, waiting = keep_graphs(copy.deepcopy(model)), []
    batches = [(inputs(), torch.randn(rows).to(next(model.parameters()))) for _ in range(2)]
    with counted() as expected:
        for given, grad in batches:
            call(model, *given).backward(grad)
    with counted() as counts:
        for given, grad in batches:
            fresh = [one.detach().requires_grad_() for one in given]
            out = call(split, *fresh).clone()
            got, groups = stage_backward_input([out], [grad], fresh, split.parameters())
            waiting.append(groups)
            for one, other in zip(got, given, strict=True):
                assert_same_bits(one, other.grad)
        for groups in waiting:
            stage_backward_weight(split.parameters(), groups)
    assert_same_state(outcome(split), outcome(model))
    return counts, expected


def rows(device="cpu"):
    return [torch.randn(ROWS, WIDTH, device=device, requires_grad=True)]


@pytest.mark.parametrize("recipe", [*RECIPES, *VARIANTS])
def test_a_split_backward_does_the_work_of_a_whole_one(recipe):
    counts, expected = assert_splits_exactly(Stage(recipe), Stage.__call__, rows)
    assert counts == expected
    assert counts["gemms"] == 2 * Stage.LAYERS * (3 if recipe in RECIPES else 2)


def test_the_kernels_split_exactly():
    layer = Fp8Linear(WIDTH, WIDTH, backend="triton", device=DEVICE)
    counts, _ = assert_splits_exactly(layer, Fp8Linear.__call__, lambda: rows(DEVICE))
    assert counts["gemms"] == 6


def test_a_checkpointed_stage_splits_exactly():
    def call(model, x):
        return checkpoint(model, x, use_reentrant=False)

    assert_splits_exactly(Stage("nvfp4"), call, rows)


@pytest.mark.parametrize("kind", ["swiglu", "gpt_oss"])
def test_experts_with_routing_weights_split_exactly(kind):
    fp8train.convert(experts := experts_of(kind), "nvfp4")
    ids = torch.rand(ROWS, EXPERTS).topk(CHOICES).indices

    def inputs():
        return [torch.rand(ROWS, size, requires_grad=True) for size in (HIDDEN, CHOICES)]

    counts, expected = assert_splits_exactly(experts, lambda m, x, w: m(x, ids, w), inputs)
    assert counts == expected and counts["gemms"] == 2 * 2 * 3


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("index", "gemms"), [(0, 1), (1, 1), (2, 0)])
def test_one_gradient_takes_only_its_own_gemm(index, gemms, grouped, accumulate):
    stage, (x,), grad = Stage("delayed"), rows(), torch.randn(ROWS, WIDTH)
    layer = stage.grouped if grouped else stage.linear
    out = layer(x, torch.tensor([3, 4, 9])) if grouped else layer(x)
    leaves = [x, layer.weight, layer.bias]
    expected = torch.autograd.grad(out, leaves, grad, retain_graph=True)[index]
    with counted() as counts:
        if accumulate:
            out.backward(grad, inputs=[leaves[index]])
        got = leaves[index].grad if accumulate else torch.autograd.grad(out, leaves[index], grad)[0]
    assert counts["gemms"] == counts["rowwise"] + counts["columnwise"] == gemms
    assert_same_bits(got, expected)


def test_any_passes_with_any_gradients_equal_whole_ones():
    pick = random.Random(0)
    for _ in range(8):
        model, (x,) = Stage(pick.choice(["delayed", "rowwise"])), rows()
        leaves = [one.requires_grad_(pick.random() < 0.7) for one in (x, *model.parameters())]
        leaves, out = [one for one in leaves if one.requires_grad], model(x)
        grads = torch.randn(3, ROWS, WIDTH)
        wholes = [torch.autograd.grad(out, leaves, grad, retain_graph=True) for grad in grads]
        for grad, whole in zip(grads, wholes, strict=True):
            chosen = pick.sample(range(len(leaves)), pick.randint(1, 3))
            got = torch.autograd.grad(out, [leaves[i] for i in chosen], grad, retain_graph=True)
            for i, one in zip(chosen, got, strict=True):
                assert_same_bits(one, whole[i])


def test_repeated_passes_for_the_input_round_independently():
    (x,), grad = rows(), torch.randn(ROWS, WIDTH)
    out = Fp8Linear(WIDTH, WIDTH, recipe="nvfp4")(x)
    first, second = (torch.autograd.grad(out, x, grad, retain_graph=True)[0] for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_health_sees_each_copy_once(recipe):
    whole, (x,), grad, seen = Stage(recipe), rows(), torch.randn(ROWS, WIDTH), []
    for model in (whole, split := keep_graphs(copy.deepcopy(whole))):
        with health.monitor(model, every=1) as monitor:
            if model is split:
                _, groups = stage_backward_input([model(x)], [grad], [x], model.parameters())
                stage_backward_weight(model.parameters(), groups)
            else:
                model(x).backward(grad)
            monitor.step()
        seen.append(monitor.operands)
    assert seen[0] == seen[1] and any(row["operand"] == "grad" for row in seen[0])


def test_two_halves_count_as_one_pass_towards_the_warning_of_a_stall(monkeypatch):
    monkeypatch.setattr(caster, "STALL_PASSES", 3)
    layer = Fp8Linear(WIDTH, WIDTH)

    def microbatch():
        out = layer(x := rows()[0]).sum()
        torch.autograd.grad(out, x, retain_graph=True)
        torch.autograd.grad(out, layer.weight)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            microbatch()
    with pytest.warns(UserWarning, match="stood still for 3 backward passes"):
        microbatch()


def test_a_node_called_by_hand_within_another_pass_gives_every_gradient():
    layer, (x,), grad, got = Fp8Linear(WIDTH, WIDTH), rows(), torch.randn(ROWS, WIDTH), []
    out, other = layer(x), torch.ones((), requires_grad=True)
    expected = torch.autograd.grad(out, [x, *layer.parameters()], grad, retain_graph=True)
    other.register_hook(lambda _: got.extend(out.grad_fn.apply(grad)))
    other.backward()
    for one, whole in zip(got[:3], expected, strict=True):
        assert_same_bits(one, whole)
