"""The optimizer's state: its size, and its way through files and to and from AdamW."""

import copy
import io
from pathlib import Path

import pytest
import torch
import transformers
from torch.optim import SGD, Adam, AdamW

from fp8train.optim import Fp8AdamW
from fp8train.optim.state import state_bytes
from tests.optim.support import assert_same_run, members, parameters, run, snapshot
from tests.support import assert_same_state, relative_error

TWO = [(32, 128), (40,)]
MOMENTS = ("exp_avg", "exp_avg_sq")


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(("correction", "most"), [(True, 7.2), (False, 6.2)])
def test_a_bf16_llama_takes_seven_bytes_for_each_parameter(correction, most):
    sizes = {"hidden_size": 192, "intermediate_size": 520, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, num_hidden_layers=1, **sizes)
    own = list(transformers.LlamaForCausalLM(config).bfloat16().parameters())
    optimizer = run(Fp8AdamW(own, correction=correction), [0])

    def stored(tensors):
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    for parameter, state in optimizer.state.items():
        assert all(type(tensor) is torch.Tensor for tensor in state.values())
        assert stored(state.values()) == 8 + state_bytes(
            parameter.shape, torch.bfloat16, correction
        )
    total = sum(stored([p, p.grad, *optimizer.state[p].values()]) for p in own)
    assert most - 0.2 < total / sum(parameter.numel() for parameter in own) <= most


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_a_run_resumes_exactly_with_the_saved_options(dtype):
    options = {"lr": 0.01, "seed": 7}
    first = run(Fp8AdamW(parameters(dtype), **options))
    resumed = Fp8AdamW(parameters(dtype))
    # Before the weights, to which the corrections belong.
    resumed.load_state_dict(through_a_file(first.state_dict()))
    for parameter, saved in zip(members(resumed), members(first), strict=True):
        parameter.data.copy_(saved)
    assert_same_run(resumed, first)
    assert_same_run(run(resumed, [3, 4]), run(Fp8AdamW(parameters(dtype), **options), range(5)))


def test_a_copy_goes_on_alike_and_alone():
    first = run(Fp8AdamW(parameters(shapes=TWO), backend="reference"))
    second = run(copy.deepcopy(first), [3])
    assert second._backend == "reference"
    assert_same_run(run(first, [3]), second)


