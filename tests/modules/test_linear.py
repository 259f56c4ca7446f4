"""The promises of Fp8Linear, under every recipe."""

import copy
import itertools
import math
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fp8train import Fp8Linear, fp8_state_dict, update_scales
from fp8train.formats.elements import FLOAT_DTYPES
from fp8train.kernels import dispatch
from fp8train.modules import function
from fp8train.recipes import DelayedScaling
from fp8train.recipes.base import GEMMS
from tests.layer_support import pair, results, saved_tensors
from tests.support import (
    BACKENDS,
    DEVICE,
    RECIPES,
    assert_close,
    assert_same_bits,
    assert_same_state,
    relative_error,
)

every_recipe = pytest.mark.parametrize("recipe", RECIPES)


@every_recipe
@pytest.mark.parametrize("tokens", [1, 17, 129])
def test_ragged_sizes_are_close(recipe, tokens):
    layer, plain = pair(712, 50, recipe)
    x, grad = torch.randn(tokens, 712), torch.randn(tokens, 50)
    for _ in range(2):
        for got, expected in zip(results(layer, x, grad), results(plain, x, grad), strict=True):
            assert_close(got, expected, recipe)
        update_scales(layer)


@every_recipe
@given(
    st.lists(st.integers(0, 3), max_size=3), st.integers(0, 40), st.integers(0, 40), st.booleans()
)
def test_any_shape_gives_nn_linears_shapes(recipe, leading, inputs, outputs, bias):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element")
        layer, plain = pair(inputs, outputs, recipe, bias=bias)
    x, grad = torch.randn(*leading, inputs), torch.randn(*leading, outputs)
    for got, expected in zip(results(layer, x, grad), results(plain, x, grad), strict=True):
        assert got.shape == expected.shape and got.is_contiguous() and got.isfinite().all()


@every_recipe
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_batch_gives_zero_gradients_and_leaves_the_scales(recipe, backend):
    device = BACKENDS[backend]
    layer = Fp8Linear(24, 8, recipe=recipe, backend=backend, device=device)
    results(layer, torch.randn(4, 24, device=device), torch.randn(4, 8, device=device))
    update_scales(layer)
    before = fp8_state_dict(layer)
    out, *gradients = results(
        layer, torch.empty(0, 24, device=device), torch.empty(0, 8, device=device)
    )
    update_scales(layer)
    assert out.shape == (0, 8) and not any(gradient.any() for gradient in gradients)
    for key, tensor in fp8_state_dict(layer).items():
        assert_same_bits(tensor, before[key])


def views(rows, cols, device):
    wide = torch.randn(2 * rows + 1, 2 * cols + 1, device=device)
    yield wide[:cols, :rows].t()
    yield wide[: 2 * rows : 2, 1 : 2 * cols : 2]
    yield wide[0, :cols].expand(rows, cols)
    yield wide.flatten()[1 : 1 + rows * cols].view(rows, cols)


@pytest.mark.parametrize(
    ("recipe", "backend"), [*((recipe, "reference") for recipe in RECIPES), ("delayed", "triton")]
)
def test_any_layout_equals_the_contiguous_copy_and_is_left_unchanged(recipe, backend):
    device = BACKENDS[backend]
    sizes = ((19, 24), (20, 24), (19, 20))
    for x, weight, grad in zip(*(views(*size, device) for size in sizes), strict=True):
        layer = Fp8Linear(24, 20, recipe=recipe, backend=backend, device=device)
        twin, dense = copy.deepcopy(layer), [t.contiguous().clone() for t in (x, weight, grad)]
        layer.weight, twin.weight = nn.Parameter(weight), nn.Parameter(dense[1])
        for got, expected in zip(
            results(layer, x, grad), results(twin, dense[0], dense[2]), strict=True
        ):
            assert got.is_contiguous()
            assert_same_bits(got, expected)
        assert all(map(torch.equal, (x, weight, grad), dense))


@every_recipe
@pytest.mark.parametrize("backend", BACKENDS)
def test_three_rows_at_a_stride_of_2_to_the_30(recipe, backend):
    options = {"device": BACKENDS[backend], "dtype": torch.bfloat16}
    layer = Fp8Linear(32, 16, recipe=recipe, backend=backend, **options)
    x, grad = torch.randn(3, 32, **options), torch.randn(3, 16, **options)
    far = x.new_empty(2**31 + 32).as_strided((3, 32), (2**30, 1)).copy_(x)
    twin = copy.deepcopy(layer)
    for got, expected in zip(results(layer, far, grad), results(twin, x, grad), strict=True):
        assert_same_bits(got, expected)


