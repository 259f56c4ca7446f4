"""Which benchmarks a run holds, and how their rows add up to the project's targets."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8train.bench.timing import Row, Shape
from fp8train.doctor import machine
from fp8train.doctor.gemm_checks import PAIRS
from fp8train.doctor.plans import select
from fp8train.doctor.runner import Job, run_jobs
from fp8train.recipes.names import RECIPES

# Llama-3-8B's q and o, k and v, gate and up, and down, at 16,384 tokens.
LLAMA_SHAPES: list[Shape] = [
    (16384, 4096, 4096),
    (16384, 4096, 1024),
    (16384, 4096, 14336),
    (16384, 14336, 4096),
]
CPU_SHAPES: list[Shape] = [(1024, 512, 512)]


class Target(NamedTuple):
    case: str  # the start of the rows' names
    peer: str
    least: float  # for the peer's time over ours


TARGETS = (
    Target("GEMM tensor", "_scaled_mm", 0.97),
    Target("GEMM row", "_scaled_mm", 0.97),
    Target("GEMM blockwise", "_scaled_mm", 0.95),
    Target("cast delayed", "copy", 0.85),
    *(Target(f"cast {name}", "copy", 0.80) for name in ("rowwise", "blockwise", "mxfp8", "nvfp4")),
    Target("swizzle", "copy", 0.80),
    Target("unswizzle", "copy", 0.80),
    Target("layer delayed", "unguarded", 0.98),
    Target("layer delayed", "bf16", 1.7),
    Target("layer delayed", "torchao", 1.0),
    Target("Llama block", "bf16", 1.35),
)


def jobs(device: str, shapes: Sequence[Shape] | None) -> list[Job]:
    """The most telling first, and last those that wait for torch.compile, in case time runs out."""
    whole = shapes is None
    shapes = shapes or (LLAMA_SHAPES if device == "cuda" else CPU_SHAPES)
    inputs = list({shape[:2]: shape for shape in shapes}.values())

    def each(name: str, function: str, sizes: Sequence[Shape], *rest: str) -> list[Job]:
        return [Job(name, f"fp8train.bench.{function}", (device, size, *rest)) for size in sizes]

    listed = each("layer delayed", "layers:layer", shapes, "delayed")
    for pair in PAIRS:
        listed += each(f"GEMM {pair}", "kernels:gemm", shapes, pair)
    for recipe in RECIPES:
        listed += each(f"cast {recipe}", "kernels:cast", inputs, recipe)
    for recipe in list(RECIPES)[1:]:
        listed += each(f"layer {recipe}", "layers:layer", shapes, recipe)
    if device == "cuda":
        listed += each("layer beside cublas", "layers:beside_cublas", shapes)
    if whole:
        for name in ("swizzle", "transpose", "norm", "swiglu", "update"):
            listed += each(name, f"kernels:{name}", inputs[-1:])
        if machine.version("triton"):
            listed.append(Job("host", "fp8train.bench.host:costs"))
        listed.append(Job("memory", "fp8train.bench.memory:costs"))
        size = (4, 4096, 4096) if device == "cuda" else (2, 128, 512)
        listed.append(Job("Llama block", "fp8train.bench.layers:block", (device, *size)))
    return listed + each("layer beside torchao", "layers:beside_torchao", shapes)


def run(shapes: Sequence[Shape] | None, only: str | None, seconds: float) -> Iterator[Row]:
    listed = jobs(machine.device().type, shapes)
    names = select(list(dict.fromkeys(job.name for job in listed)), only)
    chosen = [job for job in listed if job.name in names]
    environment = {"TRITON_INTERPRET": "0", "KINETO_LOG_LEVEL": "6"}  # the profiler's chatter
    for job, rows, error in run_jobs(
        chosen, seconds=seconds, seconds_per_job=150, environment=environment
    ):
        yield from [{"case": job.name, "error": error}] if error else rows


def score(rows: Sequence[Row]) -> Iterator[tuple[Target, float | None, int]]:
    """Each target's geometric mean, if any row has it, and the number of rows behind that."""
    for target in TARGETS:
        ratios = [
            row["seconds"][target.peer] / row["seconds"]["ours"]
            for row in rows
            if row["case"].startswith(target.case) and target.peer in row.get("seconds", ())
        ]
        yield target, statistics.geometric_mean(ratios) if ratios else None, len(ratios)
