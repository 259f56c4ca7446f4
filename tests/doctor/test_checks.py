"""Doctor's checks of values: they pass on our kernels, and fail on broken ones."""

import pytest
import torch

from fp8train.doctor import layer_checks
from fp8train.doctor.checks import CHECKS, run_check
from fp8train.doctor.grouped_layers import TopTwo
from fp8train.kernels import backends
from fp8train.kernels.compare import Mismatch
from tests.support import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

pytest.importorskip("triton")


@pytest.mark.parametrize("name", CHECKS)
def test_every_kernel_is_right(name):
    if reason := run_check(name, DEVICE):
        assert name.startswith(("CUDA graph", "cublas", "GEMM specialized"))
        pytest.skip(reason)


def test_the_block_that_a_gpu_captures_takes_a_step():
    layer, x, grad = layer_checks._set_up(torch.device("cpu"), "delayed", "reference", TopTwo)
    layer_checks._step(layer, torch.optim.SGD(layer.parameters(), lr=0.01), x, grad)
    assert all(parameter.grad.flatten(1).any(1).all() for parameter in layer.parameters())


def test_one_wrong_element_is_found_and_located(monkeypatch):
    backend = backends.resolve("triton", torch.device(DEVICE))

    def broken(*arguments, matmul=backend.matmul):
        out = matmul(*arguments)
        out[7, 3] = -out[7, 3] + 1
        return out

    monkeypatch.setattr(backend, "matmul", broken)
    with pytest.raises(Mismatch, match=r"1 of \d+ elements differ; the first, at \[7, 3\]"):
        run_check("GEMM tensor fast", DEVICE)


def test_a_kernel_that_writes_nothing_is_found(monkeypatch):
    from fp8train.kernels.triton import cast_block

    monkeypatch.setattr(cast_block, "launch", lambda *args, **options: None)
    with pytest.raises(Mismatch, match=r"mxfp8 weight .* rowwise scales"):
        run_check("cast mxfp8 weight", DEVICE)


@pytest.mark.parametrize(("broken", "name"), [(128, "promoted sum"), (1024, "chunked sum")])
def test_a_short_accumulator_fails_the_promotion_check(monkeypatch, broken, name):
    backend = backends.resolve("triton", torch.device(DEVICE))

    def dropping_small_products(a, b, interval, epilogue, matmul=backend.matmul):
        out = matmul(a, b, interval, epilogue)
        return out.fill_(1024.0) if interval == broken else out

    monkeypatch.setattr(backend, "matmul", dropping_small_products)
    with pytest.raises(Mismatch, match=name):
        run_check("GEMM promotion", DEVICE)