@every_recipe
def test_zeros_give_zeros_and_finite_scales(recipe):
    layer = Fp8Linear(40, 24, bias=False, recipe=recipe)
    x = torch.randn(8, 40)
    x[2] = 0
    out, grad_x, grad_w = results(layer, x, torch.zeros(8, 24))
    assert not out[2].any() and out[0].any() and not grad_x.any() and not grad_w.any()
    nn.init.zeros_(layer.weight)
    out, grad_x, grad_w = results(layer, x, torch.randn(8, 24))
    assert not out.any() and not grad_x.any() and grad_w.isfinite().all()
    update_scales(layer)
    assert all(tensor.isfinite().all() for tensor in fp8_state_dict(layer).values())


@every_recipe
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["input", "grad"])
def test_a_non_finite_value_is_visible_and_forgotten(recipe, value, where):
    layer, plain = pair(64, 48, recipe)
    x, grad = torch.randn(32, 64), torch.randn(32, 48)
    bad = {"input": x.clone(), "grad": grad.clone()}
    bad[where][3, 5] = value
    out, grad_x, grad_w, _ = results(layer, bad["input"], bad["grad"])
    assert not (out if where == "input" else grad_x)[3].isfinite().any()
    assert not grad_w.isfinite().all()
    update_scales(layer)
    assert all(tensor.isfinite().all() for tensor in fp8_state_dict(layer).values())
    for got, expected in zip(results(layer, x, grad), results(plain, x, grad), strict=True):
        assert_close(got, expected, recipe)


@every_recipe
def test_a_grad_scaler_sees_the_overflow_and_skips(recipe):
    layer = Fp8Linear(32, 16, bias=False, recipe=recipe)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    scaler, moved = torch.amp.GradScaler("cpu", init_scale=2.0**17, backoff_factor=2.0**-10), []
    for _ in range(2):
        before = layer.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = layer(torch.randn(8, 32)).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(layer.weight, before))
    assert moved == [False, True] and layer.weight.isfinite().all()


@every_recipe
def test_dtypes_are_nn_linears(recipe):
    for inputs, weights, autocast in itertools.product(
        FLOAT_DTYPES, FLOAT_DTYPES, [None, *FLOAT_DTYPES[1:]]
    ):
        layer, plain = pair(32, 16, recipe, dtype=weights)
        x = torch.randn(16, 32, dtype=inputs)
        if autocast is None and inputs != weights:
            with pytest.raises(TypeError, match="cast one of them or use autocast"):
                layer(x)
            continue
        grad = torch.randn(16, 16, dtype=autocast or inputs)
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            both = results(layer, x, grad), results(plain, x, grad)
        for got, expected in zip(*both, strict=True):
            assert got.dtype == expected.dtype
            assert_close(got, expected, recipe)


@every_recipe
@pytest.mark.parametrize("backend", BACKENDS)
def test_nothing_depends_on_the_default_dtype_or_device(recipe, backend):
    options = {"device": BACKENDS[backend], "dtype": torch.float32}
    x, weight, grad = (torch.randn(16, 16, **options) for _ in range(3))

    def run():
        layer = Fp8Linear(16, 16, False, recipe=recipe, backend=backend, **options)
        layer.weight = nn.Parameter(weight)
        got = results(layer, x, grad)
        update_scales(layer)
        return {**dict(enumerate(got)), **fp8_state_dict(layer)}

    expected = run()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_state(got, expected)


@pytest.fixture
def gemms(monkeypatch):
    """The interval of promotion of each quantized GEMM that runs."""
    calls, matmul = [], dispatch.matmul
    monkeypatch.setattr(dispatch, "matmul", lambda *args: calls.append(args[3]) or matmul(*args))
    return calls


