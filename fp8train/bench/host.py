"""What a layer costs the host: launches, and time up to the driver, for which a stub stands in."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp8train.bench.layers import forward_backward
from fp8train.bench.mixtures import Mixture, Routed, has_transformers
from fp8train.bench.timing import Row
from fp8train.conversion.convert import convert
from fp8train.doctor.stub_driver import absent_gpu, compiling_for
from fp8train.kernels import triton as backend
from fp8train.kernels.targets import TARGETS
from fp8train.modules.linear import Fp8Linear
from fp8train.scaling.scaled_module import casters_of

# Layers in a timed chain, as in a model, where one start of autograd serves them all.
_DEPTH = 8
# Operators that only allocate or describe memory. Any other counts as a launch.
_FREE = frozenset(
    f"aten::{name}"
    for name in (
        *("empty", "new_empty", "empty_strided", "new_empty_strided", "empty_like", "to"),
        *("view", "reshape", "as_strided", "t", "transpose", "detach", "alias", "contiguous"),
        *("slice", "select", "narrow", "unsqueeze", "expand", "flatten", "mT", "_unsafe_view"),
    )
)


def count_launches(call: Callable[[], object], kernels: list[Any]) -> int:
    """Triton's launches, and torch's own, memsets and copies included.

    An operator counts once, since the others that it calls on a CPU say nothing about a GPU.
    """
    call()
    kernels.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    outermost = (e for e in profile.events() if _launches(e) and not _within_launch(e.cpu_parent))
    return len(kernels) + sum(1 for _ in outermost)


def _launches(event: Any) -> bool:
    return event.name.startswith("aten::") and event.name not in _FREE


def _within_launch(event: Any) -> bool:
    return event is not None and (_launches(event) or _within_launch(event.cpu_parent))


def _with_backward(model: nn.Module, x: torch.Tensor, grad: torch.Tensor) -> Callable[[], object]:
    """As training does it, where `forward_backward` calls `torch.autograd.grad`."""
    warnings.filterwarnings("ignore", "FP8 scales have stood still")  # no step is timed
    leaves = [x, *model.parameters()]

    def call() -> None:
        model(x).backward(grad)
        for leaf in leaves:
            leaf.grad = None

    return call


def layer_call(
    bias: bool, depth: int = 1, step: Callable[..., Callable[[], object]] = forward_backward
) -> Callable[[], object]:
    """Small tensors, which cost as little to allocate as a cached block on a GPU."""
    options: dict[str, Any] = {"dtype": torch.bfloat16, "backend": "triton"}
    model = nn.Sequential(*(Fp8Linear(16, 16, bias, **options) for _ in range(depth)))
    x, grad = (torch.zeros(2, 16, 16, dtype=torch.bfloat16) for _ in range(2))
    return step(model, x.requires_grad_(), grad)


def experts_call(experts: int, recipe: str | None) -> Callable[[], object]:
    """Two tokens and all zeros, so that the CPU's own arithmetic takes little time."""
    block = Routed(Mixture(2, experts, 2, 16, 16), torch.device("cpu"), torch.bfloat16)
    for parameter in block.parameters():
        nn.init.zeros_(parameter)
    if recipe is not None:
        convert(block, recipe, backend="triton")
    x, grad = (torch.zeros(2, 16, dtype=torch.bfloat16) for _ in range(2))
    return forward_backward(block, x.requires_grad_(), grad)


def model_update(layers: int) -> Callable[[], None]:
    model = [Fp8Linear(16, 16, backend="triton") for _ in range(layers)]
    slots = [caster.slot for caster in casters_of(model) if caster.slot is not None]
    return lambda: backend.update(slots)


def _host_seconds(*calls: Callable[[], object], depth: int) -> list[float]:
    """Per layer, each call's median time. They alternate, and each warms the caches for itself."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(300):
        for call, kept in zip(calls, samples, strict=True):
            call()
            began = time.perf_counter()
            call()
            kept.append((time.perf_counter() - began) / depth)
    return [statistics.median(kept) for kept in samples]


def _silence_warnings() -> None:
    # Autograd looks for GPUs, and finds the stub.
    warnings.filterwarnings("ignore", "CUDA initialization")
    warnings.filterwarnings("ignore", ".*Profiler clears events")


def _launch_rows(counted: dict[str, Callable[[], object]]) -> list[Row]:
    with compiling_for(TARGETS["sm_90"]) as kernels:
        return [
            {"case": case, "value": count_launches(call, kernels), "unit": "launches"}
            for case, call in counted.items()
        ]


def _time_row(case: str, ours: float, peer: str, theirs: float) -> Row:
    note = f"{ours / theirs:.2f} times its time"
    return {"case": case, "seconds": {"ours": ours, peer: theirs}, "note": note}


def costs() -> list[Row]:
    """For a process that was started with `stub_library.environment()`."""
    _silence_warnings()
    counted = {"delayed layer with bias": layer_call(bias=True)}
    counted |= {f"scale update, {layers} layers": model_update(layers) for layers in (2, 200)}
    rows = _launch_rows(counted)
    # One element, so that the CPU's own arithmetic takes no time.
    tiny = torch.zeros(1, 1, 1, requires_grad=True)
    chain = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(_DEPTH)))
    steps: dict[str, Callable[..., Callable[[], object]]]
    steps = {"forward plus backward": _with_backward, "with autograd.grad": forward_backward}
    for name, step in steps.items():
        with absent_gpu(TARGETS["sm_90"]):
            calls = layer_call(False, _DEPTH, step), step(chain, tiny, tiny.detach())
            ours, plain = _host_seconds(*calls, depth=_DEPTH)
        rows.append(_time_row(f"host time, {name}", ours, "nn.Linear", plain))
    return rows


def experts_costs() -> list[Row]:
    """`costs`, for a block of experts. Its routing is in torch, and so runs on the CPU."""
    if not has_transformers():
        return [{"case": "experts launches", "note": "transformers is not installed"}]
    _silence_warnings()
    rows = _launch_rows(
        {f"block of {n} delayed experts": experts_call(n, "delayed") for n in (8, 128)}
    )
    with absent_gpu(TARGETS["sm_90"]):
        ours, plain = _host_seconds(experts_call(2, "delayed"), experts_call(2, None), depth=1)
    return [*rows, _time_row("host time, block of experts", ours, "grouped_mm", plain)]
