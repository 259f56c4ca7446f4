"""The self-check, against kernels that are planted to be wrong."""

import os
import random
import subprocess
import sys
import threading
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fp8train
from fp8train import Fp8Linear, quantize
from fp8train.kernels import (
    backends,
    cublas,
    matmul,
    reference,
    self_check,
    swizzle_scales,
    tiles,
    trust,
    unswizzle_scales,
)
from fp8train.kernels.layout import transpose
from fp8train.recipes import DelayedScaling
from fp8train.scaling.slots import new_slot
from tests.optim import support as optim
from tests.support import RECIPES, assert_same_bits, assert_same_state

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fp8train.kernels import gpu_backend  # noqa: E402
from fp8train.kernels.triton import cast_tensor, gemm_dense, history, moments, runtime  # noqa: E402
from fp8train.kernels.triton.cast_tensor import _read as read  # noqa: E402
from fp8train.kernels.triton.gemm_parts import epilogue  # noqa: E402
from fp8train.kernels.triton.memory import store_tile  # noqa: E402
from fp8train.kernels.triton.moments import join_weight  # noqa: E402
from fp8train.kernels.triton.numerics import gain_for  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not runtime.INTERPRETED, reason="faults are planted in Python"),
]


def start_afresh():
    """As a new process would."""
    trust.forget()
    gpu_backend._cublas_kinds.clear()
    backends.resolve.cache_clear()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("FP8TRAIN_SELF_CHECK")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(backends, "why_no_triton", lambda device: None)  # auto takes the kernels
    start_afresh()
    yield tmp_path / "cache"
    start_afresh()


@pytest.fixture
def checks(monkeypatch):
    """The kernels for which a check was started."""
    names, check = [], self_check.check_kernel
    monkeypatch.setattr(
        self_check,
        "check_kernel",
        lambda kernel, *rest: (names.append(kernel.name), check(kernel, *rest)),
    )
    return names


def passes(cache):
    return sorted(path.name.split("-")[0] for path in cache.rglob("*-*") if path.is_file())


@triton.jit
def store_but_one(out, tile, r, c, rows, width):
    spoiled = (r == 70)[:, None] & (c == 3)[None, :]
    store_tile(
        out, tl.where(spoiled, tile.to(tl.float32) + 64, tile).to(tile.dtype), r, c, rows, width
    )


@triton.jit
def later_tiles_doubled(acc, out, a, b, extras, groups, tile, M, N, SCALING, TMA_STORE, VIA_FP16):
    acc *= tl.where(tile[0] > 0, 2.0, 1.0)
    epilogue(acc, out, a, b, extras, groups, tile, M, N, SCALING, TMA_STORE, VIA_FP16)


@triton.jit
def twice_the_gain(amax, target, POWER_OF_TWO):
    return 2 * gain_for(amax, target, POWER_OF_TWO)


@triton.jit
def one_scale_forgotten(acc, out, a, b, extras, groups, tile, M, N, SCALING, TMA_STORE, VIA_FP16):
    epilogue(acc / tl.load(b), out, a, b, extras, groups, tile, M, N, SCALING, TMA_STORE, VIA_FP16)


@triton.jit
def stuck_on_the_first_tile(source, producer, r, c, KIND):
    """Right for a program that reads one tile, as all would on a small input."""
    return read(source, producer, r % (tl.num_programs(1) * 64), c, KIND)


FAULTS = {
    "cast_tensor_first": (cast_tensor, "store_tile", store_but_one),
    "gemm_dense": (gemm_dense, "epilogue", later_tiles_doubled),
    "update_gains": (history, "gain_for", twice_the_gain),
}


def train(backend, recipe="delayed", rows=8):
    """Two steps on integers, which our kernels and the reference sum exactly."""
    generator = torch.Generator().manual_seed(0)
    layer = Fp8Linear(16, 16, False, recipe=recipe, backend=backend)
    x, grad, weight = (
        torch.randint(-1, 2, (n, 16), generator=generator).float() for n in (rows, rows, 16)
    )
    layer.weight.data = weight
    for _ in range(2):
        out = layer(x.requires_grad_())
        grads = torch.autograd.grad(out, [x, layer.weight], grad)
        fp8train.update_scales(layer)
    return {"out": out, "x": grads[0], "weight": grads[1], **fp8train.fp8_state_dict(layer)}


