"""The self-check of the grouped functions, and the samples that it runs them on."""

import pytest
import torch

from fp8train import Fp8GroupedLinear
from fp8train.doctor.grouped_cast_checks import cast_arguments, shuffled_rows
from fp8train.formats.grouped import gather_rows
from fp8train.kernels import backends, reference, routing, self_check
from fp8train.kernels.interface import GroupedEpilogue, Producer
from fp8train.kernels.samples import Samples
from fp8train.recipes import resolve
from tests.grouped_support import cast_weights
from tests.support import RECIPES

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fp8train.kernels.triton import gemm_outer, grouped_cast_tensor, grouped_sums, swiglu  # noqa: E402
from fp8train.kernels.triton.gather import read_tile  # noqa: E402
from fp8train.kernels.triton.gemm_tiles import group_bounds  # noqa: E402
from fp8train.kernels.triton.grouped_guard import group_gain  # noqa: E402
from fp8train.kernels.triton.guard import frozen_gain  # noqa: E402
from tests.kernels.test_self_check import cache, passes, pytestmark  # noqa: E402, F401


def checked():
    return backends.resolve("triton", torch.device("cpu"))


def cast(recipe="delayed"):
    x, groups = shuffled_rows([2], 16, unused=0)
    producer = Producer("expert", (x, torch.ones(2)))
    checked().grouped_cast(*cast_arguments(x, groups, recipe, "input", producer=producer))


def sums():
    checked().sum_groups(*shuffled_rows([2], 16), torch.ones(128), torch.bfloat16)


def gradients():
    checked().expert_backward(torch.ones(2, 1), torch.ones(2, 2), True, torch.ones(2))


@triton.jit
def the_first_groups_gain(gain, lane):
    return frozen_gain(gain, 0)


@triton.jit
def never_repaired(state, group, LARGEST, lane):
    chosen, recast = group_gain(state, group, LARGEST, lane)
    return chosen, recast & (group < 0)


@triton.jit
def only_a_groups_first_run(source, gather, r, c):
    return tl.where((r // 128 == 1)[:, None], 0.0, read_tile(source, gather, r, c))


@triton.jit
def without_the_gate(gate, up):
    return up


def test_the_grouped_kernels_pass(cache):  # noqa: F811
    cast(), cast("blockwise"), sums(), gradients()
    first, second = "grouped_tensor_first", "grouped_tensor_second"
    assert passes(cache) == [
        "cast_block",
        "expert_gradients",
        "group_sums",
        first,
        second,
        "run_sums",
    ]


@pytest.mark.parametrize(
    ("call", "kernel", "fault"),
    [
        (cast, "grouped_tensor", (grouped_cast_tensor, "frozen_gain", the_first_groups_gain)),
        (cast, "grouped_tensor", (grouped_cast_tensor, "group_gain", never_repaired)),
        (sums, "run_sums", (grouped_sums, "read_tile", only_a_groups_first_run)),
        (gradients, "expert_gradients", (swiglu, "swiglu", without_the_gate)),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, call, kernel, fault):
    monkeypatch.setattr(*fault)
    with pytest.raises(RuntimeError, match=rf"Kernel {kernel}.* elements differ"):
        call()


def operands(recipe):
    """A layer's rows both ways, its weights both ways, and where the rows go."""
    rows = routing.by_token(routing.from_ids(torch.randint(2, (5, 3)), 2), 5, 3)
    x = reference.grouped_cast(*cast_arguments(torch.randn(5, 40), rows.groups, recipe, "input"))
    scheme = resolve(recipe).scheme("weight")
    return x, cast_weights(torch.randn(2, 40, 40), scheme), rows


def layout(q):
    return q.scheme, q.across, q.data.is_contiguous(), q.scales.dim(), q.shape[not q.across] % 128


@pytest.mark.parametrize("recipe", RECIPES[1:])
@pytest.mark.parametrize("across", [False, True])
def test_a_products_sample_is_exact_and_of_the_real_kind(recipe, across):
    x, weights, (groups, places) = operands(recipe)
    extras = (places, groups.sources, torch.ones(groups.rows))
    epilogue = GroupedEpilogue(40, torch.ones(2, 40), torch.float32, *extras)
    real = (x.rowwise, weights[across], 128, epilogue)
    ((a, b, _, epilogue),) = Samples().grouped_matmul(*real)
    assert (layout(a), layout(b)) == (layout(real[0]), layout(real[1]))
    assert epilogue.cols % 128 == 40 and epilogue.places.shape[1] == 3 and a.shape[1] > 1024
    assert epilogue.places.min() == -1 and not a.dequantize()[a.groups.sources < 0].any()
    stacked = b.dequantize().double()
    stacked = stacked.chunk(a.groups.number, int(across))
    parts = a.dequantize().double().tensor_split(a.groups.starts[1:].tolist())
    products = [
        part @ weight[: epilogue.cols, : a.shape[1]].t() + bias
        for part, weight, bias in zip(parts, stacked, epilogue.bias, strict=False)
    ]
    terms = torch.cat(products) * epilogue.factors[: a.groups.starts[-1], None]
    expected = gather_rows(terms, epilogue.places).sum(1)
    assert torch.equal(reference.grouped_matmul(a, b, 128, epilogue).double(), expected)


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_an_outer_products_sample_is_exact_and_ends_a_chunk(recipe):
    real = operands(recipe)[0].columnwise
    ((a, b, *rest),) = Samples().grouped_outer(real, real, 1024, torch.float32)
    sizes = a.groups.starts.diff()
    assert layout(a) == layout(b) == layout(real) and sizes.min() == 0 and sizes.max() > 1024
    left, right = (
        q.dequantize().double().tensor_split(a.groups.starts[1:].tolist(), 1) for q in (a, b)
    )
    expected = torch.stack([one @ other.t() for one, other in zip(left, right, strict=True)])[:-1]
    assert torch.equal(reference.grouped_outer(a, b, *rest).double(), expected)


def test_a_product_that_takes_another_groups_scale_is_found():
    x, weights, _ = operands("current")

    def with_one_scale(function):
        def wrong(a, b, *rest):
            b = self_check.copy_to(b, torch.device("cpu"))
            b.scales.fill_(float(b.scales[0]))
            return function(a, b, *rest)

        return wrong

    for name, arguments in {
        "grouped_matmul": (
            x.rowwise,
            weights.rowwise,
            0,
            GroupedEpilogue(40, None, torch.bfloat16),
        ),
        "grouped_outer": (x.columnwise, x.columnwise, 128, torch.bfloat16),
    }.items():
        function = getattr(reference, name)
        assert self_check.why_wrong(name, function, arguments) is None
        assert "elements differ" in self_check.why_wrong(name, with_one_scale(function), arguments)


def grouped_step():
    layer = Fp8GroupedLinear(2, 16, 16, recipe="current", backend="triton")
    layer(torch.ones(3, 16), torch.tensor([1, 2])).sum().backward()


def test_a_step_checks_the_grouped_gemms(cache):  # noqa: F811
    grouped_step()
    assert {"gemm_dense", "gemm_outer", "clear_rows"} <= set(passes(cache))


@triton.jit
def the_first_groups_bounds(groups, number, group):
    return group_bounds(groups, number, group * 0)


def test_a_weight_gradient_over_the_wrong_rows_is_caught(cache, monkeypatch):  # noqa: F811
    monkeypatch.setattr(gemm_outer, "group_bounds", the_first_groups_bounds)
    with pytest.raises(RuntimeError, match=r"self-check failed.*gemm_outer"):
        grouped_step()
