"""Which scheme another library's data and scales are in, judged by their dtypes and shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8train.checkpoint.storage.safetensors_io import F4, Stored
from fp8train.formats import Scheme
from fp8train.formats.elements import E4M3, E5M2, FLOAT_DTYPES, decode
from fp8train.formats.scheme import ceil_div
from fp8train.formats.swizzle import swizzled_size, tile_counts
from fp8train.kernels import layout

# A scheme's kind, "mxfp4", or the rows and columns of FP8 that share a scale.
Kind = str | tuple[int, int]
Shape = tuple[int, ...]

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_BLOCKS = {"block": (128, 128), "mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)}
_PACKED = {"nvfp4": (torch.uint8,), "mxfp4": (torch.int8, F4)}
_SCALE_DTYPES: dict[Kind, tuple[torch.dtype, ...]] = {
    "tensor": FLOAT_DTYPES,
    "row": FLOAT_DTYPES,
    "mxfp8": _E8M0,
    "mxfp4": _E8M0,
    "nvfp4": (E4M3, torch.uint8),
}


@dataclass(frozen=True)
class Fit:
    """One way to read a matrix, or a stack of them. Sizes are in the order `[out, in]`."""

    codes: Stored
    factors: Stored
    kind: Kind
    transposed: bool  # the file holds `[in, out]`
    swizzled: bool

    @property
    def groups(self) -> int:
        return self.codes.shape[0] if len(self.codes.shape) == 3 else 0

    @property
    def element(self) -> str:
        return {E4M3: "e4m3", E5M2: "e5m2"}.get(self.codes.dtype, "e2m1")

    @property
    def shape(self) -> tuple[int, int]:
        rows, cols = self.codes.shape[-2:][:: -1 if self.transposed else 1]
        return rows, cols * (2 if self.element == "e2m1" else 1)

    @property
    def block(self) -> tuple[int, int]:
        """What one stored scale covers."""
        if isinstance(self.kind, tuple):
            return self.kind
        rows, cols = (max(size, 1) for size in self.shape)
        return {"tensor": (rows, cols), "row": (1, cols), **_BLOCKS}[self.kind]

    @property
    def grid(self) -> tuple[int, int]:
        if self.kind in ("tensor", "row"):
            return self.shape[0] if self.kind == "row" else 1, 1
        return ceil_div(self.shape[0], self.block[0]), ceil_div(self.shape[1], self.block[1])

    @property
    def power_of_two(self) -> bool:
        return self.kind != "nvfp4" and self.factors.dtype in _E8M0

    @property
    def scheme(self) -> Scheme | None:
        """The scheme that holds these very bytes, if need be with each scale repeated."""
        kind, (rows, cols) = self.kind, self.block
        if kind in ("tensor", "nvfp4"):
            return Scheme(str(kind), self.element)
        if self.element != "e4m3":
            return None
        if kind in ("row", "mxfp8"):
            return Scheme(str(kind))
        if self.block != _BLOCKS["block"] and cols >= self.shape[1]:
            return Scheme("row")
        if rows % 128 == cols % 128 == 0:
            return Scheme("block", block_rows=128)
        return Scheme("mxfp8") if self.power_of_two and cols % 32 == 0 else None

    def scale_shapes(self) -> list[Shape]:
        """The shapes in which libraries store these scales."""
        if self.kind == "tensor":
            return scalar_shapes(self.groups)
        rows, cols = self.grid
        shapes: list[Shape] = [(cols, rows) if self.transposed else (rows, cols)]
        if self.kind == "row":
            shapes += [(rows, 1), (rows,)]
        elif self.kind == "block" and not self.groups:
            # In a stack, ModelOpt gives this the transposed grid's shape, but not its order.
            shapes += [(rows, 1, cols, 1)]
        elif self.swizzled and self.kind in ("mxfp8", "nvfp4"):
            down, across = tile_counts(rows, cols)
            size = swizzled_size(rows, cols)
            shapes = [(down * 128, across * 4), (down * 32, across * 16), (size,)]
        return [(self.groups, *shape) for shape in shapes] if self.groups else shapes

    def data(self, index: int) -> Tensor:
        """The bytes of one matrix. `index` counts only in a stack."""
        values = self.codes.read_part(index) if self.groups else self.codes.read()
        return values.t().contiguous() if self.transposed else values

    def scales(self, index: int, scheme: Scheme) -> Tensor:
        """The scales of one matrix, as `scheme` holds them."""
        scales = self._grid(index)
        scales = scales.view(scheme.scale_dtype) if scheme.swizzled else self._floats(scales)
        if scheme.kind == "tensor":
            return scales.view(1)
        return self._repeated(scales, scheme.block_rows, scheme.block_cols or self.block[1])

    def values(self, index: int) -> Tensor:
        """One matrix in fp32, as the file orients it. Not for NVFP4, which has a scheme."""
        data = self.data(index)
        data = data.view(torch.uint8) if self.element == "e2m1" else data
        values = decode(data, self.element) * self._repeated(self._floats(self._grid(index)), 1, 1)
        return values.t().contiguous() if self.transposed else values

    def _floats(self, scales: Tensor) -> Tensor:
        return decode(scales.view(torch.uint8), "e8m0") if self.power_of_two else scales.float()

    def _grid(self, index: int) -> Tensor:
        if self.groups and len(self.factors.shape) == 3 and self.factors.shape[0] == self.groups:
            scales = self.factors.read_part(index)
        elif (scales := self.factors.read()).numel() > 1 and self.groups:
            scales = scales[index]
        if scales.element_size() == 1:
            scales = scales.view(torch.uint8)
        if self.swizzled and self.kind in ("mxfp8", "nvfp4"):
            return layout.unswizzle_scales(scales.view(-1), *self.grid, backend="reference")
        if self.transposed and self.kind != "row":
            return scales.t().contiguous()
        return scales.view(self.grid)

    def _repeated(self, scales: Tensor, rows: int, cols: int) -> Tensor:
        """The scales of smaller blocks of `rows` × `cols`."""
        for dim, step in enumerate((rows, cols)):
            if step != self.block[dim]:
                starts = torch.arange(0, self.shape[dim], step, device="cpu")
                scales = scales.index_select(dim, starts // self.block[dim])
        return scales


def scalar_shapes(groups: int) -> list[Shape]:
    """The shapes of one number for a whole tensor, or for each of its `groups` matrices."""
    shapes: list[Shape] = [(1,), (), (1, 1)]
    return [*((groups, *shape) for shape in shapes), *shapes, (1, 1, 1)] if groups else shapes


def fits(
    codes: Stored, factors: Stored, kinds: Sequence[Kind], transposed: bool | None, swizzled: bool
) -> list[Fit]:
    """The ways to read these tensors in the first of `kinds` that they fit: one, or both ways up.

    Unless `transposed` is given, a stack is tried both ways if its scales depend on that.
    """
    possible = [kind for kind in kinds if codes.dtype in _PACKED.get(str(kind), (E4M3, E5M2))]
    stacked = len(codes.shape) == 3 and codes.shape[0] > 0
    if not possible or not (stacked or len(codes.shape) == 2):
        raise codes.fault(
            f"must be a matrix in the {' or '.join(map(str, kinds)) or 'declared'} scheme, "
            f"got {codes.dtype} {list(codes.shape)}"
        )
    if stacked and swizzled and codes.shape[1] % 128:
        raise factors.fault("is swizzled across stacked matrices whose rows do not fill its tiles")
    expected = []
    for kind in possible:
        either = stacked and kind in ("row", "mxfp8", "nvfp4") and transposed is None
        ways = (False, True) if either else (bool(transposed),)
        tried = [Fit(codes, factors, kind, way, swizzled) for way in ways]
        dtypes = _SCALE_DTYPES.get(kind, FLOAT_DTYPES + _E8M0)
        found = [fit for fit in tried if factors.shape in fit.scale_shapes()]
        if found and factors.dtype in dtypes:
            return found
        expected.append(f"{dtypes[0]} {list(tried[0].scale_shapes()[0])}")
    raise factors.fault(
        f"must be {' or '.join(dict.fromkeys(expected))} for a weight of {list(tried[0].shape)}, "
        f"got {factors.dtype} {list(factors.shape)}"
    )


def block_of(value: object) -> tuple[int, int] | None:
    """A config's block size, if it is two whole numbers above 0."""
    if not isinstance(value, list) or len(value) != 2:
        return None
    whole = all(type(size) in (int, float) and size > 0 and size % 1 == 0 for size in value)
    return (int(value[0]), int(value[1])) if whole else None