def test_each_kernel_is_checked_once_on_a_machine(cache, checks, monkeypatch):
    expected = train("reference")
    assert not checks
    assert_same_state(train("triton"), expected)
    assert set(passes(cache)) == {*FAULTS, "cast_tensor_second"}
    assert len(checks) <= len(passes(cache))
    checks.clear()
    start_afresh()
    train("triton", rows=24)
    assert not checks

    start_afresh()
    monkeypatch.setattr(triton, "__version__", "99.0.0")
    quantize(torch.ones(4, 16), "current", backend="triton")
    quantize(torch.ones(4, 16), "current", backend="triton")
    monkeypatch.setattr("fp8train.kernels.triton.fingerprints.__version__", "99.0.0")
    quantize(torch.ones(4, 16), "current", backend="triton")
    assert len(checks) == 2


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_named_backend_raises_and_names_the_kernel(cache, monkeypatch, kernel):
    monkeypatch.setattr(*FAULTS[kernel])
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=rf"Kernel {kernel}.* elements differ.*backend='auto'"
        ):
            train("triton")
    assert kernel not in passes(cache)


@pytest.mark.parametrize("kernel", ["cast_tensor_first", "gemm_dense"])
def test_auto_warns_once_and_takes_a_path_that_passed(monkeypatch, kernel):
    monkeypatch.setattr(*FAULTS[kernel])
    way = "cuBLAS" if kernel == "gemm_dense" else "the reference"
    with pytest.warns(UserWarning, match=rf"Kernel {kernel}.*Instead, {way}"):
        got = train("auto", rows=80)
    torch.testing.assert_close(got, train("reference", rows=80))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_state(train("auto", rows=80), got)


@pytest.mark.parametrize("size", [16, 128, 144])
def test_a_forgotten_scale_is_found(monkeypatch, size):
    monkeypatch.setattr(gemm_dense, "epilogue", one_scale_forgotten)
    q = quantize(torch.ones(size, size), "current", backend="reference")
    with pytest.raises(RuntimeError, match="Kernel gemm_dense"):
        matmul(q, q, backend="triton")


def test_a_fault_that_needs_several_tiles_for_each_program_is_found(monkeypatch):
    monkeypatch.setattr(cast_tensor, "_read", stuck_on_the_first_tile)
    layer = Fp8Linear(16, 16, recipe={"guard": False}, backend="triton")
    with pytest.raises(RuntimeError, match="Kernel cast_tensor_first"):
        layer(torch.ones(4, 16))


@pytest.mark.parametrize("wrong", [False, True])
def test_cublas_is_checked_where_the_table_names_it(cache, table, launches, monkeypatch, wrong):
    entry = tiles.Entry(tiles.Tile(64, 128, 128, 4, 4), cublas=("tensor,tensor",))
    tiles.write(table, {"sm_90": {"fast": {"small": entry}}})
    if wrong:
        monkeypatch.setattr(
            torch, "_scaled_mm", lambda *a, run=torch._scaled_mm, **k: -run(*a, **k)
        )
    q = quantize(torch.ones(16, 16), "current", backend="reference")
    with pytest.warns(UserWarning, match="Kernel cuBLAS.*our own GEMM") if wrong else nullcontext():
        assert (matmul(q, q) == 16).all()
    assert passes(cache) == ["gemm_dense" if wrong else "cuBLAS"] and bool(launches) == wrong


def test_scales_advance_once_though_their_kernel_is_wrong(monkeypatch):
    monkeypatch.setattr(*FAULTS["update_gains"])
    slot = new_slot(DelayedScaling(history_length=2), "input", torch.device("cpu"))
    slot.pending.fill_(7.0)
    with pytest.warns(UserWarning, match="Kernel update_gains.*Instead, the reference"):
        backends.resolve("auto", torch.device("cpu")).update([slot])
    assert (slot.gain.item(), slot.history.tolist()) == (32.0, [[7.0, 0.0]])


def test_a_path_is_taken_only_if_it_passed(monkeypatch):
    monkeypatch.setattr(*FAULTS["gemm_dense"])
    monkeypatch.setattr(cublas, "matmul", lambda *args: reference.matmul(*args) + 1)
    q = quantize(torch.randn(80, 16), "current", backend="reference")
    with pytest.warns(UserWarning, match="Instead, the reference"):
        assert_same_bits(matmul(q, q), matmul(q, q, backend="reference"))


def test_the_variable_skips_the_check(cache, checks, monkeypatch):
    monkeypatch.setattr(*FAULTS["cast_tensor_first"])
    monkeypatch.setenv("FP8TRAIN_SELF_CHECK", "0")
    got = quantize(torch.zeros(80, 16), "current", backend="triton")
    assert got.dequantize().count_nonzero() == 1 and not checks and not passes(cache)


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_every_recipes_kernels_pass(cache, recipe):
    x = torch.randn(8, 16, dtype=torch.bfloat16)
    q = quantize(x, recipe, role="grad", columnwise=True, backend="triton")
    matmul(q, q, bias=x[0, :8], backend="triton")
    assert len(passes(cache)) >= 2


