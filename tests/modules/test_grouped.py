"""`Fp8GroupedLinear`, against one `Fp8Linear` or one fp64 product for each group."""

import copy
import io
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8train
from fp8train import Fp8GroupedLinear, Fp8Linear, fp8_state_dict
from fp8train.recipes import resolve
from fp8train.recipes.base import GEMMS
from tests.grouped_support import COUNTS
from tests.layer_support import saved_tensors
from tests.support import (
    BACKENDS,
    RECIPES,
    assert_close,
    assert_same_bits,
    assert_same_state,
    relative_error,
)


def batch(counts=COUNTS, inputs=40, outputs=24, spare=0, device="cpu"):
    rows = sum(counts) + spare
    tensors = torch.randn(rows, inputs), torch.tensor(counts), torch.randn(rows, outputs)
    return [tensor.to(device) for tensor in tensors]


def results(layer, x, counts, grad, call=None):
    x = x.detach().requires_grad_()
    out = (layer if call is None else call)(x, counts)
    return [out, *torch.autograd.grad(out, [x, *layer.parameters()], grad.to(out.dtype))]


def exact(layer, x, counts, grad):
    wide = nn.ParameterList(nn.Parameter(one.detach().double()) for one in layer.parameters())

    def loop(x, counts):
        *parts, rest = x.split([*counts.tolist(), len(x) - int(counts.sum())])
        outs = [nn.functional.linear(part, *(p[g] for p in wide)) for g, part in enumerate(parts)]
        return torch.cat([*outs, rest.new_zeros(len(rest), layer.out_features)])

    return results(wide, x.double(), counts, grad, loop)


