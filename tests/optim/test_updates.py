"""What a step computes, against `torch.optim.AdamW` in fp64."""

import math

import pytest
import torch
from torch import nn
from torch.optim import AdamW

from fp8train.kernels.reference import moments
from fp8train.kernels.reference import optimizer as reference
from fp8train.optim import Fp8AdamW
from tests.optim.support import (
    assert_same_run,
    exact_weight,
    give_gradients,
    members,
    parameters,
    run,
)
from tests.support import BACKENDS, assert_same_bits, relative_error

OPTIONS = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 0.1, "weight_decay": 0.3}
DTYPES = [torch.bfloat16, torch.float32, torch.float16, torch.float64]


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_move_as_adamws_do(dtype, maximize):
    ours = run(Fp8AdamW(parameters(dtype), **OPTIONS, maximize=maximize), range(10))
    oracle = run(AdamW(parameters(torch.float64), **OPTIONS, maximize=maximize), range(10))
    starts = parameters(torch.float64)
    for got, expected, start in zip(members(ours), members(oracle), starts, strict=True):
        error = relative_error(exact_weight(ours, got) - start, expected - start)
        # E4M3 is off by 4% in each step, and only earlier steps' errors reach an update.
        coded = "exp_avg_codes" in ours.state[got]
        assert error < (0.04 if coded else 1e-12 if dtype == torch.float64 else 1e-5)
        assert coded == (got.numel() > 100 and dtype != torch.float64)


def side_by_side(gradients, steps, dtype=torch.float32, **options):
    """Ours and the oracle, each with one matrix of ones, after `gradients(step)`."""
    own = {name: options.pop(name) for name in ("correction",) if name in options}
    pair = [nn.Parameter(torch.ones(32, 128, dtype=kind)) for kind in (dtype, torch.float64)]
    optimizers = Fp8AdamW(pair[:1], **options, **own), AdamW(pair[1:], **options)
    for step in range(steps):
        grad = gradients(step).to(dtype)
        for parameter, optimizer in zip(pair, optimizers, strict=True):
            parameter.grad = grad.to(parameter.dtype)
            optimizer.step()
    return optimizers


def moments_of(optimizer):
    saved = getattr(optimizer, "adamw_state_dict", optimizer.state_dict)()
    return saved["state"][0]["exp_avg"], saved["state"][0]["exp_avg_sq"]


def test_the_second_moment_follows_a_slow_decay_beside_steady_neighbours():
    """Rounded to nearest, a decay of 0.1% is lost, and steps stay too small."""
    scales = torch.randn(32, 128).exp()
    scales[:, ::16] *= 1000

    def gradients(step):
        fallen = torch.arange(128) % 2 * (step >= 100)
        return torch.randn(32, 128) * scales * (1 - 0.99 * fallen)

    ours, oracle = (moments_of(one)[1] for one in side_by_side(gradients, 1500))
    for ratios in (ours / oracle).sqrt().view(-1, 2).unbind(1):
        assert 0.93 < ratios.median() < 1.07


@pytest.mark.parametrize("size", [1e-8, 1.0, 1e8])
def test_no_step_is_much_larger_than_the_rate(size):
    """It would be, if a second moment underflowed beside outliers while the first survived."""
    scales = size * 10 ** (-7 * torch.rand(32, 128))
    weight = nn.Parameter(torch.zeros(32, 128))
    optimizer = Fp8AdamW([weight], lr=1.0, eps=1e-20, weight_decay=0)
    for step in range(100):
        weight.data.zero_()
        weight.grad = torch.randn(32, 128) * scales * (step % 10 < 5)
        optimizer.step()
        assert weight.abs().max() < 3


def test_an_idle_first_moment_dies_away_beside_busy_ones():
    def gradients(step):
        return torch.ones(32, 128) * ((torch.arange(128) == 0) | (step < 20))

    ours, _ = side_by_side(gradients, 600, betas=(0.98, 0.999))
    assert moments_of(ours)[0][:, 1:].mean() < 1e-4


