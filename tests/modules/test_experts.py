"""The experts of transformers' models in FP8, against an fp64 loop and transformers' own code."""

import copy
import functools
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fp8train
from fp8train import fp8_state_dict
from fp8train.kernels import reference
from fp8train.recipes.base import GEMMS
from tests.experts_support import EXPERTS, HIDDEN, KINDS, by_loop, experts_of, results, routed
from tests.layer_support import saved_tensors
from tests.support import BACKENDS, RECIPES, assert_same_bits, assert_same_state, relative_error

pytestmark = pytest.mark.slow

UNQUANTIZED = {"high_precision": GEMMS}


def converted(kind, recipe="delayed", backend="auto", **options):
    module = experts_of(kind, **options)
    fp8train.convert(module, recipe, backend=backend)
    return module


def exact(kind, x, ids, weights, grad):
    module = experts_of(kind).double()
    return results(
        module, x.double(), ids, weights.double(), grad, functools.partial(by_loop, module)
    )


def with_sentinels(tokens=150):
    x, ids, weights, grad = routed(tokens)
    ids[::3, 0], ids[::5, 1], weights[1::7, 0] = EXPERTS, -1, 0
    return x, ids, weights, grad


@pytest.mark.parametrize("kind", KINDS)
def test_unquantized_it_equals_the_loop_even_at_a_routing_weight_of_zero(kind):
    data = with_sentinels()
    got, expected = results(converted(kind, UNQUANTIZED), *data), exact(kind, *data)
    assert {name for name in got if not relative_error(got[name], expected[name]) < 1e-5} == set()


def test_a_norm_that_takes_no_ids_is_called_as_a_module():
    module, data = experts_of("swiglu"), with_sentinels()
    module.has_post_expert_norm, module.post_expert_norm = True, nn.RMSNorm(HIDDEN, eps=1e-3)
    plain = copy.deepcopy(module)
    plain._apply_post_expert_norm = lambda y, ids: plain.post_expert_norm(y)
    fp8train.convert(module, UNQUANTIZED)
    got, expected = results(module, *data), results(plain, *data, functools.partial(by_loop, plain))
    assert {name for name in got if not relative_error(got[name], expected[name]) < 1e-5} == set()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_recipe_is_close_to_the_loop(kind, recipe):
    data, module = with_sentinels(), converted(kind, recipe)
    expected = exact(kind, *data)
    for _ in range(2):
        errors = {k: relative_error(v, expected[k]) for k, v in results(module, *data).items()}
        # Up to seven casts lie on a path, where one GEMM has two.
        assert max(errors.values()) < math.sqrt(7 / 2) * (0.2 if recipe == "nvfp4" else 0.06), (
            errors
        )
        assert errors["output"] > 0.01
        fp8train.update_scales(module)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "recipe"), [("swiglu", "delayed"), ("gpt_oss", "blockwise")])
def test_triton_tracks_the_reference_in_as_many_launches_for_any_experts(kind, recipe, launches):
    device, counts = BACKENDS["triton"], []
    for experts in (3, 5):
        data = [tensor.to(device) for tensor in routed(20, experts=experts)]
        got, expected = (
            results(converted(kind, recipe, backend, experts=experts).to(device), *data)
            for backend in ("triton", "reference")
        )
        assert all(relative_error(got[name], expected[name]) < 0.01 for name in got)
        counts.append(len(launches))
    assert counts[1] == 2 * counts[0] > 0


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["swiglu", "gpt_oss", "normed"])
def test_what_no_token_reaches_is_exactly_zero_and_is_never_read(kind, recipe):
    module, (x, ids, weights, grad) = converted(kind, recipe), with_sentinels()
    absent = (ids < 0) | (ids >= EXPERTS)
    x[absent.all(1)] = grad[absent.all(1)] = weights[absent] = math.nan
    for name, parameter in module.named_parameters():
        parameter.data[1] = 1 if name == "gains" else math.nan
    got = results(module, x, ids, weights, grad)
    assert all(value.isfinite().all() for value in got.values())
    zeros = [got["output"][absent.all(1)], got["states"][absent.all(1)], got["routing"][absent]]
    zeros += [got[name][1] for name, _ in module.named_parameters()]
    assert not any(part.any() for part in zeros)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "nvfp4"])
