"""Seeded tensors on the CPU, laid out as given real ones are. `samples.py` says why."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.scheme import round_up
from fp8train.formats.swizzle import swizzle

Cases = Iterator[tuple[Any, ...]]

# No kernel is compiled for its number of rows. These fill two tiles, and part of a third.
ROWS = 293


class SampleTensors:
    """Without `small` they have the real sizes, for strides so long that only those will do."""

    def __init__(self, small: bool = True) -> None:
        self._small = small
        self._random: dict[str, Any] = {
            "generator": torch.Generator().manual_seed(0),
            "device": "cpu",
            "dtype": torch.float32,
        }

    def integer_matrix(
        self, rows: int, cols: int, scheme: Scheme, exponent: int = 0, keep: Tensor | None = None
    ) -> QuantizedTensor:
        """Elements of -1, 0 or 1, under scales of `2 ** exponent` or twice that.

        Any accumulator sums these exactly. Where `keep`, which broadcasts, is false they are 0.
        """
        packed = scheme.element == "e2m1"
        values = self._integers(-1, 2, rows, round_up(cols, 32 if packed else 16))
        values[:, cols:] = 0
        if keep is not None:
            values[:, :cols].masked_fill_(~keep, 0)
        if packed:
            codes = (2 * values.abs() + 8 * (values < 0)).to(torch.uint8)
            data = codes[:, 0::2] | codes[:, 1::2] << 4
        else:
            data = values.to(scheme.dtype)
        powers = self._integers(exponent, exponent + 2, *scheme.scale_shape(rows, cols))
        scales = (powers + 127 if scheme.kind == "mxfp8" else 2**powers).to(scheme.scale_dtype)
        scales = swizzle(scales) if scheme.swizzled else scales
        gain = powers.new_full((1,), 0.5) if scheme.kind == "nvfp4" else None
        return QuantizedTensor(data, scales, scheme, (rows, cols), gain)

    def _size(self, real: int, least: int = 256) -> int:
        return least + real % 128 if self._small and real != 1 else real

    def _shape(self, matrix: Tensor, least_cols: int = 256) -> tuple[int, int]:
        """The rows of a column-major matrix are a stride too, so they keep their remainder."""
        rows, cols = matrix.shape
        free = self._small and matrix.stride(1) == 1
        return ROWS if free else self._size(rows), self._size(cols, least_cols)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, **self._random)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, **self._random)

    def _gaussian(self, real: Tensor | None, shape: Sequence[int]) -> Any:
        return None if real is None else self._like(real, self._normal(*shape) + 0.5)

    def _filled(self, real: Tensor | None, value: float) -> Any:
        if real is None:
            return None
        return self._like(real, torch.full(real.shape, value, dtype=real.dtype, device="cpu"))

    def _bytes(self, real: Tensor, shape: Sequence[int]) -> Tensor:
        return self._like(real, self._integers(0, 256, *shape).to(torch.uint8).view(real.dtype))

    def _like(self, real: Tensor, values: Tensor) -> Tensor:
        """`values` with the dtype, the alignment and the kinds of strides of `real`."""
        strides, reach, real_reach = list(real.stride()), 1, 1
        for dim in sorted(range(real.dim()), key=real.stride):
            if self._small and (stride := strides[dim]) > 1:
                gap = 0 if stride == real_reach else 1 + (stride - reach - 1) % 16
                strides[dim] = reach + gap
            reach = max(reach, strides[dim] * values.shape[dim])
            real_reach = max(real_reach, real.stride(dim) * real.shape[dim])
        offset = real.data_ptr() % 16 // real.element_size()
        last = sum((size - 1) * step for size, step in zip(values.shape, strides, strict=True))
        memory = torch.empty(offset + last + 1, dtype=real.dtype, device="cpu")
        out = memory.as_strided(values.shape, strides, offset)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        out[distinct].copy_(values[distinct])
        return out
