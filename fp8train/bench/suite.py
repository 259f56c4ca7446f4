"""Which benchmarks a run holds, and how their rows add up to the project's targets."""

import statistics
import subprocess
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8train.bench.kernels import CASTS
from fp8train.bench.mixtures import MODELS, TINY
from fp8train.bench.step_memory import BASELINE, LLAMAS
from fp8train.bench.timing import Row, Shape
from fp8train.doctor import machine, stub_library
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
    case: str
    peer: str
    least: float  # for the peer's time, or bytes, over ours


_GEMM_TARGETS = {"delayed": 0.97, "rowwise": 0.97, "blockwise": 0.95}
TARGETS = (
    *(
        Target(f"GEMM {recipe} {gemm}", "_scaled_mm", least)
        for recipe, least in _GEMM_TARGETS.items()
        for gemm in (*GEMMS, "grad_weight, fp32")
    ),
    *(
        Target(f"cast {recipe}{role}", "copy", 0.85 if recipe == "delayed" else 0.80)
        for recipe in RECIPES
        for role in CASTS.values()
    ),
    Target("optimizer step", "fused fp32 AdamW", 1.5),
    Target("optimizer step", "copy", 0.80),
    Target("layer delayed", "bf16", 1.4),
    Target("layer delayed", "torchao", 1.1),
    Target("Llama block step", "bf16", 1.3),
    Target("host time, forward plus backward", "nn.Linear", 1 / 5),
    *(Target(f"grouped GEMM {r} {gemm}", "dense", 0.85) for r in _GEMM_TARGETS for gemm in GEMMS),
    Target("experts delayed", "bf16 grouped_mm", 1.4),
    *(Target(f"saved by delayed experts, {name}", "bf16 grouped_mm", 1 / 0.6) for name in MODELS),
    *(Target(f"whole step, {name}", BASELINE, 1 / 0.6) for name in LLAMAS),
)
# These run on the stand-in for the CUDA driver.
_STUBBED = {"host": "host:costs", "experts launches": "host:experts_costs"}
# `--only` also knows the GEMMs by their kind of scales.
_ALIASES = {
    "GEMM tensor fast": "GEMM delayed",
    "GEMM tensor promoted": "GEMM delayed",
    "GEMM row fast": "GEMM rowwise",
    "GEMM row promoted": "GEMM rowwise",
    "GEMM blockwise 128×128": "GEMM blockwise",
    "GEMM blockwise 1×128": "GEMM blockwise",
}


def jobs(device: str, shapes: Sequence[Shape] | None) -> list[Job]:
    """In case time runs out: first the default recipe, then the other targets, then the rest."""
    whole = shapes is None
    shapes = shapes or (LLAMA_SHAPES if device == "cuda" else CPU_SHAPES)
    inputs = list({shape[:2]: shape for shape in shapes}.values())

    mixtures = [] if not whole else list(MODELS.values()) if device == "cuda" else [TINY]

    def each(name: str, function: str, sizes: Sequence[tuple[int, ...]], *rest: str) -> list[Job]:
        return [Job(name, f"fp8train.bench.{function}", (device, size, *rest)) for size in sizes]

    def gemms(*recipes: str) -> list[Job]:
        return [j for r in recipes for j in each(f"GEMM {r}", "gemms:layer_gemms", shapes, r)]

    def casts(*recipes: str) -> list[Job]:
        return [j for r in recipes for j in each(f"cast {r}", "kernels:cast", inputs, r)]

    def grouped(name: str, function: str, *recipes: str) -> list[Job]:
        return [j for r in recipes for j in each(f"{name} {r}", function, mixtures, r)]

    default, *others = RECIPES
    listed = each(f"layer {default}", "layers:layer", shapes, default)
    listed += gemms(default) + casts(default)
    if whole:
        model = (4096, 2) if device == "cuda" else (512, 1)
        listed.append(Job("optimizer step", "fp8train.bench.optimizer:step", (device, *model)))
    listed += grouped("experts", "layers:experts", default)
    listed += grouped("grouped GEMM", "grouped:gemms", default)
    listed += gemms("rowwise", "blockwise") + casts(*others)
    listed += grouped("grouped GEMM", "grouped:gemms", "rowwise", "blockwise")
    # These wait for torch.compile.
    listed += each("layer beside torchao", "layers:beside_torchao", shapes)
    if whole:
        size = (4, 4096, 4096) if device == "cuda" else (2, 128, 512)
        listed.append(Job("Llama block", "fp8train.bench.layers:block", (device, *size)))
        if machine.version("triton"):
            listed += [Job(name, f"fp8train.bench.{run}") for name, run in _STUBBED.items()]
        listed.append(Job("experts memory", "fp8train.bench.memory:experts_costs"))
        for name, llama in LLAMAS.items():
            listed += each(f"whole step, {name}", "step_memory:peaks", [llama], name)
    listed += grouped("grouped cast", "grouped:casts", default)
    listed += gemms("mxfp8", "nvfp4")
    for recipe in others:
        listed += each(f"layer {recipe}", "layers:layer", shapes, recipe)
    if device == "cuda":
        listed += each("layer beside cublas", "layers:beside_cublas", shapes)
    if whole:
        for name in ("swizzle", "transpose", "norm", "swiglu", "update"):
            listed += each(name, f"kernels:{name}", inputs[-1:])
        listed.append(Job("memory", "fp8train.bench.memory:costs"))
    listed += grouped("grouped cast", "grouped:casts", *others)
    listed += grouped("grouped GEMM", "grouped:gemms", "mxfp8", "nvfp4")
    listed += grouped("experts", "layers:experts", *others)
    return listed


def run(shapes: Sequence[Shape] | None, only: str | None, seconds: float) -> Iterator[Row]:
    listed = jobs(machine.device().type, shapes)
    asked = select([*dict.fromkeys(job.name for job in listed), *_ALIASES], only)
    names = {_ALIASES.get(name, name) for name in asked}
    chosen = []
    for job in (job for job in listed if job.name in names):
        try:
            stubbed = job.name in _STUBBED
            chosen.append(job._replace(environment=stub_library.environment()) if stubbed else job)
        except (RuntimeError, OSError, subprocess.CalledProcessError) as unbuilt:
            yield {"case": job.name, "error": str(unbuilt)}
    environment = {"TRITON_INTERPRET": "0", "KINETO_LOG_LEVEL": "6"}  # the profiler's chatter
    for job, rows, error in run_jobs(
        chosen, seconds=seconds, seconds_per_job=150, environment=environment
    ):
        yield from [{"case": job.name, "error": error}] if error else rows


def score(rows: Sequence[Row]) -> Iterator[tuple[Target, float | None, int]]:
    """Each target's geometric mean, if any row has it, and the number of rows behind that."""
    for target in TARGETS:
        own = (
            row.get("seconds") or row.get("bytes", {}) for row in rows if row["case"] == target.case
        )
        ratios = [costs[target.peer] / costs["ours"] for costs in own if target.peer in costs]
        yield target, statistics.geometric_mean(ratios) if ratios else None, len(ratios)