@pytest.mark.parametrize("tokens", [0, 4])
def test_without_a_routed_token_all_is_zero_and_no_history_moves(kind, recipe, tokens):
    module, (x, ids, weights, grad) = converted(kind, recipe), routed(tokens)
    got = results(module, x, ids + EXPERTS, weights, grad)
    assert got["output"].shape == x.shape and not any(value.any() for value in got.values())
    assert not any(v.any() for key, v in fp8_state_dict(module).items() if "pending" in key)


def test_one_expert_may_take_every_token_and_twice():
    x, ids, weights, grad = routed(200)
    data = x, ids.fill_(3), weights, grad
    got, expected = results(converted("swiglu", UNQUANTIZED), *data), exact("swiglu", *data)
    assert all(relative_error(got[name], expected[name]) < 1e-5 for name in got)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_non_finite_state_or_routing_weight_stays_visible_in_its_token(recipe):
    x, ids, weights, grad = routed()
    x[3, 0], weights[9, 1] = math.inf, math.nan
    got = results(converted("swiglu", recipe), x, ids, weights, grad)
    for name in ("output", "states"):
        assert got[name].isfinite().all(1).logical_not().nonzero().flatten().tolist() == [3, 9]
    for name in ("gate_up_proj", "down_proj"):
        spoiled = got[name].isfinite().flatten(1).all(1).logical_not().nonzero().flatten()
        assert set(spoiled.tolist()) == {*ids[3].tolist(), int(ids[9, 1])}


def test_routing_weights_far_from_one_neither_clip_nor_flush_without_the_guard():
    for factor in (1e-5, 100.0):
        x, ids, weights, grad = routed()
        data, module = (x, ids, weights * factor, grad), converted("swiglu", {"guard": False})
        results(module, *data)
        fp8train.update_scales(module)
        got, expected = results(module, *data), exact("swiglu", *data)
        assert relative_error(got["down_proj"], expected["down_proj"]) < 0.1


def test_only_the_plain_gate_rides_in_the_cast(monkeypatch):
    gates, cast = [], reference.grouped_cast

    def watched(*args):
        gates.append(args[-1] is not None and args[-1].tensors[0] is not None)
        return cast(*args)

    def is_fused(module):
        gates.clear()
        module(*routed(8)[:3])
        return any(gates)

    monkeypatch.setattr(reference, "grouped_cast", watched)
    assert [kind for kind in KINDS if is_fused(converted(kind))] == ["swiglu", "normed"]
    hooked, replaced = converted("swiglu"), converted("swiglu")
    hooked.act_fn.register_forward_hook(lambda module, args, out: out * 0)
    replaced._apply_gate = lambda h: h.chunk(2, 1)[0] * 0
    for module in (hooked, replaced):
        assert not is_fused(module) and not module(*routed(8)[:3]).any()


@pytest.mark.parametrize("change", ["hook", "global hook", "parameter", "method", "in place"])
def test_backward_goes_through_the_gate_as_it_was_in_forward(change):
    def call(module, *data):
        def halve(child, args, out):
            return out * 0.5 if child is module.act_fn else out

        if change == "parameter":
            return functional_call(module, {"act_fn.weight": module.act_fn.weight * 3}, data)
        scopes = {
            "hook": lambda: module.act_fn.register_forward_hook(halve),
            "global hook": lambda: nn.modules.module.register_module_forward_hook(halve),
            "method": lambda: mock.patch.object(module, "_apply_gate", lambda h: h[:, ::2].tanh()),
            "in place": lambda: mock.patch.object(module.act_fn, "inplace", True),
        }
        with scopes[change]():
            return module(*data)

    kind = "ungated" if change in ("parameter", "in place") else "swiglu"
    modules = converted(kind, UNQUANTIZED), experts_of(kind)
    for module in modules if change == "in place" else ():
        module.act_fn = nn.SiLU()
    got, expected = (results(m, *routed(), functools.partial(call, m)) for m in modules)
    assert all(relative_error(got[name], expected[name]) < 1e-5 for name in got)


@pytest.mark.parametrize(  # in the proportions of Qwen3-30B-A3B, Mixtral, Gemma 4 and GPT-OSS
    ("kind", "hidden", "width"),
    [("swiglu", 256, 96), ("swiglu", 64, 224), ("geglu", 256, 64), ("gpt_oss", 128, 128)],
)
def test_it_saves_at_most_six_tenths_of_what_transformers_does(kind, hidden, width):
    sizes = {"hidden_size": hidden, "intermediate_size": width}
    x, ids, weights, _ = routed(2560, hidden=hidden)
    totals = []
    for module in (experts_of(kind, **sizes), converted(kind, {"recompute_weight": True}, **sizes)):
        inputs = x.bfloat16().requires_grad_(), ids, weights.bfloat16().requires_grad_()
        saved = saved_tensors(functools.partial(module.bfloat16(), *inputs))[1]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
        for parameter in module.parameters():
            storages.pop(parameter.data_ptr(), None)
        totals.append(sum(storages.values()))
    assert totals[1] <= 0.6 * totals[0]


