"""Moving scales, and whole quantized matrices, between the GEMM's layout and the compact one."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from fp8train.formats import CompactTensor, QuantizedTensor
from fp8train.formats.elements import E4M3
from fp8train.formats.swizzle import swizzled_size
from fp8train.kernels import backends, dispatch, ops
from fp8train.kernels.interface import allocate

_SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu, E4M3)


@overload
def swizzle_scales(scales: Tensor, *, backend: str = "auto") -> Tensor: ...
@overload
def swizzle_scales(scales: Sequence[Tensor], *, backend: str = "auto") -> list[Tensor]: ...
def swizzle_scales(scales: Any, *, backend: str = "auto") -> Any:
    """Lay block scales out in the flat, zero-padded 128×4 tiles that tensor cores read.

    Args:
        scales: `[R, C]` in uint8, E8M0 or E4M3; or a list of such, which takes one launch.
        backend: "auto", "triton", "cublas" or "reference".

    Returns:
        `[ceil(R / 128) * ceil(C / 4) * 512]` in the same dtype; a list for a list.

    Raises:
        TypeError: An item is not a tensor of those dtypes.
        ValueError: A tensor is not 2-D, the devices differ, or the backend is unknown.

    Example:
        >>> import torch
        >>> from fp8train.kernels import swizzle_scales
        >>> swizzle_scales(torch.ones(130, 3, dtype=torch.uint8)).shape
        torch.Size([1024])
    """
    tensors, names = _tensors("scales", scales, dims=2)
    backend = backends.check_name(backend)
    out = backends.resolve(backend, tensors[0].device).swizzle(tensors) if names else []
    return out[0] if isinstance(scales, Tensor) else out


@overload
def unswizzle_scales(flat: Tensor, rows: int, cols: int, *, backend: str = "auto") -> Tensor: ...
@overload
def unswizzle_scales(
    flat: Sequence[Tensor], rows: Sequence[int], cols: Sequence[int], *, backend: str = "auto"
) -> list[Tensor]: ...
def unswizzle_scales(flat: Any, rows: Any, cols: Any, *, backend: str = "auto") -> Any:
    """Undo `swizzle_scales`, and drop the padding.

    Args:
        flat: 1-D tiles in uint8, E8M0 or E4M3; or a list of such, which takes one launch.
        rows: The rows of the scale matrix, not of the matrix that it scales; a list for a list.
        cols: Its columns, likewise.
        backend: "auto", "triton", "cublas" or "reference".

    Returns:
        Contiguous `[rows, cols]` in the same dtype; a list for a list.

    Raises:
        TypeError: An item is not a tensor of those dtypes.
        ValueError: A tensor's size does not fit its `rows` and `cols`, the lists differ in length,
            the devices differ, or the backend is unknown.

    Example:
        >>> import torch
        >>> from fp8train.kernels import swizzle_scales, unswizzle_scales
        >>> scales = torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.uint8)
        >>> unswizzle_scales(swizzle_scales(scales), 2, 3).tolist()
        [[1, 2, 3], [4, 5, 6]]
    """
    tensors, names = _tensors("flat", flat, dims=1)
    if isinstance(flat, Tensor):
        rows, cols = [rows], [cols]
    for label, sizes in (("rows", rows), ("cols", cols)):
        if not isinstance(sizes, Sequence) or len(sizes) != len(tensors):
            raise ValueError(
                f"{label} must be a list with one entry for each of the {len(tensors)} tensors "
                f"in flat, got {sizes!r}"
            )
    shapes = list(zip(rows, cols, strict=True))
    for name, tensor, shape in zip(names, tensors, shapes, strict=True):
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise ValueError(f"{name}: rows and cols must be integers of 0 or more, got {shape}")
        if tensor.numel() != swizzled_size(*shape):
            raise ValueError(
                f"{name}: {shape[0]}×{shape[1]} scales take {swizzled_size(*shape)} swizzled "
                f"bytes, got {tensor.numel()}"
            )
    backend = backends.check_name(backend)
    out = backends.resolve(backend, tensors[0].device).unswizzle(tensors, shapes) if names else []
    return out[0] if isinstance(flat, Tensor) else out


def _tensors(label: str, value: Any, dims: int) -> tuple[list[Tensor], list[str]]:
    """One tensor or a list of them, checked, with the names that errors call them by."""
    if isinstance(value, list | tuple):
        tensors, names = list(value), [f"{label}[{i}]" for i in range(len(value))]
    else:
        tensors, names = [value], [label]
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor) or tensor.dtype not in _SCALE_DTYPES:
            got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            choices = " or ".join(map(str, _SCALE_DTYPES))
            raise TypeError(f"{name} must be a tensor of {choices}, got {got}")
        if tensor.dim() != dims:
            raise ValueError(f"{name} must be {dims}-D, got shape {list(tensor.shape)}")
        if tensor.device != tensors[0].device:
            raise ValueError(f"{name} is on {tensor.device} but {names[0]} on {tensors[0].device}")
    return tensors, names


def to_compact(tensors: Sequence[QuantizedTensor], backend: str = "auto") -> list[CompactTensor]:
    """Drop the padding and unswizzle, with one launch for all tensors and both directions."""
    swizzled = [q for q in _directions(tensors, QuantizedTensor) if q.scheme.swizzled]
    shapes = [q.scheme.scale_shape(*q.shape) for q in swizzled]
    rows, cols = [shape[0] for shape in shapes], [shape[1] for shape in shapes]
    scales = iter(unswizzle_scales([q.scales for q in swizzled], rows, cols, backend=backend))

    def compact(q: QuantizedTensor) -> CompactTensor:
        data = q.data[:, : q.scheme.row_bytes(q.shape[1])].contiguous()
        own = next(scales) if q.scheme.swizzled else q.scales.contiguous()
        return CompactTensor(data, own, q.scheme, q.shape, q.global_gain)

    return _map_directions(compact, tensors)


def from_compact(tensors: Sequence[CompactTensor], backend: str = "auto") -> list[QuantizedTensor]:
    """Pad and swizzle into fresh memory, with one launch for all tensors and both directions."""
    swizzled = [c.scales for c in _directions(tensors, CompactTensor) if c.scheme.swizzled]
    scales = iter(swizzle_scales(swizzled, backend=backend))

    def expand(c: CompactTensor) -> QuantizedTensor:
        q = allocate(c.scheme, *c.shape, c.data)
        data, width = q.data.view(torch.uint8), c.data.shape[1]
        data[:, :width] = c.data.view(torch.uint8)
        data[:, width:] = 0
        q.scales = next(scales) if c.scheme.swizzled else q.scales.copy_(c.scales)
        q.global_gain = None if c.global_gain is None else c.global_gain.clone()
        return q

    return _map_directions(expand, tensors)


def transpose(q: QuantizedTensor, backend: str = "auto") -> QuantizedTensor:
    """The transpose of a matrix with one scale or square blocks, without requantizing."""
    scheme, (rows, cols) = q.scheme, q.shape
    if not scheme.transposable:
        raise ValueError(f"{scheme} has blocks along rows only, so it cannot be transposed")
    if scheme.element != "e2m1":
        # A tracer cannot follow a Triton launch, so use the reference backend under one.
        name = "reference" if dispatch.is_traced(q.data) else backend
        out = allocate(scheme, cols, rows, q.data)
        out.data = ops.backend_for(name, q.data).transpose(q.data, cols)
        out.scales.copy_(q.scales.t())
        return out
    codes = torch.stack([q.data & 15, q.data >> 4], dim=2).flatten(1)[:, :cols].t()
    codes = torch.nn.functional.pad(codes, (0, -rows % 32))
    data = (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()
    squares = q.compact_scales().view(torch.uint8)[:: scheme.block_rows].t()
    scales = swizzle_scales(squares.repeat_interleave(scheme.block_rows, 0)[:cols], backend=backend)
    return QuantizedTensor(data, scales.view(E4M3), scheme, (cols, rows), q.global_gain)


def _directions(tensors: Sequence[Any], kind: type) -> list[Any]:
    """Check the tensors, and list each one followed by its `columnwise` copy, if it has one."""
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, kind):
            raise TypeError(
                f"tensor {index} must be a {kind.__name__}, got {type(tensor).__name__}"
            )
    found = [t for tensor in tensors for t in (tensor, tensor.columnwise) if t is not None]
    for index, tensor in enumerate(found):
        tensor.check(f"tensor {index}")
    return found


def _map_directions(convert: Callable[[Any], Any], tensors: Sequence[Any]) -> list[Any]:
    """Apply `convert` in the order of `_directions`."""
    out = []
    for tensor in tensors:
        out.append(convert(tensor))
        if tensor.columnwise is not None:
            out[-1].columnwise = convert(tensor.columnwise)
    return out
