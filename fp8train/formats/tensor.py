"""Quantized matrices: `QuantizedTensor` for GEMMs and `CompactTensor` for files.

The layout is the type. GEMMs take only the first and files only the second;
`fp8train.kernels.layout` converts between them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8train.formats.elements import decode
from fp8train.formats.scheme import Scheme
from fp8train.formats.swizzle import swizzled_size, unswizzle


@dataclass(eq=False)
class QuantizedTensor:
    """A quantized matrix, laid out as a GEMM reads it. `fp8train.quantize` makes one.

    Attributes:
        data: The elements, row-major, with each row padded to a multiple of 16 bytes. FP4 is
            packed two to a byte, the even element in the low nibble.
        scales: The factors that dequantize `data`: flat swizzled tiles for MXFP8 and NVFP4, and
            otherwise fp32 in the shape of `compact_scales()`.
        scheme: The element type, and which elements share a scale.
        shape: The logical `(rows, cols)`, without padding.
        global_gain: For NVFP4, one fp32 `[1]` by which all values are further divided; else None.
        columnwise: The transposed matrix, quantized from the same high-precision values, or None.

    Example:
        >>> import torch
        >>> from fp8train import quantize
        >>> q = quantize(torch.ones(4, 40), "mxfp8")
        >>> q.shape, q.data.shape, q.compact_scales().shape
        ((4, 40), torch.Size([4, 48]), torch.Size([4, 2]))
        >>> torch.equal(q.dequantize(), torch.ones(4, 40))
        True
    """

    data: Tensor
    scales: Tensor
    scheme: Scheme
    shape: tuple[int, int]
    global_gain: Tensor | None = None
    columnwise: "QuantizedTensor | None" = None

    @property
    def global_scale(self) -> Tensor | None:
        """The reciprocal of `global_gain`: NVFP4's fp32 `[1]` dequantizing factor, or None."""
        return None if self.global_gain is None else self.global_gain.reciprocal()

    def compact_scales(self) -> Tensor:
        """The scales, row-major and unpadded.

        Returns:
            By scheme, with divisions rounded up: fp32 `[1]` per tensor, `[rows, 1]` per row, or
            `[rows / block_rows, cols / 128]` per block; E8M0 as uint8 `[rows, cols / 32]` for
            MXFP8; E4M3 `[rows, cols / 16]` for NVFP4.
        """
        if self.scheme.swizzled:
            return unswizzle(self.scales, *self.scheme.scale_shape(*self.shape))
        return self.scales.contiguous()

    def dequantize(self) -> Tensor:
        """The values as fp32 `[rows, cols]`. A Hadamard rotation is not undone."""
        return _dequantize(self, self.compact_scales())

    def check(self, name: str) -> None:
        """Check the dtypes, shapes and devices of the fields against `scheme` and `shape`.

        Args:
            name: What the error calls this tensor.

        Raises:
            ValueError: A field does not agree.
        """
        scale_shape = self.scheme.scale_shape(*self.shape)
        if self.scheme.swizzled:
            scale_shape = (swizzled_size(*scale_shape),)
        _check(self, name, self.scheme.padded_row_bytes(self.shape[1]), scale_shape)


@dataclass(eq=False)
class CompactTensor:
    """A quantized matrix as files hold it: data and scales both row-major and unpadded."""

    data: Tensor
    scales: Tensor
    scheme: Scheme
    shape: tuple[int, int]
    global_gain: Tensor | None = None
    columnwise: "CompactTensor | None" = None

    def dequantize(self) -> Tensor:
        """The values in fp32."""
        return _dequantize(self, self.scales)

    def check(self, name: str) -> None:
        """Raise unless the fields agree with the scheme and the shape."""
        scheme = self.scheme
        _check(self, name, scheme.row_bytes(self.shape[1]), scheme.scale_shape(*self.shape))


def block_scaled_values(q: QuantizedTensor | CompactTensor, compact_scales: Tensor) -> Tensor:
    """Elements times their block scales, in fp32, before any global factor."""
    scheme, (rows, cols) = q.scheme, q.shape
    values = decode(q.data[:, : scheme.row_bytes(cols)], scheme.element)[:, :cols]
    scales = compact_scales
    if scheme.swizzled:
        scales = decode(scales, "e8m0" if scheme.kind == "mxfp8" else "e4m3")
    elif scheme.block_rows > 1:
        scales = scales.repeat_interleave(scheme.block_rows, dim=0)[:rows]
    block = scheme.block_cols
    if block and cols % block == 0:
        return (values.reshape(rows, cols // block, block) * scales[:, :, None]).view(rows, cols)
    if block:
        scales = scales.repeat_interleave(block, dim=1)[:, :cols]
    return values * scales


def _dequantize(q: QuantizedTensor | CompactTensor, compact_scales: Tensor) -> Tensor:
    values = block_scaled_values(q, compact_scales)
    return values if q.global_gain is None else values / q.global_gain


def _check(
    q: QuantizedTensor | CompactTensor, name: str, row_bytes: int, scale_shape: tuple[int, ...]
) -> None:
    scheme = q.scheme
    expected: list[tuple[str, Tensor | None, torch.dtype, tuple[int, ...]]] = [
        ("data", q.data, scheme.dtype, (q.shape[0], row_bytes)),
        ("scales", q.scales, scheme.scale_dtype, scale_shape),
    ]
    if scheme.kind == "nvfp4":
        expected.append(("global scale", q.global_gain, torch.float32, (1,)))
    for part, tensor, dtype, shape in expected:
        if tensor is None or tensor.dtype != dtype or tensor.shape != shape:
            got = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise ValueError(
                f"{name}: a {type(q).__name__} of shape {list(q.shape)} in the {scheme.kind} "
                f"scheme needs {part} of {dtype} {list(shape)}, got {got}"
            )
        if tensor.device != q.data.device:
            raise ValueError(f"{name}: data is on {q.data.device} but {part} on {tensor.device}")