@pytest.mark.parametrize("recipe", [*RECIPES[:-1], {"name": "nvfp4", "stochastic_rounding": False}])
def test_each_group_is_a_linear_layer_of_its_own_step_after_step(recipe):
    layer = Fp8GroupedLinear(len(COUNTS), 40, 24, bias=True, recipe=recipe)
    singles = nn.ModuleList(Fp8Linear(40, 24, recipe=recipe) for _ in COUNTS)
    for group, single in enumerate(singles):
        layer.weight.data[group] *= 8.0**group
        single.load_state_dict({"weight": layer.weight[group], "bias": layer.bias[group]})
    for step, growth in enumerate([1, 1.5, 300, 1e-4]):
        sizes = COUNTS[step:] + COUNTS[:step]
        x, counts, grad = batch(sizes)
        x[: max(sizes)] *= growth  # only some groups leave the guard's window
        out, grad_x, grad_w, grad_b = results(layer, x, counts, grad)
        parts = zip(singles, *(t.split(sizes) for t in (x, grad, out, grad_x)), strict=True)
        for group, (single, rows, g, *ours) in enumerate(parts):
            y = single(rows.requires_grad_())
            theirs = [y, *torch.autograd.grad(y, [rows, *single.parameters()], g)]
            for got, expected in zip([*ours, grad_w[group], grad_b[group]], theirs, strict=True):
                assert relative_error(got, expected) < 1e-6 if len(rows) else not got.any()
        fp8train.update_scales(nn.ModuleList([layer, singles]))
        theirs = [fp8_state_dict(single) for single in singles]
        for key, value in fp8_state_dict(layer).items():
            if key != "version":
                assert_same_bits(value, torch.stack([s[key] for s in theirs], 1).flatten(0, 1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_it_is_close_to_fp64_and_rows_past_the_last_group_are_never_read(recipe, backend):
    device, sizes = BACKENDS[backend], [0, 130, 9]
    layer = Fp8GroupedLinear(3, 40, 24, True, device, recipe=recipe, backend=backend)
    x, counts, grad = batch(sizes, spare=5, device=device)
    expected = exact(layer, x, counts, grad)
    x[-5:] = grad[-5:] = math.nan
    got = results(layer, x, counts, grad)
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours, theirs, recipe)
    assert not any(part.any() for part in (got[0][-5:], got[1][-5:], got[2][0], got[3][0]))


@given(
    st.lists(st.sampled_from([0, 0, 1, 17, 127, 128, 129, 256]), min_size=1, max_size=5),
    st.sampled_from([0, 1, 15, 129]),
    st.sampled_from([0, 1, 33, 130]),
    st.sampled_from([0, 3]),
    st.sampled_from(RECIPES),
    st.sets(st.sampled_from(GEMMS)),
)
def test_values_that_every_format_holds_multiply_exactly(sizes, inputs, outputs, spare, name, kept):
    recipe = {
        "name": name,
        "high_precision": kept,
        **({"hadamard": False} if name == "nvfp4" else {}),
    }
    layer = Fp8GroupedLinear(len(sizes), inputs, outputs, bias=True, recipe=recipe)
    x, counts, grad = batch(sizes, inputs, outputs, spare)
    for tensor in (x, grad, layer.weight.data, layer.bias.data):
        tensor.sign_()
    pairs = zip(results(layer, x, counts, grad), exact(layer, x, counts, grad), strict=True)
    for got, expected in pairs:
        torch.testing.assert_close(got, expected.float(), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_value_stays_visible_and_stays_in_its_group(recipe, bad):
    for where in range(3):
        layer = Fp8GroupedLinear(4, 40, 24, recipe=recipe)
        x, counts, grad = batch([3, 130, 0, 7])
        (x, grad, layer.weight.data[1])[where][5, 2] = bad
        out, grad_x, grad_w = results(layer, x, counts, grad)
        spoiled = [not part.isfinite().all() for part in (out, grad_x, grad_w)]
        assert spoiled == [[True, False, True], [False, True, True], [True, True, False]][where]
        others = (out[:3], out[-7:], grad_x[:3], grad_x[-7:], grad_w[[0, 2, 3]])
        assert all(part.isfinite().all() for part in others)
        assert all(value.isfinite().all() for value in fp8_state_dict(layer).values())


@pytest.mark.parametrize("options", [{}, {"cache_weight": True}, {"high_precision": "forward"}])
@pytest.mark.parametrize("recompute", [False, True])
def test_an_idle_groups_history_stands_still(options, recompute):
    layer = Fp8GroupedLinear(3, 40, 24, recipe={**options, "recompute_weight": recompute})
    optimizer, states = torch.optim.SGD(layer.parameters(), lr=0.1), []
    for microbatches in ([[4, 4, 4]], [[4, 0, 0], [0, 0, 9]]):
        for sizes in microbatches:
            results(layer, *batch(sizes))
        optimizer.step()
        states.append(fp8_state_dict(layer))
    for key in (key for key in states[0] if key.endswith("history")):
        assert (states[1][key] > 0).sum(1).tolist() == [2, 1, 2]
        assert_same_bits(states[1][key][1], states[0][key][1])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("option", ["cache_weight", "recompute_weight"])
def test_options_that_save_time_or_memory_change_no_bit(recipe, option):
    outcomes = []
    for on in (False, True):
        torch.manual_seed(0)
        layer = Fp8GroupedLinear(3, 40, 24, recipe={"name": recipe, option: on})
        optimizer, seen = torch.optim.SGD(layer.parameters(), lr=0.1), []
        for sizes in ([5, 0, 9], [0, 3, 1], [2, 2, 2], [1, 0, 0]):
            seen += results(layer, *batch(sizes))
            layer.weight.grad = seen[-1]
            if len(seen) % 2 == 0:
                optimizer.step()
        outcomes.append({**dict(enumerate(seen)), **fp8_state_dict(layer)})
    assert_same_state(*outcomes)


@pytest.mark.parametrize("recipe", RECIPES)
def test_backward_keeps_one_byte_per_element_and_nothing_for_a_frozen_weight(recipe):
    layer = Fp8GroupedLinear(2, 256, 384, recipe=recipe)
    x, counts, _ = batch([256, 256], 256)
    for trained, matrices in ((True, 2), (False, 1)):
        layer.requires_grad_(trained)
        out, saved = saved_tensors(lambda: layer(x.requires_grad_(), counts))
        assert max(t.numel() for t in saved if t.element_size() > 1) < 2000
        assert sum(tensor.numel() > 50_000 for tensor in saved) == matrices
        out.sum().backward()  # its gradient has no strides
    assert_close(x.grad, 2 * layer.weight.sum(1).repeat_interleave(256, 0), recipe)


def test_autocast_gives_its_dtype_and_gradients_keep_theirs():
    layer, (x, counts, grad) = Fp8GroupedLinear(len(COUNTS), 40, 24, bias=True), batch()
    with torch.autocast("cpu", torch.bfloat16):
        got = results(layer, x, counts, grad)
    assert [tensor.dtype for tensor in got] == [torch.bfloat16] + [torch.float32] * 3
    for ours, theirs in zip(got, exact(layer, x, counts, grad), strict=True):
        assert_close(ours, theirs, "delayed")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_checkpointing_and_a_resumed_copy_change_no_bit(recipe, reentrant):
    first = Fp8GroupedLinear(len(COUNTS), 40, 24, recipe=recipe)
    results(first, *batch())
    fp8train.update_scales(first)
    second = Fp8GroupedLinear(len(COUNTS), 40, 24, recipe=recipe)
    second.load_state_dict(first.state_dict())
    fp8train.load_fp8_state_dict(second, fp8_state_dict(first))
    file = io.BytesIO()
    torch.save(first, file)
    third = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    x, counts, grad = batch()
    checkpoint(first, x.requires_grad_(), counts, use_reentrant=reentrant).backward(grad)
    for other in (second, third):
        other(x, counts).backward(grad)
        assert_same_bits(other.weight.grad, first.weight.grad)
        assert_same_state(fp8_state_dict(other), fp8_state_dict(first))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*RECIPES, {"high_precision": GEMMS}])
