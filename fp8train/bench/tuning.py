"""Timing each family's candidates and cuBLAS on this GPU, and keeping the winners in the table.

First every candidate is compiled and checked, in several processes, where a crash or a hang costs
that candidate alone. Then one process times those that passed.
"""

import functools
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import triton

from fp8train.bench.timing import Row, Shape, compare
from fp8train.doctor import gemm_checks
from fp8train.doctor.gemm_checks import PAIRS, Matmul
from fp8train.doctor.plans import CHECKING, select
from fp8train.doctor.runner import COMPILERS, Job, run_jobs
from fp8train.kernels import choice, cublas, gpus, self_check, tiles
from fp8train.kernels.compare import Mismatch
from fp8train.kernels.interface import Epilogue
from fp8train.kernels.targets import Target
from fp8train.kernels.tiles import Entry, Tile
from fp8train.kernels.triton import runtime

# The products that use each family, the most used first. The first product picks the tile, which
# must get all of them right. Each then meets cuBLAS.
_PAIRS = {
    "fast": ("tensor fast", "row fast"),
    "chunked": ("tensor chunked", "row chunked"),
    "blockwise": ("blockwise 128×128", "blockwise 1×128"),
    "promoted": ("tensor promoted", "row promoted"),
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


def candidates(target: Target, family: str, size: str) -> list[Entry]:
    """The present tile, and others with the stages that fit one or two programs a processor."""
    present, tma = tiles.families(target.arch)[family][size].tile, target.arch >= 90
    # Promoting keeps two sums for each element, and more than this many would spill.
    promotes = family in ("chunked", "promoted", "blockwise") and target.arch < 100
    most = 128 * 128 if promotes else 128 * 256
    found = [present]
    for (m, n), resident in itertools.product(_SIDES[size], (1, 2)):
        # Two programs share the processor's registers.
        if m * n * resident <= most:
            warps = 8 if m * n >= 128 * 128 else 4
            share = target._replace(shared_bytes=target.shared_bytes // resident)
            tile = tiles.fit(Tile(m, n, present.k, warps, 6, resident), share, family, tma, 2)
            found += [tile, tile._replace(stages=tile.stages - 1)] if size == "large" else [tile]
    usable = (t for t in found if t.stages >= 2 and not tiles.why_unusable(family, t))
    entries = [Entry(tile) for tile in dict.fromkeys(usable)]
    if family == "blockwise" and target.arch == 90:
        shapes = (tiles.SPECIALIZED._replace(stages=stages) for stages in (5, 4))
        entries += [Entry(present, tile, triton=triton.__version__) for tile in shapes]
    return entries


def _operands(device: torch.device, pair: str, shape: Shape) -> tuple[Any, ...]:
    """The arguments of `matmul`. Gaussian values draw as much power as real ones."""
    (rows, depth, cols), (first, second, interval) = shape, PAIRS[pair]
    a, b = (
        gemm_checks.quantized(torch.randn(height, depth, device=device), scheme, "triton")
        for height, scheme in ((rows, first), (cols, second))
    )
    return a, b, interval, Epilogue()


def try_candidate(device_name: str, family: str, entry: Entry, shape: Shape) -> None:
    """Compile the kernel that will be timed, and raise unless it is right."""
    arguments = _operands(torch.device(device_name), _PAIRS[family][0], shape)
    if reason := self_check.why_wrong("matmul", gemm_checks.with_entry(entry), arguments):
        raise Mismatch(reason)


def _race(
    device: torch.device,
    pair: str,
    shapes: Sequence[Shape],
    contenders: Mapping[str, Matmul],
    last_dtype: torch.dtype = torch.bfloat16,
) -> dict[str, float]:
    """Each contender's seconds, as the geometric mean over `shapes`."""
    seconds = []
    for shape in shapes:
        epilogue = Epilogue(out_dtype=last_dtype) if shape == shapes[-1] else Epilogue()
        arguments: tuple[Any, ...] = (*_operands(device, pair, shape)[:3], epilogue)
        calls = {name: functools.partial(run, *arguments) for name, run in contenders.items()}
        seconds.append(compare(calls, device, graphed=True))
    return {name: statistics.geometric_mean(one[name] for one in seconds) for name in contenders}


def _why_wrong(device: torch.device, pairs: Sequence[str], matmul: Matmul) -> str | None:
    try:
        for pair in pairs:
            gemm_checks.compare_products(device, pair, matmul)
    except (Mismatch, RuntimeError, ValueError, triton.TritonError) as error:
        return " ".join(str(error).split())[:300]
    return None


def _label(entry: Entry) -> str:
    return f"warp-specialized {entry.specialized}" if entry.specialized else str(entry.tile)


def pick(
    device_name: str, family: str, entries: Sequence[Entry], shapes: Sequence[Shape]
) -> tuple[Entry, Row]:
    """The winners among `entries` and cuBLAS, and the timings behind them."""
    device, pairs, notes = torch.device(device_name), _PAIRS[family], []
    ours = {_label(entry): gemm_checks.with_entry(entry) for entry in entries}
    seconds = _race(device, pairs[0], shapes, ours)
    # The warp-specialized kernel takes only some shapes, so the best other one is needed too.
    specialized = None
    for entry in sorted(entries, key=lambda entry: seconds[_label(entry)]):
        if specialized and entry.specialized:
            continue
        if reason := _why_wrong(device, pairs, ours[_label(entry)]):
            notes.append(f"passed over {_label(entry)}: {reason}")
        elif entry.specialized:
            specialized = entry.specialized
        else:
            break
    else:
        raise Mismatch("; ".join(notes) or "only warp-specialized candidates are left")
    gpu = gpus.find(device)
    best = Entry(entry.tile, specialized, (), gpu.name if gpu else device_name, triton.__version__)

    beside_cublas = {}
    for pair in pairs:
        arguments = _operands(device, pair, shapes[0])
        product = choice.Product(*choice.describe(*arguments))
        if not choice.suits_cublas(product, runtime.target_of(arguments[0].data)):
            continue
        if reason := _why_wrong(device, [pair], cublas.scaled_product):
            notes.append(f"passed over cuBLAS for {pair}: {reason}")
            continue
        contenders = {"ours": gemm_checks.with_entry(best), "cuBLAS": cublas.scaled_product}
        # The last shape is a weight gradient's, which master weights take in fp32.
        wide = product.promote_every and cublas.finishes(
            *product.schemes, None, False, torch.float32
        )
        times = _race(device, pair, shapes, contenders, torch.float32 if wide else torch.bfloat16)
        beside_cublas[product.scales] = times["cuBLAS"] / times["ours"]
    best = best._replace(cublas=tuple(kind for kind, speed in beside_cublas.items() if speed < 1))
    versus = (f"{speed:.2f}× cuBLAS on {kind} scales" for kind, speed in beside_cublas.items())
    taken = [f"cuBLAS takes {' and '.join(best.cublas)}"] if best.cublas else []
    note = "; ".join([f"{_label(best)}, the best of {len(entries)}", *versus, *taken, *notes])
    return best, {"note": note, "candidates": seconds, "beside_cublas": beside_cublas}


def sweep(device: str, seconds: float, only: str | None = None) -> Iterator[Row]:
    """Tune family after family, saving each result as it comes."""
    target, path = runtime.target_of(torch.empty(0, device=device)), tiles.user_path()
    table = tiles.read(path) if path.exists() else {}
    deadline = time.monotonic() + seconds
    present = [family for family in _PAIRS if family in tiles.families(target.arch)]
    cases = {f"{f} {size}": (f, size) for size in tiles.SIZES for f in present}
    cases = {name: cases[name] for name in select(list(cases), only)}

    trials = [
        Job(name, f"{__name__}:try_candidate", (device, family, entry, SHAPES["small"][0]))
        for name, (family, size) in cases.items()
        for entry in candidates(target, family, size)
    ]
    passed: dict[str, list[Entry]] = defaultdict(list)
    last_error = {}
    for job, _, error in run_jobs(
        trials, seconds=seconds / 2, seconds_per_job=90, workers=COMPILERS, environment=CHECKING
    ):
        if error is None:
            passed[job.name].append(job.arguments[2])
        else:
            last_error[job.name] = error
            yield {"case": job.name, "note": f"passed over {_label(job.arguments[2])}: {error}"}

    races = [
        Job(name, f"{__name__}:pick", (device, family, passed[name], SHAPES[size]))
        for name, (family, size) in cases.items()
        if passed[name]
    ]
    left = deadline - time.monotonic()
    for job, result, error in run_jobs(
        races, seconds=left, seconds_per_job=150, environment=CHECKING
    ):
        if error is None:
            family, size = cases[job.name]
            table.setdefault(f"sm_{target.arch}", {}).setdefault(family, {})[size] = result[0]
            tiles.write(path, table)
        yield {"case": job.name, **({"error": error} if error else result[1])}
    for name in cases:
        if not passed[name]:
            yield {"case": name, "error": f"no candidate passed; the last: {last_error[name]}"}
