"""The GEMM kernels, beyond the fixed cases of `doctor`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train import Fp8Linear, quantize
from fp8train.doctor import gemm_checks
from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.elements import E4M3
from fp8train.kernels import matmul
from fp8train.kernels import triton as backend
from fp8train.kernels.interface import Epilogue
from fp8train.kernels.samples import Samples
from fp8train.kernels.triton import runtime

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

interpreted = pytest.mark.skipif(not runtime.INTERPRETED, reason="a GPU runs only its own paths")


@interpreted
@pytest.mark.parametrize(
    ("target", "pair"),
    [
        *(
            ("sm_89", pair)
            for pair in (
                "tensor fast",
                "tensor chunked",
                "row promoted",
                "blockwise 128×128",
                "blockwise 1×128",
                "nvfp4",
            )
        ),
        *(("sm_100", pair) for pair in ("tensor chunked", "mxfp8", "nvfp4")),
        *(("sm_120", pair) for pair in ("row fast", "blockwise 128×128", "mxfp8", "nvfp4")),
    ],
)
def test_other_gpus_kernels_are_right(launches, target, pair):
    with runtime.pretend(runtime.TARGETS[target]._replace(processors=2)):
        gemm_checks.gemm(torch.device("cpu"), pair)
    native = pair in ("mxfp8", "nvfp4") and target != "sm_89"
    assert ("gemm_microscaled" in launches) == native


@interpreted
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8", "nvfp4"])
def test_a_nan_block_reaches_its_row_only(target, recipe):
    x = torch.randn(5, 160)
    x[2, 150] = torch.inf
    a, b = quantize(x, recipe, role="input"), quantize(torch.randn(7, 160), recipe)
    with runtime.pretend(runtime.TARGETS[target]):
        got = matmul(a, b, backend="triton")
    assert got.isnan().sum(1).tolist() == [0, 0, 7, 0, 0]


@interpreted
@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
@settings(max_examples=6)
@given(
    size=st.tuples(st.integers(1, 200), st.integers(1, 1100), st.integers(1, 200)),
    interval=st.sampled_from([256, 384, 512]),
)
def test_chunks_sum_every_term_once(target, size, interval):
    (rows, depth, cols), samples = size, Samples()
    depth += interval
    a, b = (samples.integer_matrix(n, depth, Scheme("row")) for n in (rows, cols))
    with runtime.pretend(runtime.TARGETS[target]._replace(processors=1)):
        got = backend.matmul(a, b, interval, Epilogue(out_dtype=torch.float32))
    assert torch.equal(got, a.dequantize() @ b.dequantize().t())


@interpreted
@pytest.mark.parametrize("interval", [256, 1024, 1152])
def test_no_sum_runs_longer_than_its_interval(monkeypatch, interval):
    """On ones, the accumulator that enters each MMA counts the terms that it already holds."""
    from triton.runtime.interpreter import InterpreterBuilder

    held, dot = [], InterpreterBuilder.create_dot

    def counting(builder, x, y, accumulator, *rest):
        held.append(int(accumulator.data[0, 0]) + x.data.shape[1])
        return dot(builder, x, y, accumulator, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", counting)
    ones = QuantizedTensor(torch.ones(4, 2560).to(E4M3), torch.ones(1), Scheme("tensor"), (4, 2560))
    got = backend.matmul(ones, ones, interval, Epilogue(out_dtype=torch.float32))
    assert max(held) == interval and (got == 2560).all()


@pytest.mark.parametrize(
    ("recipe", "tokens", "expected"),
    [
        ("delayed", 1024, ["gemm_dense", "gemm_dense", "gemm_dense"]),
        ("delayed", 1025, ["gemm_dense", "gemm_dense", "gemm_chunked"]),
        ({"promote_every": 256}, 300, ["gemm_dense", "gemm_chunked", "gemm_chunked"]),
        ({"fast_accum": ["grad_weight"]}, 1025, ["gemm_dense"] * 3),
    ],
)
@interpreted
def test_the_recipe_sets_backwards_interval(launches, recipe, tokens, expected):
    layer = Fp8Linear(16, 272, recipe=recipe, backend="triton")
    layer(torch.randn(tokens, 16, requires_grad=True)).sum().backward()
    assert [name for name in launches if name.startswith("gemm")] == expected
