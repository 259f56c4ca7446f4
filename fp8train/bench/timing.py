"""Timing contenders against each other."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

Shape = tuple[int, int, int]  # tokens M, inputs K, outputs N
Contenders = Mapping[str, Callable[[], object]]
# A timing has "case", "seconds" (per contender, "ours" first) and maybe "shape" and "note". A
# count has "case", "value" and "unit". A size has "bytes" in place of "seconds".
Row = dict[str, Any]

_ROUNDS = 7
_CALLS = 5


def compare(
    contenders: Contenders, device: torch.device, graphed: bool = False
) -> dict[str, float]:
    """Median seconds per call. Rounds alternate, so that drifting clocks affect all alike.

    `graphed` replays the calls from a CUDA graph, which leaves out the host's time.
    """
    calls = _CALLS if device.type == "cuda" else 1
    batches = {}
    for name, call in contenders.items():
        for _ in range(2):
            call()
        batches[name] = _batch(call, calls, graphed and device.type == "cuda")
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, batch in batches.items():
            samples[name].append(_seconds(batch, device) / calls)
    return {name: statistics.median(values) for name, values in samples.items()}


def _batch(call: Callable[[], object], calls: int, graphed: bool) -> Callable[[], None]:
    def batch() -> None:
        for _ in range(calls):
            call()

    if not graphed:
        return batch
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch()
    return graph.replay


def _seconds(batch: Callable[[], None], device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        batch()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    batch()  # fills the queue, as the layers before this one would in a model
    start.record()
    batch()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def baseline(device: torch.device) -> tuple[str, torch.dtype]:
    """What FP8 is compared with. A CPU without bf16 units would flatter us."""
    return ("bf16", torch.bfloat16) if device.type == "cuda" else ("fp32", torch.float32)