@every_recipe
@pytest.mark.parametrize(("need_x", "need_w"), [(True, True), (True, False), (False, True)])
def test_only_what_a_gradient_needs_is_computed_and_saved(gemms, recipe, need_x, need_w):
    layer = Fp8Linear(64, 32, recipe=recipe).requires_grad_(need_w)
    x = torch.randn(96, 64, requires_grad=need_x)
    out, saved = saved_tensors(lambda: layer(x))
    out.sum().backward()
    assert len(gemms) == 1 + need_x + need_w
    large = sorted(tensor.nbytes for tensor in saved if tensor.dim() == 2 and tensor.numel() > 512)
    assert all(tensor.nbytes <= 1024 for tensor in saved if tensor.nbytes not in large)
    per_byte = 2 if recipe == "nvfp4" else 1
    assert large == [64 * 32 // per_byte] * need_x + [96 * 64 // per_byte] * need_w


def test_no_grad_casts_one_direction(monkeypatch):
    asked, cast = [], dispatch.cast
    monkeypatch.setattr(dispatch, "cast", lambda *a, **k: asked.append(a[2]) or cast(*a, **k))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            Fp8Linear(8, 8)(torch.ones(2, 8, requires_grad=True))
    assert asked == [None] * 4


@every_recipe
@pytest.mark.parametrize("kept", [*GEMMS, GEMMS])
def test_each_gemm_can_stay_in_high_precision(recipe, kept):
    layer, plain = pair(64, 48, {"name": recipe, "high_precision": kept})
    x, grad = torch.randn(32, 64), torch.randn(32, 48)
    errors = map(relative_error, results(layer, x, grad), results(plain, x, grad))
    exact = [error < 1e-6 for error in errors]
    assert exact == [*(gemm in layer.recipe.high_precision for gemm in GEMMS), True]


def test_accumulation_is_chosen_per_gemm(gemms):
    results(
        Fp8Linear(8, 8, recipe={"fast_accum": ["grad_weight"]}), torch.ones(2, 8), torch.ones(2, 8)
    )
    assert gemms == [1024, 1024, 0]


@pytest.mark.parametrize(
    ("recipe", "count"),
    [("delayed", 9), ({"guard": False}, 6), ("blockwise", 6), ("rowwise", 9)],
)
def test_triton_launches(launches, recipe, count):
    layer = Fp8Linear(32, 32, recipe=recipe, backend="triton", device=DEVICE)
    results(layer, *torch.randn(2, 16, 32, device=DEVICE))
    assert len(launches) == count


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_a_step_has_no_swizzle_pass(launches, recipe):
    layer = Fp8Linear(32, 32, recipe=recipe, backend="triton", device=DEVICE)
    results(layer, *torch.randn(2, 16, 32, device=DEVICE))
    assert launches and "move_scales" not in launches


def test_the_output_may_be_edited_in_place():
    layer, plain = pair(32, 32)
    x, grad = torch.randn(2, 2, 9, 32)
    got, expected = (
        results(nn.Sequential(m, nn.Hardtanh(-9, 9, True)), x, grad) for m in (layer, plain)
    )
    assert_close(got[1], expected[1], "delayed")


def test_a_gradient_in_eval_mode_warns_once():
    function._warn_once.cache_clear()
    x = torch.randn(2, 4, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results(Fp8Linear(8, 8, recipe="current").eval(), *x)
        Fp8Linear(8, 8).eval()(x)
        assert not caught
        for _ in range(2):
            results(Fp8Linear(8, 8).eval(), *x)
    assert len(caught) == 1 and ".train()" in str(caught[0].message)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 7), r"last dimension is 8, got shape \[2, 7\]"),
        (torch.ones(()), r"got shape \[\]"),
        (torch.ones(2, 8).double(), "float32, bfloat16 or float16, but its input is torch.float64"),
        (torch.ones(2, 8, device="meta"), "input on meta but its weight on cpu"),
    ],
)
def test_bad_inputs_are_named(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Fp8Linear(8, 8)(x)


def test_a_second_derivative_is_refused():
    x = torch.ones(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(Fp8Linear(8, 8)(x).sum(), x, create_graph=True)


def test_a_released_pickle_promotes_as_its_recipe_says():
    """It describes each GEMM by a flag, where a number now stands."""
    file = Path(__file__).parents[1] / "version_1" / "delayed.pt"
    (layer,) = torch.load(file, weights_only=False)
    assert layer.recipe == DelayedScaling()
    assert [gemm.promote_every for gemm in layer._gemms] == [0, 1024, 1024]
    assert fp8_state_dict(layer)["grad.e5m2.history"][0, 0] == 1


@pytest.mark.parametrize("backend", [*BACKENDS, "cublas"])
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", {"high_precision": GEMMS}])
@pytest.mark.parametrize("shape", [(16,), (3, 1, 16), (2, 3, 4, 16)])
@pytest.mark.parametrize("strided", [False, True])
def test_leading_dimensions_are_rows(backend, recipe, shape, strided):
    device = BACKENDS.get(backend, DEVICE)
    layer = Fp8Linear(16, 32, recipe=recipe, backend=backend, device=device)
    x, grad = (torch.randn(*shape[:-1], 2 * n, device=device)[..., ::2] for n in (16, 32))
    x, grad = (x, grad) if strided else (x.contiguous(), grad.contiguous())
    got, flat = results(layer, x, grad), results(layer, x.reshape(-1, 16), grad.reshape(-1, 32))
    assert (got[0].shape, got[1].shape) == (grad.shape, shape)
    for ours, expected in zip(got, flat, strict=True):
        assert_same_bits(ours.reshape(expected.shape), expected)
    layer(x).relu_().sum().backward()  # the output is no view, so it may be edited