@pytest.mark.parametrize("kind", ["swiglu", "gpt_oss"])
@pytest.mark.parametrize("trained", ["states", "routing", "down_proj", "gate_up_proj"])
def test_each_gradient_is_the_same_when_it_alone_is_needed(kind, trained):
    x, ids, weights, grad = routed()
    expected = results(converted(kind), x, ids, weights, grad)[trained]
    module = converted(kind).requires_grad_(False)
    leaf = {"states": x, "routing": weights, **dict(module.named_parameters())}[trained]
    leaf.requires_grad_()
    module(x, ids, weights).backward(grad)
    assert_same_bits(leaf.grad, expected)
    assert leaf.grad.is_contiguous()


@pytest.mark.parametrize("kind", KINDS)
def test_under_autocast_each_result_has_the_dtype_that_transformers_gives(kind):
    data = routed()
    with torch.autocast("cpu", torch.bfloat16):
        got = results(converted(kind, "rowwise"), *data)
    assert {value.dtype for value in got.values()} == {torch.float32}
    assert relative_error(got["states"], exact(kind, *data)["states"]) < 0.1
    narrow = converted(kind).bfloat16()
    assert narrow(*data[:3]).dtype == torch.float32
    assert narrow(data[0].bfloat16(), *data[1:3]).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["swiglu", "gpt_oss"])
@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_checkpointing_changes_no_bit(kind, recipe):
    plain, module = converted(kind, recipe), converted(kind, recipe)
    for seed in range(2):
        call = functools.partial(checkpoint, module, use_reentrant=False)
        assert_same_state(
            results(module, *routed(seed=seed), call), results(plain, *routed(seed=seed))
        )
        fp8train.update_scales(nn.ModuleList([plain, module]))
    assert_same_state(fp8_state_dict(module), fp8_state_dict(plain))


@pytest.mark.parametrize(
    ("kind", "recipe", "compiler"),
    [
        ("swiglu", "delayed", "inductor"),
        ("swiglu", {"name": "nvfp4", "recompute_weight": True}, "aot_eager"),
        ("gpt_oss", {"name": "blockwise", "high_precision": "forward"}, "aot_eager"),
        ("normed", {"name": "rowwise", "high_precision": "grad_weight"}, "aot_eager"),
    ],
)
def test_one_whole_graph_serves_every_routing(kind, recipe, compiler):
    torch.compiler.reset()
    eager, counter = converted(kind, recipe), CompileCounterWithBackend(compiler)
    module = copy.deepcopy(eager)
    compiled = torch.compile(module, fullgraph=True, backend=counter)
    for seed in range(3):
        data = routed(seed=seed)
        assert_same_state(results(module, *data, compiled), results(eager, *data))
        fp8train.update_scales(nn.ModuleList([eager, module]))
    assert counter.frame_count == 1
    assert_same_state(fp8_state_dict(module), fp8_state_dict(eager))


@pytest.mark.parametrize("kind", KINDS)
def test_the_code_around_the_kernels_reads_no_value_on_the_host(kind):
    class RefuseReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            # Indexing has the second tag for the sake of boolean masks.
            by_numbers = operator is torch.ops.aten.index.Tensor and args[1][0].dtype != torch.bool
            assert by_numbers or reads.isdisjoint(operator.tags), operator
            return operator(*args, **(kwargs or {}))

    module, data = converted(kind), routed()
    with RefuseReads():
        results(module, *data)
        fp8train.update_scales(module)
        with pytest.raises(AssertionError, match="_local_scalar_dense"):
            data[0].sum().item()


def test_routing_that_does_not_fit_is_refused():
    module, (x, ids, weights, _) = converted("swiglu"), routed(8)
    with pytest.raises(TypeError, match="top_k_index must be a tensor of integers"):
        module(x, weights, ids)
    with pytest.raises(ValueError, match=r"got shapes \[7, 48\], \[8, 2\], \[8, 2\]"):
        module(x[1:], ids, weights)
    with pytest.raises(ValueError, match="last dimension is 48"):
        module(x[:, 1:], ids, weights)
