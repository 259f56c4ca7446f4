"""Which implementation and which tile multiply two quantized matrices.

The choice is a pure function of the product, the GPU and the table. Nothing is timed here.
"""

import functools
import logging
from typing import NamedTuple

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.grouped import GROUP_ROWS, GroupedTensor
from fp8train.formats.scheme import ceil_div
from fp8train.kernels import cublas, tiles
from fp8train.kernels.bounds import PROMOTION_DEPTH
from fp8train.kernels.interface import Epilogue
from fp8train.kernels.targets import Target
from fp8train.kernels.tiles import Entry, Tile

_log = logging.getLogger("fp8train")


class Product(NamedTuple):
    """All that the choice depends on, for `a [rows, depth] @ b [cols, depth].T`."""

    rows: int
    depth: int  # in stored elements, with any padding
    cols: int
    a: str  # the operands' schemes, by their keys
    b: str
    promote_every: int  # 0 for never
    out_dtype: torch.dtype = torch.bfloat16
    bias: torch.dtype | None = None
    records_amax: bool = False
    # "packed": contiguous and 16-byte aligned. "strided": TMA can read them. Else "unaligned".
    layout: str = "packed"

    @property
    def schemes(self) -> tuple[Scheme, Scheme]:
        return Scheme.from_key(self.a), Scheme.from_key(self.b)

    @property
    def scales(self) -> str:
        """The kinds of scales, such as "tensor,tensor" or "1x128,128x128"."""
        names = (f"{s.block_rows}x128" if s.kind == "block" else s.kind for s in self.schemes)
        return ",".join(names)

    def __str__(self) -> str:
        elements = " by ".join(scheme.element for scheme in self.schemes)
        promotion = f", promoted every {self.promote_every}" if self.promote_every else ", fast"
        return (
            f"{self.rows}×{self.depth}×{self.cols}, {elements} to {self.out_dtype}, "
            f"{self.scales} scales{'' if self.schemes[0].block_cols else promotion}"
        )


class Choice(NamedTuple):
    implementation: str  # "triton", "specialized" (Triton with warp specialization) or "cublas"
    family: str
    size: str
    tile: Tile  # with cuBLAS, the one that Triton would take
    tma: bool  # whether the operands are read through descriptors
    packed: bool  # whether they are contiguous and aligned
    promote_every: int
    target: Target
    whole: bool = False  # whether a tile is stored at once, and not in halves

    def __str__(self) -> str:
        if self.implementation == "cublas":
            return f"cuBLAS for {self.size} {self.family} products"
        name = "warp-specialized Triton" if self.implementation == "specialized" else "Triton"
        return f"{name} {self.family}, {self.tile}"


def describe(
    a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
) -> tuple:
    """The fields of a `Product`. A plain tuple is quicker to make, and each GEMM makes one."""
    x, y, (bias, amax_out, _, out_dtype, _) = a.data, b.data, epilogue
    rows, depth = x.shape
    if x.stride() == (depth, 1) == y.stride() and not (x.data_ptr() | y.data_ptr() | depth) & 15:
        layout = "packed"
    elif a.scheme.block_cols or (_suits_tma(x) and _suits_tma(y)):
        layout = "strided"
    else:
        layout = "unaligned"
    return (
        rows,
        depth,
        b.shape[0],
        a.scheme.key,
        b.scheme.key,
        promote_every,
        out_dtype,
        None if bias is None else bias.dtype,
        amax_out is not None,
        layout,
    )


def _suits_tma(matrix: Tensor) -> bool:
    """An operand whose K is not contiguous is copied, and the copy does."""
    (stride, step), cols = matrix.stride(), matrix.shape[1]
    if step != 1:
        return cols > 1
    return stride >= cols and not (matrix.data_ptr() | stride) & 15


@functools.lru_cache(maxsize=4096)
def choose(fields: tuple, target: Target, with_cublas: bool = False) -> Choice:
    """The table's choice for a `Product`. Without `with_cublas`, the best of our own kernels."""
    product = Product(*fields)
    family = family_of(product, target.arch)
    entries = tiles.families(target.arch)[family]
    large = entries["large"].tile
    count = ceil_div(product.rows, large.m) * ceil_div(product.cols, large.n)
    # A product is small if large tiles would leave half of the processors idle.
    size = "large" if 2 * count > target.processors else "small"
    choice = from_entry(product, target, size, entries[size])
    if with_cublas and product.scales in entries[size].cublas and suits_cublas(product, target):
        choice = choice._replace(implementation="cublas")
    _log.debug("%s: %s", product, choice)
    return choice