@pytest.mark.parametrize(("correction", "spread"), [(True, 0.05), (False, 0.8)])
def test_updates_far_below_a_last_place_of_bf16_add_up(correction, spread):
    options = {"lr": 2e-5, "weight_decay": 0.5, "correction": correction}
    ours, oracle = side_by_side(lambda _: torch.ones(32, 128), 300, torch.bfloat16, **options)
    moved = (1 - exact_weight(ours, *members(ours))) / (1 - members(oracle)[0].detach())
    assert abs(moved.mean() - 1) < 0.04 and moved.std() < spread


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_a_rate_of_zero_moves_no_weight(dtype):
    optimizer = run(Fp8AdamW(parameters(dtype)))
    before = [exact_weight(optimizer, parameter) for parameter in members(optimizer)]
    optimizer.param_groups[0]["lr"] = torch.tensor(0.0)
    for parameter, expected in zip(members(run(optimizer)), before, strict=True):
        assert_same_bits(exact_weight(optimizer, parameter), expected)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan, 1e30])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_gradient_that_is_not_finite_stays_visible_and_spoils_no_neighbour(dtype, bad):
    def after(value):
        optimizer = run(Fp8AdamW(own := parameters(dtype, [(32, 128), (40,)])))
        give_gradients(own, 3)
        for parameter in own:
            parameter.grad.view(-1)[7] = value
        optimizer.step()
        saved = run(optimizer, [4, 5]).adamw_state_dict()["state"].values()
        return [*own, *(state[name] for state in saved for name in ("exp_avg", "exp_avg_sq"))]

    for got, clean in zip(after(bad), after(0.5), strict=True):
        assert got.isnan().flatten().nonzero().tolist() == [[7]]
        others = ~got.isnan()
        # One element fewer may shift a group's scale, and so a rounding.
        assert relative_error(got[others], clean[others]) < 0.01


@pytest.mark.parametrize("shape", [(32, 128), (40,)])
def test_an_overwritten_weight_loses_its_correction(shape):
    optimizer = run(Fp8AdamW(parameters(shapes=[shape]), lr=1e-2))
    [weight] = members(optimizer)
    before = exact_weight(optimizer, weight).flatten()
    weight.data.view(-1)[:4] = torch.tensor([0.0, -0.0, 1.0, 3.0])  # which no version counter sees
    optimizer.param_groups[0]["lr"] = 0.0
    after = exact_weight(run(optimizer, [9]), weight).flatten()
    assert after[:4].tolist() == [0, 0, 1, 3] and torch.equal(after[128:], before[128:])


@pytest.mark.parametrize("backend", BACKENDS)
def test_pruned_weights_survive_a_checksum_that_is_zero_or_matches_by_chance(backend):
    """Each befalls one group in 2³², and a large model has 2²⁶ groups."""
    [weight] = parameters(shapes=[(32, 128)], device=BACKENDS[backend])
    optimizer = run(Fp8AdamW([weight], backend=backend), [0])
    state, optimizer.param_groups[0]["lr"] = optimizer.state[weight], 0.0
    weight.data[:2, ::2] *= 0
    state["checksums"][0], state["checksums"][1] = 0, moments.checksum(weight.data[1])
    assert (state["correction"][:2, ::2] < 0).any(1).all()
    run(optimizer, [1])
    assert not weight[:2, ::2].any() and not state["correction"][0].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_master_weights_are_copies_with_the_bits_that_still_hold(dtype):
    optimizer = Fp8AdamW(parameters(dtype))
    for weight in members(optimizer):
        assert torch.equal(optimizer.master_weight(weight).double(), weight.double())
    assert not optimizer.state
    for weight in members(run(optimizer)):
        master = optimizer.master_weight(weight)
        assert master.element_size() >= 4 and master.data_ptr() != weight.data_ptr()
        assert torch.equal(master.double(), exact_weight(optimizer, weight))
        weight.data.fill_(30.0)  # which none of them was
        assert (optimizer.master_weight(weight) == 30).all()
    with pytest.raises(ValueError, match="not one of the optimizer's"):
        optimizer.master_weight(weight.clone())


