"""The public products, on every backend."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from fp8train import quantize
from fp8train.formats.elements import E4M3, E5M2
from fp8train.kernels import matmul, scaled_mm
from fp8train.kernels.bounds import accumulation_constant, error_bound
from fp8train.kernels.cublas import takes_row_scales
from tests.support import BACKENDS, DEVICE, RECIPES, assert_close, assert_same_bits

pytestmark = pytest.mark.gpu

pytest.importorskip("triton")

EVERY = {**BACKENDS, "cublas": DEVICE}
PAIRS = [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]
OUTPUTS = [torch.float32, torch.bfloat16, torch.float16]


def assert_bounded(got, a, b, bias=None, fast=False):
    mode = ("fast" if fast else "promoted") if got.is_cuda else "fp32"
    exact, allowed = error_bound(a, b, bias, mode, got.dtype)
    assert got.shape == exact.shape and got.is_contiguous()
    assert ((got.double() - exact).abs() <= allowed).all()


def operands(m, k, n, pair=PAIRS[0], rows=(False, False), device="cpu"):
    a, b = (
        torch.randn(m, k, device=device).to(pair[0]),
        torch.randn(n, k, device=device).to(pair[1]),
    )
    shapes = ((m, 1) if rows[0] else (), (1, n) if rows[1] else ())
    return a, b.t(), *(torch.rand(shape, device=device) + 0.5 for shape in shapes)


@pytest.mark.parametrize("backend", EVERY)
@settings(max_examples=20)
@given(
    size=st.tuples(st.integers(0, 140), st.integers(0, 300), st.integers(0, 140)),
    pair=st.sampled_from(PAIRS),
    rows=st.tuples(st.booleans(), st.booleans()),
    bias_dtype=st.sampled_from([None, *OUTPUTS]),
    out_dtype=st.sampled_from(OUTPUTS),
    fast=st.booleans(),
)
def test_scaled_mm_is_within_the_bound(backend, size, pair, rows, bias_dtype, out_dtype, fast):
    torch.manual_seed(sum(size))
    a, b, sa, sb = operands(*size, pair, rows, EVERY[backend])
    bias = bias_dtype and torch.randn(size[2]).to(a.device, bias_dtype)
    got = scaled_mm(a, b, sa, sb, bias=bias, out_dtype=out_dtype, fast_accum=fast, backend=backend)
    assert got.dtype == out_dtype
    assert_bounded(got, a.double() * sa, (b.double() * sb).t(), bias, fast)


@pytest.mark.parametrize(("pair", "rows"), list(itertools.product(PAIRS, [False, True])))
def test_the_reference_agrees_with_torch(pair, rows):
    if rows and not takes_row_scales(torch.device("cpu")):
        pytest.skip("this torch has no row scales on a CPU")
    arguments = operands(32, 64, 48, pair, (rows, rows))
    expected = torch._scaled_mm(*arguments, out_dtype=torch.float32)
    got = scaled_mm(*arguments, out_dtype=torch.float32, backend="reference")
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("backend", EVERY)
@pytest.mark.parametrize("out_dtype", [E4M3, E5M2])
def test_fp8_output_is_scaled_saturates_and_records_its_amax(backend, out_dtype):
    device = EVERY[backend]
    a = torch.tensor([[1.0], [-2.0], [math.nan], [256.0]], device=device).to(E4M3)
    b = torch.tensor([[1.0, 0.5]], device=device).to(E4M3)
    amax, largest = torch.tensor([3.0], device=device), torch.finfo(out_dtype).max
    options = {"out_dtype": out_dtype, "amax_out": amax, "backend": backend}
    two, half, big = torch.tensor(2.0), torch.tensor(0.5), torch.tensor(128.0)
    got = scaled_mm(a[:2], b, two, half, scale_result=two, **options)
    assert got.float().tolist() == [[2.0, 1.0], [-4.0, -2.0]] and amax.item() == 3.0
    got = scaled_mm(a, b, two, two, scale_result=big, **options).float()
    assert got[2].isnan().all() and got[3].tolist() == [largest] * 2
    assert amax.item() == 1024.0


def misaligned(x):
    flat = torch.empty(x.numel() + 1, dtype=x.dtype, device=x.device)[1:]
    return flat.view(x.shape).copy_(x)


LAYOUTS = {
    "transposed": lambda x: x.t().contiguous().t(),
    "misaligned": misaligned,
    "sliced": lambda x: x.view(torch.uint8).repeat_interleave(2, 1).view(x.dtype)[:, ::2],
    "broadcast": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("backend", EVERY)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_equals_the_contiguous_copy(backend, layout):
    a, b = torch.randint(-3, 4, (2, 40, 48), device=EVERY[backend]).float().to(E4M3)
    a, b, one = LAYOUTS[layout](a), LAYOUTS[layout](b), torch.tensor(1.0)
    before = a.clone(), b.clone()
    got = scaled_mm(a, b.t(), one, one, out_dtype=torch.float32, backend=backend)
    assert got.is_contiguous() and torch.equal(got, a.float() @ b.float().t())
    assert_same_bits(a, before[0])
    assert_same_bits(b, before[1])


@pytest.mark.parametrize("depth", [32, 17])
def test_rows_2_to_the_30_apart(depth):
    a, b, sa, sb = operands(3, depth, 5, device=DEVICE)
    stride = 2**30 + depth % 16
    far = a.new_empty(2 * stride + depth).as_strided(a.shape, (stride, 1)).copy_(a)
    assert_same_bits(*(scaled_mm(x, b, sa, sb, backend="triton") for x in (far, a)))


@pytest.mark.parametrize("depth", [64, 45])
def test_k_major_operands_are_not_copied(monkeypatch, depth):
    from fp8train.kernels.triton.launching import Launcher

    seen = []
    monkeypatch.setattr(Launcher, "run", lambda launcher, on, args: seen.extend(args))
    a, b, sa, sb = operands(8, depth, 8, device=DEVICE)
    scaled_mm(a, b, sa, sb, backend="triton")
    addresses = {tensor.data_ptr() for tensor in seen if isinstance(tensor, torch.Tensor)}
    assert {a.data_ptr(), b.data_ptr()} <= addresses


@pytest.mark.parametrize("size", [(33, 17, 5), (1, 16, 1), (0, 4, 3)])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, E5M2])
def test_fake_tensors_have_the_real_metadata(size, out_dtype):
    arguments = operands(*size, rows=(True, False), device=DEVICE)
    real = scaled_mm(*arguments, out_dtype=out_dtype, backend="triton")
    with FakeTensorMode() as mode:
        fake = scaled_mm(*map(mode.from_tensor, arguments), out_dtype=out_dtype, backend="triton")
    for name in ("shape", "dtype", "device"):
        assert getattr(fake, name) == getattr(real, name)
    assert fake.stride() == real.stride()


def test_a_cpu_scale_works_beside_operands_on_another_device():
    a = torch.empty(4, 16, dtype=E4M3, device="meta")
    assert scaled_mm(a, a.t(), torch.tensor(1.0), torch.tensor(2.0)).is_meta


def test_compiled_scaled_mm_records_its_amax():
    arguments, amaxes = operands(8, 16, 8), torch.zeros(2)
    compiled = torch.compile(scaled_mm, fullgraph=True, backend="aot_eager")
    assert_same_bits(
        compiled(*arguments, amax_out=amaxes[0]), scaled_mm(*arguments, amax_out=amaxes[1])
    )
    assert amaxes[0] == amaxes[1] > 0


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_matmul_multiplies_any_scheme(backend, recipe):
    x, w = (torch.randn(rows, 150, device=BACKENDS[backend]) for rows in (35, 130))
    bias = torch.randn(130, device=x.device)
    qx, qw = (
        quantize(x, recipe, role="input", backend=backend),
        quantize(w, recipe, backend=backend),
    )
    got = matmul(qx, qw, bias=bias, backend=backend)
    assert_bounded(got, qx.dequantize(), qw.dequantize(), bias)
    assert_close(got, x @ w.t() + bias, recipe)
    for a, b in ((qw, qx), (qw, qw)):
        got = matmul(a, b, out_dtype=torch.float32, backend=backend)
        assert_bounded(got, a.dequantize(), b.dequantize())


def test_the_constants_follow_the_accumulators():
    assert accumulation_constant("fast", 4096) == pytest.approx(4224 * (2**-13 + 2**-23), rel=1e-4)
    assert 132 * 2**-13 < accumulation_constant("promoted", 4096) < 0.017
    assert 1056 * 2**-13 < accumulation_constant("promoted", 4096, 1024) < 0.13
    assert accumulation_constant("promoted", 512, 1024) == accumulation_constant("fast", 512)
    assert accumulation_constant("fp32", 64) == 74 * 2**-23


A, B, ONE = torch.zeros(4, 16).to(E4M3), torch.zeros(16, 8).to(E4M3), torch.tensor(1.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": A.float()}, "a must be a tensor of torch.float8_e4m3fn or .*, got torch.float32"),
        ({"b": B[0]}, r"b must be a matrix, got shape \[8\]"),
        ({"b": B[:15]}, "agree in K: the first has 16, the second 15"),
        ({"b": B.to("meta")}, "must be on cpu"),
        ({"scale_a": torch.ones(4)}, r"scale_a must have one element or shape \[4, 1\], got \[4\]"),
        ({"scale_b": 1.0}, "scale_b must be a tensor of torch.float32, got float"),
        ({"bias": torch.ones(4)}, r"bias must have shape \[8\], got \[4\]"),
        ({"out_dtype": torch.int8}, "out_dtype must be torch.float32 or"),
        ({"scale_result": ONE}, "scale_result needs an FP8 out_dtype"),
        ({"amax_out": torch.ones(2)}, "amax_out must have one element"),
    ],
)
def test_scaled_mm_refuses(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_mm(**{"a": A, "b": B, "scale_a": ONE, "scale_b": ONE, **changes})


def test_matmul_refuses_unlike_blocks():
    x = torch.ones(16, 32)
    with pytest.raises(ValueError, match="differ in their blocks along K"):
        matmul(quantize(x, "mxfp8"), quantize(x, "nvfp4"))