def test_the_other_kernels_pass(cache):
    block = nn.Sequential(
        fp8train.Fp8NormLinear(16, 16, norm="layer", backend="triton", dtype=torch.bfloat16),
        fp8train.Fp8SwiGLU(16, 16, False, backend="triton", dtype=torch.bfloat16),
    )
    block(torch.randn(8, 16, dtype=torch.bfloat16)).sum().backward()
    scales = torch.randint(256, (5, 3), dtype=torch.uint8)
    unswizzle_scales(swizzle_scales(scales, backend="triton"), 5, 3, backend="triton")
    transpose(quantize(torch.ones(3, 5), "current", backend="reference"), "triton")
    others = {
        "norm_moments",
        "norm_gradients",
        "swiglu_gradients",
        "move_scales",
        "transpose_bytes",
    }
    assert others <= set(passes(cache))


def stepped(backend, dtype=torch.bfloat16, shapes=((32, 128),)):
    own = optim.parameters(dtype, shapes)
    return optim.run(fp8train.optim.Fp8AdamW(own, backend=backend), range(2))


def test_the_optimizers_kernels_pass_and_it_steps_once(cache):
    for arguments in [(torch.bfloat16, [(32, 128), (8,)]), (torch.float32, [(17, 255)])]:
        optim.assert_same_run(stepped("triton", *arguments), stepped("reference", *arguments))
    assert passes(cache) == ["adamw_step"] * 3


@triton.jit
def never_stale(weights, correction, stale):
    return join_weight(weights, correction, stale & False)


def test_a_wrong_optimizer_kernel_touches_no_weight(monkeypatch):
    monkeypatch.setattr(moments, "join_weight", never_stale)
    with pytest.warns(UserWarning, match="Kernel adamw_step.*Instead, the reference"):
        optim.assert_same_run(stepped("auto"), stepped("reference"))


def test_the_caller_notices_nothing(checks):
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def streams():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    x, before, runs = torch.ones(8, 16), streams(), []
    for _ in range(2):
        seen = []
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode(), Recording():
            q = quantize(x, "nvfp4", role="grad", backend="triton")
            out = matmul(q, q, backend="triton")
        runs.append([func for func in seen if "fp8train" in str(func)])
    assert checks and streams() == before and runs[0] == runs[1] and (out == 16).all()


def test_nothing_is_checked_while_a_compiler_traces(checks):
    def compiler(graph, inputs):
        assert not checks
        return graph

    layer = Fp8Linear(16, 16, backend="triton").requires_grad_(False)
    torch.compile(layer, backend=compiler, fullgraph=True)(torch.ones(4, 16))
    assert checks == ["cast_tensor_first", "gemm_dense"]


def test_a_capture_warns_and_leaves_the_check_for_later(cache, checks, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trust, "_capturing", lambda on: True)
        with pytest.warns(UserWarning, match="cannot self-check its kernel cast_tensor_"):
            quantize(torch.ones(4, 16), "current", backend="triton")
    assert not checks and not passes(cache)
    quantize(torch.ones(4, 16), "current", backend="triton")
    assert checks == ["cast_tensor_first"]


def test_a_trial_in_one_thread_admits_nothing_in_another():
    kernel, admitted = trust.Kernel("planted", "machine", "code"), []

    def other():
        with pytest.raises(trust.Untrusted):
            trust.admit(kernel, torch.ones(1))
        admitted.append(False)

    with trust.trial() as launched:
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        assert not trust.admit(kernel, torch.ones(1))
    assert (admitted, launched) == ([False], [kernel])


def test_a_home_that_cannot_be_written_costs_only_the_next_check(tmp_path, checks, monkeypatch):
    (tmp_path / "home").write_text("a file, since root may write to any folder")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for expected in (1, 2):
        for _ in range(2):
            quantize(torch.ones(4, 16), "current", backend="triton")
        assert len(checks) == expected
        start_afresh()


def test_another_rank_may_pass_a_kernel_during_its_check(monkeypatch):
    def overtaken(kernel, *rest, check=self_check.check_kernel):
        trust.record_passes([kernel])
        trust.forget()  # only the file is left
        check(kernel, *rest)

    sizes, samples = [], self_check.Samples
    monkeypatch.setattr(self_check, "check_kernel", overtaken)
    monkeypatch.setattr(self_check, "Samples", lambda small: sizes.append(small) or samples(small))
    q = quantize(torch.ones(4, 16), "current", backend="reference")
    assert (matmul(q, q, backend="triton") == 16).all() and sizes == [True]


def test_ranks_that_start_together_share_their_passes(cache, checks):
    program = (
        "import torch, fp8train; fp8train.quantize(torch.ones(4, 16), 'current', backend='triton')"
    )
    root = Path(fp8train.__file__).parent.parent
    ranks = [
        subprocess.Popen([sys.executable, "-c", program], cwd=root, env=os.environ) for _ in "ab"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    quantize(torch.ones(4, 16), "current", backend="triton")
    assert passes(cache) == ["cast_tensor_first", "cast_tensor_second"] and not checks
