"""Which benchmarks a run holds, and how their rows add up to the project's targets."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8train.bench.timing import Row, Shape
from fp8train.doctor import machine
from fp8train.doctor.plans import select
from fp8train.doctor.runner import Job, run_jobs
from fp8train.recipes.base import GEMMS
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
    *(
        Target(f"GEMM {r} {gemm}", "_scaled_mm", 0.97)
        for r in ("delayed", "rowwise")
        for gemm in GEMMS
    ),
    Target("GEMM blockwise", "_scaled_mm", 0.95),
    Target("cast delayed", "copy", 0.85),
    *(Target(f"cast {name}", "copy", 0.80) for name in RECIPES if name != "delayed"),
    Target("layer delayed", "bf16", 1.4),
    Target("layer delayed", "torchao", 1.1),
    Target("Llama block", "bf16", 1.3),
    Target("host time", "nn.Linear", 1 / 5),
)


def jobs(device: str, shapes: Sequence[Shape] | None) -> list[Job]:
    """In case time runs out: first the default recipe, then the other targets, then the rest."""
    whole = shapes is None
    shapes = shapes or (LLAMA_SHAPES if device == "cuda" else CPU_SHAPES)
    inputs = list({shape[:2]: shape for shape in shapes}.values())

    def each(name: str, function: str, sizes: Sequence[Shape], *rest: str) -> list[Job]:
        return [Job(name, f"fp8train.bench.{function}", (device, size, *rest)) for size in sizes]

    def kernels(recipe: str) -> list[Job]:
        casts = each(f"cast {recipe}", "kernels:cast", inputs, recipe)
        # "current" has the GEMMs of "delayed".
        return (
            each(f"GEMM {recipe}", "gemms:layer_gemms", shapes, recipe) * (recipe != "current")
            + casts
        )

    default, *others = RECIPES
    listed = each(f"layer {default}", "layers:layer", shapes, default) + kernels(default)
    listed += each("layer beside torchao", "layers:beside_torchao", shapes)
    if whole:
        size = (4, 4096, 4096) if device == "cuda" else (2, 128, 512)
        listed.append(Job("Llama block", "fp8train.bench.layers:block", (device, *size)))
    for recipe in others:
        listed += kernels(recipe)
    for recipe in others:
        listed += each(f"layer {recipe}", "layers:layer", shapes, recipe)
    if device == "cuda":
        listed += each("layer beside cublas", "layers:beside_cublas", shapes)
    if whole:
        for name in ("swizzle", "transpose", "norm", "swiglu", "update"):
            listed += each(name, f"kernels:{name}", inputs[-1:])
        listed.append(Job("memory", "fp8train.bench.memory:costs"))
        if machine.version("triton"):
            listed.append(Job("host", "fp8train.bench.host:costs", alone=True))
    return listed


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
