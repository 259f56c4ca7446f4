"""Sweeping GEMM tile shapes on this GPU, into the table that the kernels read."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence

import torch

from fp8train.bench.timing import Shape, compare
from fp8train.doctor import gemm_checks
from fp8train.doctor.runner import Job, run_jobs
from fp8train.kernels import backends
from fp8train.kernels.interface import Epilogue
from fp8train.kernels.triton import runtime, tiles
from fp8train.kernels.triton.tiles import Tile

# The products that use each family. The first is timed; the winner must get all of them right.
_PAIRS = {
    "fast": ("tensor fast", "row fast"),
    "promoted": ("tensor promoted", "row promoted"),
    "blockwise": ("blockwise 128×128", "blockwise 1×128"),
    "mxfp8": ("mxfp8",),
    "nvfp4": ("nvfp4",),
    "bf16": ("mxfp8", "nvfp4"),
}
SHAPES: dict[str, list[Shape]] = {
    "large": [(16384, 4096, 4096), (16384, 4096, 14336), (4096, 16384, 4096)],
    "small": [(256, 4096, 4096), (1024, 4096, 1024)],
}
_SIDES = {
    "large": ((128, 256), (256, 128), (128, 128), (64, 256), (64, 128)),
    "small": ((64, 128), (64, 64), (128, 128)),
}


def candidates(target: runtime.Target, family: str, size: str) -> list[Tile]:
    """The present tile, and others with the stages that fit one or two programs a processor."""
    present, tma = tiles.families(target.arch)[family][size], target.arch >= 90
    found = [present]
    for (m, n), resident in itertools.product(_SIDES[size], (1, 2)):
        # Two programs share the processor's registers, which large accumulators already fill.
        if resident == 1 or m * n <= 128 * 128:
            warps = 8 if m * n * resident > 128 * 128 or m * n == 128 * 128 else 4
            share = target._replace(shared_bytes=target.shared_bytes // resident)
            tile = tiles.fit(Tile(m, n, present.k, warps, 6, resident), share, family, tma, 2)
            found += [tile, tile._replace(stages=tile.stages - 1)] if size == "large" else [tile]
    usable = (t for t in found if t.stages >= 2 and not tiles.why_unusable(family, t))
    return list(dict.fromkeys(usable))


def time_tile(device_name: str, family: str, tile: Tile, shapes: Sequence[Shape]) -> float:
    """The geometric mean of the seconds that `shapes` take."""
    device, (first, second, fast) = torch.device(device_name), gemm_checks.PAIRS[_PAIRS[family][0]]
    backend, seconds = backends.resolve("triton", device), []
    for rows, depth, cols in shapes:
        a, b = (
            gemm_checks.quantized(torch.randn(height, depth, device=device), scheme, "triton")
            for height, scheme in ((rows, first), (cols, second))
        )
        with tiles.trying(runtime.target_of(a.data).arch, family, tile):
            product = {"ours": lambda a=a, b=b: backend.matmul(a, b, fast, Epilogue())}
            seconds.append(compare(product, device, graphed=True)["ours"])
    return statistics.geometric_mean(seconds)


def check_tile(device_name: str, family: str, tile: Tile) -> None:
    with tiles.trying(runtime.target_of(torch.empty(0, device=device_name)).arch, family, tile):
        for pair in _PAIRS[family]:
            gemm_checks.gemm(torch.device(device_name), pair)


def sweep(device: str, seconds: float) -> Iterator[str]:
    """Tune family after family, saving each result as it comes. Yields a line for each."""
    target, path = runtime.target_of(torch.empty(0, device=device)), tiles.user_path()
    table = tiles.read(path) if path.exists() else {}
    deadline = time.monotonic() + seconds
    errors: list[str] = []
    unchanged = []

    def run(
        function: str, family: str, options: Sequence[Tile], *rest: object
    ) -> Iterator[tuple[Tile, float]]:
        jobs = [Job(family, f"{__name__}:{function}", (device, family, t, *rest)) for t in options]
        for job, value, error in run_jobs(
            jobs, seconds=deadline - time.monotonic(), seconds_per_job=90
        ):
            if error is None:
                yield job.arguments[2], value
            else:
                errors.append(f"{job.arguments[2]}: {error}")

    present = [family for family in _PAIRS if family in tiles.families(target.arch)]
    for size, family in itertools.product(tiles.SIZES, present):
        options = candidates(target, family, size)
        timed = dict(run("time_tile", family, options, SHAPES[size]))
        ranked = sorted(timed, key=timed.__getitem__)
        best = next((tile for one in ranked for tile, _ in run("check_tile", family, [one])), None)
        yield from (f"  passed over {error}" for error in errors)
        errors.clear()
        if best is None:
            unchanged.append(f"{family} {size}")
            continue
        table.setdefault(f"sm_{target.arch}", {}).setdefault(family, {})[size] = best
        tiles.write(path, table)
        before = f", {timed[options[0]] / timed[best]:.2f}× the last" if options[0] in timed else ""
        yield f"{family} {size}: {best}, the best of {len(timed)}{before}"
    if unchanged:
        raise RuntimeError(f"no tile was both timed and found right for: {', '.join(unchanged)}")