def test_weights_that_are_overwritten_at_every_step_still_learn():
    weight = nn.Parameter(torch.ones(32, 128, dtype=torch.bfloat16))
    optimizer = Fp8AdamW([weight], lr=1e-4, weight_decay=0)
    for step in range(100):
        weight.data[:, 0], weight.grad = step, torch.ones_like(weight)
        optimizer.step()
    assert weight[:, 1:].double().mean().item() == pytest.approx(0.99, abs=5e-4)


def test_noise_comes_from_the_seed_the_parameter_and_the_step_alone():
    before = torch.get_rng_state()
    first = run(Fp8AdamW(parameters()))
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(1)
    assert_same_run(run(Fp8AdamW(parameters())), first)

    def codes(seed=0, place=0, step=0):
        own = [nn.Parameter(torch.ones(32, 128)) for _ in range(2)]
        give_gradients([own[place]], 0)
        optimizer = Fp8AdamW(own, seed=seed)
        optimizer.step()
        for tensor in optimizer.state[own[place]].values():
            tensor.zero_()
        optimizer.state[own[place]]["step"] += step
        optimizer.step()
        return optimizer.state[own[place]]["exp_avg_codes"]

    # Two independent roundings of a value differ a third of the time.
    for other in (codes(seed=1), codes(place=1), codes(step=1)):
        assert 0.28 < (other != codes()).float().mean() < 0.38


def test_the_size_of_the_references_pieces_changes_no_bit(monkeypatch):
    expected = run(Fp8AdamW(parameters()))
    monkeypatch.setattr(reference, "CPU_PIECE", 1024)
    assert_same_run(run(Fp8AdamW(parameters())), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_strides_and_alignment_change_no_bit(backend):
    shapes, device = [(32, 16, 3, 3), (32, 128), (40, 128)], BACKENDS[backend]
    expected = run(Fp8AdamW(parameters(shapes=shapes)), range(2))
    own = parameters(shapes=shapes, device=device)
    own[0].data = own[0].data.contiguous(memory_format=torch.channels_last)
    own[1].data = own[1].data.t().contiguous().t()
    optimizer = Fp8AdamW(own, backend=backend)
    for step in range(2):
        give_gradients(own, step)
        own[2].grad = nn.functional.pad(own[2].grad.flatten(), (1, 0))[1:].view(40, 128)
        optimizer.step()
    assert_same_run(optimizer, expected)
    assert own[1].stride() == (1, 32)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gradient_may_be_wider_than_its_weight(backend):
    own = parameters(shapes=[(32, 128)], device=BACKENDS[backend])
    give_gradients(own, 0)
    grad, own[0].grad = own[0].grad.float(), None
    own[0].grad_dtype = torch.float32
    own[0].grad = grad
    (optimizer := Fp8AdamW(own, backend=backend)).step()
    assert_same_run(optimizer, run(Fp8AdamW(parameters(shapes=[(32, 128)])), [0]))


def test_one_launch_serves_all_parameters_of_a_kind_in_any_groups(launches):
    shapes = [(32, 128), (0, 128), (16, 256), (2, 16, 136), (8,), (16,), (24,)]

    def stepped(backend):
        own = parameters(shapes=shapes, device=BACKENDS[backend])
        groups = [{"params": [one], "lr": 0.1 * index} for index, one in enumerate(own, 1)]
        return run(Fp8AdamW(groups, backend=backend), [0])

    assert_same_run(stepped("triton"), stepped("reference"))
    assert launches == ["adamw_step"] * 2
