"""What a layer costs the host: launches and Python time, on a stub driver that runs nothing."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from triton.runtime.jit import JITFunction

from fp8train.bench.layers import forward_backward
from fp8train.bench.timing import Row
from fp8train.doctor.stub_driver import compiling_for
from fp8train.kernels import triton as backend
from fp8train.kernels.triton.runtime import TARGETS
from fp8train.modules import Fp8Linear
from fp8train.modules.stepping import casters_of

# Layers in a timed chain, as in a model, where one start of autograd serves them all.
_DEPTH = 8
# Operators that only allocate or describe memory. Any other counts as a launch.
_FREE = frozenset(
    f"aten::{name}"
    for name in (
        *("empty", "new_empty", "empty_strided", "new_empty_strided", "empty_like", "to"),
        *("view", "reshape", "as_strided", "t", "transpose", "detach", "alias", "contiguous"),
    )
)


def count_launches(call: Callable[[], object], kernels: list[Any]) -> int:
    """Triton's launches, and torch's own, memsets and copies included."""
    call()
    kernels.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    names = [event.name for event in profile.events()]
    return len(kernels) + sum(name.startswith("aten::") and name not in _FREE for name in names)


def layer_call(bias: bool, depth: int = 1) -> Callable[[], object]:
    """Small tensors, which cost as little to allocate as a cached block on a GPU."""
    options: dict[str, Any] = {"dtype": torch.bfloat16, "backend": "triton"}
    model = nn.Sequential(*(Fp8Linear(16, 16, bias, **options) for _ in range(depth)))
    x, grad = (torch.zeros(2, 16, 16, dtype=torch.bfloat16) for _ in range(2))
    return forward_backward(model, x.requires_grad_(), grad)


def model_update(layers: int) -> Callable[[], None]:
    model = [Fp8Linear(16, 16, backend="triton") for _ in range(layers)]
    slots = [caster.slot for caster in casters_of(model) if caster.slot is not None]
    return lambda: backend.update(slots)


def _host_seconds(call: Callable[[], object]) -> tuple[float, float]:
    """Per layer, the median time of a call, and how much of it goes when launches do nothing."""
    run = JITFunction.run
    whole: list[float] = []
    without: list[float] = []
    try:
        for _ in range(200):
            for launcher, samples in ((run, whole), (lambda *a, **k: None, without)):
                JITFunction.run = launcher
                began = time.perf_counter()
                call()
                samples.append((time.perf_counter() - began) / _DEPTH)
    finally:
        JITFunction.run = run
    return statistics.median(whole), statistics.median(whole) - statistics.median(without)


def costs() -> list[Row]:
    figures: list[tuple[str, float, str]] = []
    with compiling_for(TARGETS["sm_90"]) as kernels:
        call = layer_call(bias=True)
        figures.append(("delayed layer with bias", count_launches(call, kernels), "launches"))
        for layers in (2, 200):
            launches = count_launches(model_update(layers), kernels)
            figures.append((f"scale update, {layers} layers", launches, "launches"))
        whole, dispatch = _host_seconds(layer_call(False, _DEPTH))
    tiny = torch.zeros(1, 1, 1, requires_grad=True)
    chain = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(_DEPTH)))
    plain, _ = _host_seconds(forward_backward(chain, tiny, tiny.detach()))
    figures += [
        ("host time, forward plus backward", whole * 1e6, "µs"),
        ("  of which Triton's dispatch", dispatch * 1e6, "µs"),
        ("  an nn.Linear's", plain * 1e6, "µs"),
    ]
    return [{"case": case, "value": value, "unit": unit} for case, value, unit in figures]
