"""Choosing backends, the registered operators, and what cublas hands to torch."""

import logging
import os
import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fp8train import quantize
from fp8train.doctor.gemm_checks import PAIRS
from fp8train.kernels import backends, cublas, matmul
from fp8train.kernels.interface import Epilogue, allocate
from fp8train.recipes import resolve
from tests.support import DEVICE, RECIPES, assert_same_bits, raw

pytestmark = pytest.mark.gpu

pytest.importorskip("triton")


def test_auto_says_once_that_it_emulates(caplog):
    backends.resolve.cache_clear()
    with caplog.at_level(logging.WARNING, "fp8train"):
        for _ in range(2):
            quantize(torch.ones(2, 2), "current")
    assert [record.getMessage()[:21] for record in caplog.records] == ["fp8train emulates FP8"]


def test_imports_are_lazy_and_a_named_backend_never_falls_back():
    program = """
import sys, torch, fp8train
print(sorted({"triton", "lightning"} & set(sys.modules)))
fp8train.Fp8Linear(4, 4, backend="triton")(torch.ones(1, 4))
"""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment
    )
    assert done.stdout.strip() == "[]"
    assert "backend 'triton' cannot run here: the cpu device has no FP8" in done.stderr


def test_cublas_refuses_a_scheme_that_torch_lacks_here():
    q = quantize(torch.ones(32, 32), "mxfp8", backend="cublas")
    with pytest.raises(RuntimeError, match="torch offers mxfp8 scales only on sm_100 or later"):
        matmul(q, q, backend="cublas")


@pytest.mark.parametrize("recipe", RECIPES)
def test_cublas_casts_are_the_references(recipe):
    x = torch.randn(40, 70, device=DEVICE)
    got, expected = (quantize(x, recipe, backend=name) for name in ("cublas", "reference"))
    assert_same_bits(got.data, expected.data)
    assert_same_bits(got.scales, expected.scales)


@pytest.mark.parametrize("pair", PAIRS)
def test_cublas_operands_pass_torchs_own_checks(pair):
    """On meta tensors torch applies the rules of its CUDA kernels to sizes, strides and dtypes."""
    first, second, interval = PAIRS[pair]
    like = torch.empty(0, device="meta")
    a, b = allocate(first, 130, 200, like), allocate(second, 50, 200, like)
    out = cublas.scaled_product(a, b, interval, Epilogue(like.new_empty(50, dtype=torch.bfloat16)))
    assert (out.shape, out.dtype, out.stride()) == ((130, 50), torch.bfloat16, (50, 1))


def check_operator(name, *arguments):
    """opcheck's schema test cannot compare FP8, so what it would check is checked here."""
    operator = getattr(torch.ops.fp8train, name).default
    tests = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(operator, arguments, test_utils=tests, atol=0, rtol=0)
    inputs = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    before = [raw(tensor) for tensor in inputs]
    outputs = [tensor for tensor in operator(*arguments) if tensor.numel()]
    assert all(torch.equal(raw(tensor), old) for tensor, old in zip(inputs, before, strict=True))
    storages = [tensor.untyped_storage().data_ptr() for tensor in outputs]
    given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    assert len(set(storages)) == len(storages) and given.isdisjoint(storages)


@pytest.mark.parametrize("recipe", RECIPES)
def test_cast_and_matmul_pass_opcheck(recipe):
    chosen, x = resolve(recipe), torch.randn(19, 40, device=DEVICE)
    keys = chosen.scheme("grad").key, chosen.columnwise_scheme("grad").key
    gain = x.new_ones(2 if recipe == "nvfp4" else 1) if chosen.delay else None
    counter = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    check_operator("cast", x, *keys, "triton", gain, 64.0, counter, torch.float32, "", [])
    q = quantize(x, recipe, backend="reference")
    operand = (q.data, q.scales, q.global_gain, q.scheme.key)
    check_operator(
        "matmul", *operand, *operand, 40, "triton", False, None, True, None, torch.float32
    )


def test_the_producers_operators_pass_opcheck():
    x, y, z = (torch.randn(5, 24, device=DEVICE) for _ in range(3))
    check_operator("row_moments", x, 1e-5, True, "triton")
    check_operator("norm_backward", x, y, None, x.new_ones(5), x.new_ones(24), "triton")
    check_operator("swiglu_backward", x, y, z, "triton")


@pytest.mark.parametrize("recipe", RECIPES)
def test_fake_quantization_has_the_real_strides(recipe):
    x = torch.randn(130, 201)
    real = quantize(x, recipe, role="input", columnwise=True)
    with FakeTensorMode() as mode:
        fake = quantize(mode.from_tensor(x), recipe, role="input", columnwise=True)
    for got, expected in ((fake, real), (fake.columnwise, real.columnwise)):
        assert got.shape == expected.shape
        for a, b in ((got.data, expected.data), (got.scales, expected.scales)):
            assert (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)