def test_one_whole_graph_serves_every_routing_and_equals_eager_mode(recipe):
    torch.compiler.reset()
    eager = Fp8GroupedLinear(3, 40, 24, bias=True, recipe=recipe)
    layer = copy.deepcopy(eager)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in ([100, 0, 200], [300, 0, 0], [90, 95, 500]):
        data = batch(sizes)
        with torch._dynamo.config.patch(error_on_recompile=True):
            ours = results(layer, *data, compiled)
        for got, expected in zip(ours, results(eager, *data), strict=True):
            assert_same_bits(got, expected)
        fp8train.update_scales(nn.ModuleList([layer, eager]))
    assert_same_state(fp8_state_dict(layer), fp8_state_dict(eager))
    with pytest.raises(RuntimeError, match="counts are negative, or add up to more"):
        compiled(data[0].requires_grad_(), torch.tensor([600, 90, 0]))


@pytest.mark.parametrize(
    ("counts", "error", "message"),
    [
        ([2, 4], TypeError, "counts must be a tensor of integers, got list"),
        (torch.tensor([2.0, 4.0]), TypeError, "integers, got torch.float32"),
        (torch.tensor([True, False]), TypeError, "integers, got torch.bool"),
        (
            torch.tensor([2, 2, 2]),
            ValueError,
            r"one count for each of its 2 groups, got shape \[3\]",
        ),
        (torch.tensor([[2, 4]]), ValueError, "one count for each"),
        (torch.tensor([2, 4], device="meta"), ValueError, "on cpu but counts on meta"),
        (torch.tensor([-1, 7]), ValueError, r"0 or more .* 6 rows, got \[-1, 7\]"),
        (torch.tensor([2, 5]), ValueError, "add up to at most"),
        (torch.tensor([2**62, 2**62]), ValueError, "add up to at most"),
    ],
)
def test_bad_counts_are_refused(counts, error, message):
    with pytest.raises(error, match=message):
        Fp8GroupedLinear(2, 16, 16)(torch.ones(6, 16), counts)


def test_other_bad_arguments_are_refused():
    layer, counts = Fp8GroupedLinear(2, 16, 16), torch.tensor([2, 4], dtype=torch.int32)
    with pytest.raises(ValueError, match=r"\[rows, in_features\] input, got shape \[2, 3, 16\]"):
        layer(torch.ones(2, 3, 16), counts)
    with pytest.raises(ValueError, match="last dimension is 16"):
        layer(torch.ones(6, 8), counts)
    with pytest.raises(TypeError, match="cast one of them or use autocast"):
        layer(torch.ones(6, 16).half(), counts)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(torch.ones(6, 16), counts).sum(), layer.weight, create_graph=True)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda x: layer(x, counts).sum())(torch.ones(6, 16))
    with pytest.raises(ValueError, match="num_groups must be an integer of 1 or more"):
        Fp8GroupedLinear(0, 16, 16)
    layer.weight = nn.Parameter(layer.weight[:1])
    with pytest.raises(ValueError, match="scales for 2 experts, but weights for 1"):
        layer(torch.ones(6, 16), torch.tensor([6]))


def test_it_runs_on_meta():
    layer = Fp8GroupedLinear(len(COUNTS), 40, 24, bias=True, device="meta")
    shapes = [tuple(tensor.shape) for tensor in results(layer, *batch(device="meta"))]
    assert shapes == [(296, 24), (296, 40), (7, 24, 40), (7, 24)]


def test_revert_leaves_a_layer_in_high_precision_that_converts_again():
    layer, data = Fp8GroupedLinear(len(COUNTS), 40, 24, bias=True), batch(spare=2)
    fp8train.revert(layer)
    assert repr(layer) == "GroupedLinear(num_groups=7, in_features=40, out_features=24, bias=True)"
    for got, expected in zip(results(layer, *data), exact(layer, *data), strict=True):
        assert relative_error(got, expected) < 1e-6
    assert "7 x 40 -> 24  mxfp8" in str(fp8train.convert(layer, "mxfp8"))
    assert type(layer) is Fp8GroupedLinear and layer.recipe == resolve("mxfp8")


def test_the_operators_agree_with_their_fakes():
    calls = {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "fp8train":
                calls[operator, str([arg for arg in args if isinstance(arg, str)])] = args
            return operator(*args, **(kwargs or {}))

    for name, kept in itertools.product(["delayed", "rowwise", "blockwise", "nvfp4"], [(), GEMMS]):
        layer = Fp8GroupedLinear(2, 33, 5, bias=True, recipe={"name": name, "high_precision": kept})
        with Recorder():
            results(layer, *batch([3, 130], 33, 5))
    assert len({operator for operator, _ in calls}) == 6
    for (operator, _), args in calls.items():
        real = operator(*args)
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            fake = operator(*args)
        layouts = [
            [(t.shape, t.stride(), t.dtype) for t in torch.utils._pytree.tree_leaves(result)]
            for result in (real, fake)
        ]
        assert layouts[0] == layouts[1], operator