def describe_grouped(
    a: GroupedTensor, b: GroupedTensor, promote_every: int, cols: int, out_dtype: torch.dtype
) -> tuple:
    """The fields of a `Product` that stands for one group's, of any size that the routing gives."""
    # A ragged reduction may always be longer than the interval of promotion.
    depth = promote_every + GROUP_ROWS if a.across else a.data.shape[1]
    keys = a.scheme.key, b.scheme.key
    return GROUP_ROWS, depth, cols, *keys, promote_every, out_dtype, None, False, "strided"


@functools.lru_cache(maxsize=4096)
def choose_grouped(fields: tuple, outer: bool, across: bool, target: Target) -> Choice:
    """The large tile, cut so that it spans no two groups.

    `outer` is for a ragged reduction, and `across` for a second operand whose groups lie so.
    Neither the rows nor the number of groups has a say, so a change in them compiles nothing.
    """
    product = Product(*fields)
    family = family_of(product, target.arch)
    tile = tiles.families(target.arch)[family]["large"].tile
    run = GROUP_ROWS // 2 if family == "nvfp4" else GROUP_ROWS
    k = min(tile.k, run) if across else tile.k
    # Shorter steps get more stages, so that as many bytes are in flight.
    tile = tile._replace(m=min(tile.m, GROUP_ROWS), k=k, stages=tile.stages * tile.k // k)
    choice = from_entry(product, target, "large", Entry(tile))
    if outer and target.arch == 90 and choice.tile.n <= 128:
        # These tiles have few steps, so the wait between two halves would weigh more than a stage.
        tile = tiles.fit(choice.tile, target, family, True, 2 * product.out_dtype.itemsize)
        choice = choice._replace(tile=tile, whole=True)
    _log.debug("groups of %s: %s", product, choice)
    return choice


def usual_family(scheme: Scheme, promote_every: int, arch: int) -> str:
    """The family of a product with aligned operands and a long reduction."""
    if scheme.kind == "block":
        return "blockwise"
    if scheme.swizzled:
        return scheme.kind if arch >= 100 else "bf16"
    if promote_every == 0:
        return "fast"
    # From sm_100 on, the accumulator is wide enough as it is.
    return "chunked" if arch < 100 and promote_every > PROMOTION_DEPTH else "promoted"


def family_of(product: Product, arch: int) -> str:
    scheme = product.schemes[0]
    if not scheme.block_cols:
        # Wide loads through pointers need TMA's alignment too, and a whole number of them along K.
        if product.layout == "unaligned" or (arch < 90 and product.depth % 16):
            return "unaligned"
        if product.depth <= product.promote_every:
            return "fast"
    return usual_family(scheme, product.promote_every, arch)


def from_entry(product: Product, target: Target, size: str, entry: Entry) -> Choice:
    """Our own kernel for `product`, with the entry's tile cut down to what fits."""
    family, out_bytes = family_of(product, target.arch), product.out_dtype.itemsize
    tma = target.arch >= 90 and family != "unaligned"
    implementation, tile = "triton", entry.tile
    if entry.specialized and suits_specialized(product, target) and _is_our_triton(entry.triton):
        implementation = "specialized"
        tile = tiles.fit(entry.specialized, target, "specialized", tma, out_bytes)
    else:
        if product.cols % 16:
            # Storing element by element takes an address for each, and wide tiles would spill.
            tile = tile._replace(n=min(tile.n, 128))
        tile = tiles.fit(tile, target, family, tma, out_bytes)
    packed = product.layout == "packed"
    return Choice(implementation, family, size, tile, tma, packed, product.promote_every, target)


def suits_specialized(product: Product, target: Target) -> bool:
    return target.arch == 90 and product.schemes[0].kind == "block" and product.cols % 16 == 0


def _is_our_triton(version: str) -> bool:
    """Warp specialization is fragile, so only the compiler that it was tuned with is trusted."""
    import triton

    return version == triton.__version__


def suits_cublas(product: Product, target: Target) -> bool:
    """Whether torch takes the operands as they lie and finishes in one pass, as when tuned."""
    a, b = product.schemes
    return (
        product.layout == "packed"
        and cublas.why_unsupported(a, b, target.arch) is None
        and cublas.padded_shape(a, product.rows, product.depth, False) == product[:2]
        and cublas.padded_shape(b, product.cols, product.depth, True)
        == (product.cols, product.depth)
        and cublas.finishes(a, b, product.bias, product.records_amax, product.out_dtype)
    )


def forget() -> None:
    """Read the table again at the next choice."""
    tiles.families.cache_clear()
    choose.cache_clear()
    choose_grouped.cache_clear()