def test_the_first_format_loads_and_means_what_it_meant():
    saved = torch.load(Path(__file__).with_name("state_version_1.pt"), weights_only=True)
    optimizer = Fp8AdamW([torch.nn.Parameter(weight) for weight in saved["weights"]])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(
        optimizer.adamw_state_dict()["state"], saved["adamw"], rtol=0, atol=0
    )
    # The checksums still match, or the corrections would go.
    before = saved["optimizer"]["state"][0]["correction"].clone()
    optimizer.param_groups[0]["lr"] = 0.0
    after = run(optimizer, [0]).state_dict()["state"][0]["correction"]
    assert before.any() and torch.equal(after, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_it_takes_over_from_adamw_and_hands_back(dtype):
    oracle = run(AdamW(parameters(dtype), lr=0.01, betas=(0.8, 0.9), foreach=True))
    ours = Fp8AdamW(copy.deepcopy(members(oracle)), correction=False)
    ours.load_state_dict(through_a_file(oracle.state_dict()))
    assert ours.param_groups[0]["betas"] == (0.8, 0.9) and not ours.param_groups[0]["correction"]
    back = AdamW(copy.deepcopy(members(oracle)))
    back.load_state_dict(through_a_file(ours.adamw_state_dict()))
    for one in (oracle, ours, back):
        run(one, [3])
    expected = oracle.state_dict()["state"]
    for got in (ours.adamw_state_dict()["state"], back.state_dict()["state"]):
        for index, state in expected.items():
            assert got[index].keys() == state.keys() and got[index]["step"] == 4
            assert all(relative_error(got[index][name], state[name]) < 0.06 for name in MOMENTS)


def test_adamw_stays_fused_when_it_takes_the_state_back():
    """Otherwise it would also refuse a `GradScaler`."""
    back = run(AdamW(own := parameters(torch.float32, TWO), fused=True))
    (loaded := Fp8AdamW(own)).load_state_dict(back.state_dict())
    assert loaded.param_groups[0].keys() == Fp8AdamW(own).param_groups[0].keys()
    for ours in (loaded, run(Fp8AdamW(own, fused=True))):
        back.load_state_dict(ours.adamw_state_dict())
        assert back.param_groups[0]["fused"]


def test_a_loaded_moment_that_is_not_finite_spoils_no_neighbour():
    oracle = run(AdamW(parameters(torch.float32, TWO[:1])))
    state = oracle.state_dict()["state"][0]
    state["exp_avg"][0, 0], state["exp_avg_sq"][0, 1] = torch.inf, torch.inf
    ours = Fp8AdamW(parameters(shapes=TWO[:1]))
    ours.load_state_dict(oracle.state_dict())
    for name in MOMENTS:
        got = ours.adamw_state_dict()["state"][0][name][0]
        assert got[:2].isnan().all() and relative_error(got[2:], state[name][0, 2:]) < 0.06


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_state_follows_a_model_to_another_dtype(dtype):
    optimizer, expected = (run(Fp8AdamW(parameters(shapes=TWO))) for _ in range(2))
    for parameter in members(optimizer):
        parameter.grad, parameter.data = None, parameter.data.to(dtype)
    got, expected = (run(one, [3]).adamw_state_dict()["state"] for one in (optimizer, expected))
    assert relative_error(got[0]["exp_avg"], expected[0]["exp_avg"]) < 0.06
    assert "correction" not in optimizer.state_dict()["state"][0]


def test_a_group_may_drop_its_correction_during_a_run():
    optimizer = run(Fp8AdamW(parameters(shapes=TWO)))
    optimizer.param_groups[0]["correction"] = False
    assert "correction" not in run(optimizer, [3]).state_dict()["state"][0]


def test_moments_that_are_set_under_adamws_names_replace_the_codes():
    optimizer = run(Fp8AdamW(own := parameters(shapes=TWO[:1])))
    own[0].grad.zero_()
    optimizer.state[own[0]]["exp_avg"] = torch.zeros(32, 128)
    with pytest.raises(ValueError, match="neither Fp8AdamW's nor AdamW's"):
        optimizer.step()
    optimizer.state[own[0]]["exp_avg_sq"] = torch.zeros(32, 128)
    optimizer.step()
    assert not any(optimizer.adamw_state_dict()["state"][0][name].any() for name in MOMENTS)


def test_codes_that_torch_has_laid_over_fp32_moments_are_the_ones_that_load():
    """As `set_optimizer_state_dict` does with a full state dict."""
    first = run(Fp8AdamW(parameters(shapes=TWO[:1])))
    second = run(Fp8AdamW(parameters(torch.float64, TWO[:1])), [7])
    merged = second.state_dict()
    merged["state"][0] = merged["state"][0] | first.state_dict()["state"][0]
    second.load_state_dict(merged)
    got, expected = (one.adamw_state_dict()["state"] for one in (second, first))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_dtype=False)


def cast_to_bf16():
    saved = copy.deepcopy(run(Fp8AdamW(parameters(shapes=TWO))).state_dict())
    saved["state"][0]["exp_avg_sq_spans"] = saved["state"][0]["exp_avg_sq_spans"].bfloat16()
    return saved


def saved_by(kind, shapes=TWO, **options):
    return lambda: run(kind(parameters(shapes=shapes), lr=0.5, **options)).state_dict()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (saved_by(SGD, momentum=0.9), "not AdamW's options"),
        (saved_by(Adam, weight_decay=0.1), "Adam's options"),
        (saved_by(AdamW, amsgrad=True), "no AMSGrad"),
        (saved_by(AdamW, [(32, 128), (41,)]), r"parameter 1 .* shape \[41\], not \[40\]"),
        (saved_by(Fp8AdamW, [(128, 32), (40,)]), r"parameter 0 .* shape \[128, 32\]"),
        (saved_by(Fp8AdamW, [(32, 128), (32, 128)]), r"parameter 1 .* shape \[32, 128\]"),
        (saved_by(Fp8AdamW, TWO[:1]), r"groups of \[1\] parameters, and the optimizer \[2\]"),
        (cast_to_bf16, "something has cast it"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_whole(saved, message):
    optimizer = run(Fp8AdamW(parameters(shapes=TWO)), [5])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved())
    assert_same_state(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_a_users_load_hooks_see_the_state():
    saved, seen = run(Fp8AdamW(parameters(shapes=TWO))).state_dict(), []
    optimizer = Fp8AdamW(parameters(shapes=TWO))
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    for _ in range(2):
        optimizer.load_state_dict(saved)
    assert seen == [2] * 4
