"""The GEMM table: the packaged one, overlaid by the one that `fp8train bench --tune` writes.

A table maps an architecture and a family of products to an entry for large products and one for
small ones. So a new batch length never autotunes, and all lengths share a few kernels.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from fp8train.kernels.bounds import PROMOTION_DEPTH
from fp8train.kernels.targets import Target

VERSION = 2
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

    def __str__(self) -> str:
        resident = f", {self.resident} programs per processor" * (self.resident > 1)
        return f"{self.m}×{self.n}×{self.k}, {self.warps} warps, {self.stages} stages{resident}"


# The one shape that the warp-specialized kernel has; only its stages may differ.
SPECIALIZED = Tile(128, 128, 128, 4, 5)


class Entry(NamedTuple):
    """What won for one family and size. A file may give a tile alone, as version 1 always does."""

    tile: Tile  # for the family's usual kernel
    specialized: Tile | None = None  # for the warp-specialized kernel, if that was faster
    cublas: tuple[str, ...] = ()  # the kinds of scales with which cuBLAS was faster still
    gpu: str = ""  # what it was timed on; empty if it never was
    triton: str = ""  # the version that it was timed with


Table = dict[str, dict[str, dict[str, Entry]]]


def user_path() -> Path:
    if chosen := os.environ.get("FP8TRAIN_TILES"):
        return Path(chosen)
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config) / "fp8train" / "tiles.json"


def why_unusable(family: str, tile: Tile) -> str | None:
    """`family` may also be "specialized"."""
    if not all(type(value) is int and value > 0 for value in tile):
        return "its fields must be positive integers"
    if not {tile.m, tile.n, tile.k} <= {64, 128, 256} or tile.warps not in (4, 8):
        return "m, n and k must be 64, 128 or 256, and warps 4 or 8"
    if family in ("promoted", "chunked", "unaligned") and tile.k > PROMOTION_DEPTH:
        return f"promotion needs k of at most {PROMOTION_DEPTH}"
    if family == "blockwise" and (tile.k != 128 or tile.n > 128):
        return "blockwise needs k of 128 and n of at most 128"
    if family == "specialized" and tile != SPECIALIZED._replace(stages=tile.stages):
        return "warp specialization needs m, n and k of 128, 4 warps and 1 resident program"
    if family in ("mxfp8", "nvfp4") and min(tile.m, tile.n, tile.k) < 128:
        return "swizzled scales need m, n and k of at least 128"
    return None


def read(path: Path) -> Table:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["version"] not in (1, VERSION):
            raise ValueError(f"it has version {content['version']}, and we read 1 and {VERSION}")
        return {
            arch: {
                family: {size: _entry(family, size, saved) for size, saved in sizes.items()}
                for family, sizes in families.items()
            }
            for arch, families in content["tiles"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a tile table ({error!r}); delete it, and run `fp8train bench --tune` "
            "for a new one"
        ) from error


def _entry(family: str, size: str, saved: Any) -> Entry:
    def checked(kind: str, fields: Any) -> Tile:
        if reason := why_unusable(kind, tile := Tile(*fields)):
            raise ValueError(f"{kind} {size} tile {list(tile)}: {reason}")
        return tile

    entry = Entry(saved) if isinstance(saved, list) else Entry(**saved)  # type: ignore[arg-type]
    if not isinstance(entry.cublas, list | tuple):
        raise TypeError(f"{family} {size}: cublas must be a list, got {entry.cublas!r}")
    return entry._replace(
        tile=checked(family, entry.tile),
        specialized=checked("specialized", entry.specialized) if entry.specialized else None,
        cublas=tuple(entry.cublas),
    )


def write(path: Path, table: Table) -> None:
    """Replace the file in one step. A process that has read its table keeps that one."""
    content = {
        arch: {
            family: {size: entry._asdict() for size, entry in sizes.items()}
            for family, sizes in families.items()
        }
        for arch, families in table.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(json.dumps({"version": VERSION, "tiles": content}, indent=1), "utf-8")
    partial.replace(path)


@functools.cache
def families(arch: int) -> dict[str, dict[str, Entry]]:
    """An architecture without an entry borrows from the nearest earlier one."""
    packaged, path = read(PACKAGED), user_path()
    nearest = max(known for name in packaged if (known := int(name[3:])) <= arch)
    tuned = read(path).get(f"sm_{arch}", {}) if path.exists() else {}
    return {
        family: {**sizes, **tuned.get(family, {})}
        for family, sizes in packaged[f"sm_{nearest}"].items()
    }


def fit(tile: Tile, target: Target, family: str, tma: bool, out_bytes: int) -> Tile:
    """Drop stages until a wider output fits in shared memory beside them."""
    stage = (tile.m + tile.n) * tile.k * (2 if family == "bf16" else 1)
    if family == "blockwise":
        stage += 4 * (tile.m + tile.n)
    # Only a persistent kernel stores one tile while it fetches for the next.
    persistent = tma and family not in ("mxfp8", "nvfp4")
    stored = tile.m * tile.n * out_bytes // (1 if family == "specialized" else 2)
    room = target.shared_bytes - _SHARED_RESERVE - persistent * stored
    return tile._replace(stages=max(1, min(tile.stages, room // stage + (not tma))))
