"""GEMM tile shapes: the packaged table, overlaid by the one that `fp8train bench --tune` writes.

A table maps an architecture and a kernel family to a tile for large products and one for small
ones. So a new batch length never autotunes, and compiles at most one more kernel.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp8train.formats.scheme import ceil_div
from fp8train.kernels.bounds import PROMOTION_DEPTH
from fp8train.kernels.triton.runtime import Target

VERSION = 1
SIZES = ("large", "small")
PACKAGED = Path(__file__).with_name("tiles.json")

# Barriers, prefetched scales and alignment, beyond the operand stages and the output tile.
_SHARED_RESERVE = 3072


class Tile(NamedTuple):
    m: int
    n: int
    k: int  # in stored elements: bytes for FP4
    warps: int
    stages: int
    resident: int = 1  # persistent programs per processor


Table = dict[str, dict[str, dict[str, Tile]]]


def user_path() -> Path:
    if chosen := os.environ.get("FP8TRAIN_TILES"):
        return Path(chosen)
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config) / "fp8train" / "tiles.json"


def why_unusable(family: str, tile: Tile) -> str | None:
    if not all(type(value) is int and value > 0 for value in tile):
        return "its fields must be positive integers"
    if not {tile.m, tile.n, tile.k} <= {64, 128, 256} or tile.warps not in (4, 8):
        return "m, n and k must be 64, 128 or 256, and warps 4 or 8"
    if family in ("promoted", "unaligned") and tile.k > PROMOTION_DEPTH:
        return f"promotion needs k of at most {PROMOTION_DEPTH}"
    if family == "blockwise" and (tile.k != 128 or tile.n > 128):
        return "blockwise needs k of 128 and n of at most 128"
    if family in ("mxfp8", "nvfp4") and min(tile.m, tile.n, tile.k) < 128:
        return "swizzled scales need m, n and k of at least 128"
    return None


def read(path: Path) -> Table:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["version"] != VERSION:
            raise ValueError(f"it has version {content['version']}, and we read {VERSION}")
        return {
            arch: {family: _sizes(family, sizes) for family, sizes in families.items()}
            for arch, families in content["tiles"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a tile table ({error!r}); delete it, and run `fp8train bench --tune` "
            "for a new one"
        ) from error


def _sizes(family: str, sizes: dict[str, Any]) -> dict[str, Tile]:
    found = {size: Tile(*fields) for size, fields in sizes.items()}
    for size, tile in found.items():
        if reason := why_unusable(family, tile):
            raise ValueError(f"{family} {size} tile {list(tile)}: {reason}")
    return found


def write(path: Path, table: Table) -> None:
    """Replace the file in one step, and make this process read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps({"version": VERSION, "tiles": table}, indent=1), encoding="utf-8")
    partial.replace(path)
    families.cache_clear()
    plan.cache_clear()


@functools.cache
def families(arch: int) -> dict[str, dict[str, Tile]]:
    """An architecture without an entry borrows from the nearest earlier one."""
    packaged, path = read(PACKAGED), user_path()
    nearest = max(known for name in packaged if (known := int(name[3:])) <= arch)
    tuned = read(path).get(f"sm_{arch}", {}) if path.exists() else {}
    return {
        family: {**sizes, **tuned.get(family, {})}
        for family, sizes in packaged[f"sm_{nearest}"].items()
    }


@contextlib.contextmanager
def trying(arch: int, family: str, tile: Tile) -> Iterator[None]:
    """Use `tile` for all products of one family."""
    families(arch)[family] = dict.fromkeys(SIZES, tile)
    plan.cache_clear()
    try:
        yield
    finally:
        families.cache_clear()
        plan.cache_clear()


class Plan(NamedTuple):
    tile: Tile
    grid: tuple[int]
    tma: bool
    tma_store: bool
    sizes: tuple[int | None, ...]  # the kernel's arguments from M to ARCH


@functools.lru_cache(maxsize=4096)
def plan(
    target: Target, family: str, aligned: bool, shape: tuple[int, ...], depth: int, out_bytes: int
) -> Plan:
    """The launch of a kernel that walks its tiles. `aligned` operands suit TMA."""
    (rows, cols), tma = shape, aligned and target.arch >= 90
    # Wide loads through pointers need the same alignment, and a whole number of them along K.
    if not (tma or (aligned and depth % 16 == 0)):
        family = "unaligned"
    tile, count = choose(target, family, tma, rows, cols, out_bytes)
    tma_store = tma and cols * out_bytes % 16 == 0
    sizes = (rows, cols, None if tma else depth, ceil_div(depth, tile.k), *tile[:3], tma_store)
    programs = min(count, target.processors * tile.resident) if tma else count
    return Plan(tile, (programs,), tma, tma_store, (*sizes, target.arch))


def choose(
    target: Target, family: str, tma: bool, rows: int, cols: int, out_bytes: int
) -> tuple[Tile, int]:
    """The tile for a `[rows, cols]` output, and how many of them cover it."""
    sizes = families(target.arch)[family]

    def count(tile: Tile) -> int:
        return ceil_div(rows, tile.m) * ceil_div(cols, tile.n)

    # A product is small if large tiles would leave half of the processors idle.
    tile = sizes["large" if 2 * count(sizes["large"]) > target.processors else "small"]
    if cols % 16:
        # Storing element by element takes an address for each, and wide tiles would spill.
        tile = tile._replace(n=min(tile.n, 128))
    return fit(tile, target, family, tma, out_bytes), count(tile)


def fit(tile: Tile, target: Target, family: str, tma: bool, out_bytes: int) -> Tile:
    """Drop stages until a wider output fits in shared memory beside them."""
    stage = (tile.m + tile.n) * tile.k * (2 if family == "bf16" else 1)
    if family == "blockwise":
        stage += 4 * (tile.m + tile.n)
    # Only a persistent kernel stores one tile while it fetches for the next.
    persistent = tma and family not in ("mxfp8", "nvfp4")
    room = target.shared_bytes - _SHARED_RESERVE - persistent * tile.m * tile.n // 2 * out_bytes
    return tile._replace(stages=max(1, min(tile.stages, room // stage + (not tma))))
