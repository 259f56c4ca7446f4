"""Which tensors make up a parameter's state.

That follows from the parameter's whole shape, so that the state shards as the parameter does and
loads on any number of ranks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8train.dtensors import is_dtensor
from fp8train.formats.scheme import ceil_div
from fp8train.kernels.adamw_tensors import GROUP, Positions

# Smaller parameters keep fp32 state. So do narrower ones, whose scales would outweigh their codes.
LEAST_MATRIX, LEAST_VECTOR, LEAST_WIDTH = 4096, 2**16, 16

# Saved states hold these names.
MOMENTS = ("exp_avg", "exp_avg_sq")
CODES = ("exp_avg_codes", "exp_avg_sq_codes", "exp_avg_exponents", "exp_avg_sq_spans")
WEIGHT_PARTS = ("correction", "checksums", "master")


class Part(NamedTuple):
    """One tensor of the state."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]


class Layout(NamedTuple):
    parts: dict[str, Part]  # all but `step`
    cols: int  # of this rank's shard, as a matrix
    positions: Positions
    obstacle: str | None  # why a parameter that is large enough for codes has none

    @property
    def coded(self) -> bool:
        return CODES[0] in self.parts


def row_dims(shape: Sequence[int]) -> int:
    """How many leading dimensions count rows. The others are the fewest that fill a group."""
    filling = (dims for dims in range(1, len(shape)) if math.prod(shape[dims:]) >= GROUP)
    return max(filling, default=int(len(shape) > 1))


def is_worth_coding(shape: Sequence[int], dtype: torch.dtype) -> bool:
    least = LEAST_MATRIX if len(shape) > 1 else LEAST_VECTOR
    wide = math.prod(shape[row_dims(shape) :]) >= LEAST_WIDTH
    return dtype != torch.float64 and math.prod(shape) >= least and wide


def parts_of(
    shape: Sequence[int], local: Sequence[int], dtype: torch.dtype, coded: bool, correction: bool
) -> dict[str, Part]:
    dims = row_dims(shape)

    def elements(dtype: torch.dtype) -> Part:
        return Part(dtype, tuple(shape), tuple(local))

    def groups(dtype: torch.dtype) -> Part:
        whole, own = ((*s[:dims], ceil_div(math.prod(s[dims:]), GROUP)) for s in (shape, local))
        return Part(dtype, whole, own)

    if coded:
        kinds = (elements(torch.uint8),) * 2 + (groups(torch.uint8), groups(torch.int32))
        parts = dict(zip(CODES, kinds, strict=True))
    else:
        parts = dict.fromkeys(MOMENTS, elements(torch.promote_types(dtype, torch.float32)))
    if coded and dtype == torch.bfloat16:
        if correction:
            parts |= {"correction": elements(torch.int8), "checksums": groups(torch.int32)}
    elif dtype.itemsize == 2:
        parts["master"] = elements(torch.float32)
    return parts


def layout_of(parameter: Tensor, correction: bool) -> Layout:
    shape = local = tuple(parameter.shape)
    offsets = (0,) * len(shape)
    if is_dtensor(parameter):
        local, offsets = _shard_of(parameter)
    obstacle, coded = None, is_worth_coding(shape, parameter.dtype)
    if coded and (obstacle := _obstacle(parameter)):
        coded = False
    parts = parts_of(shape, local, parameter.dtype, coded, correction)
    if not coded:
        return Layout(parts, math.prod(local), Positions(0, 0, 1, 0), obstacle)
    dims = row_dims(shape)
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    origin = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
    # Rows follow each other, up to the end of the innermost dimension that is sharded.
    inner = max((dim for dim in range(dims) if local[dim] != shape[dim]), default=0)
    period, leap = math.prod(local[inner:dims]), (shape[inner] - local[inner]) * strides[inner]
    row_step = math.prod(shape[dims:])
    positions = Positions(origin % 2**32, row_step % 2**32, max(period, 1), leap % 2**32)
    return Layout(parts, math.prod(local[dims:]), positions, None)


def _shard_of(parameter: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = parameter.device_mesh, parameter.placements
    _, offsets = compute_local_shape_and_global_offset(parameter.shape, mesh, placements)
    # A rank outside the mesh has no offsets, and an empty shard.
    local = tuple(parameter._local_tensor.shape)
    return local, offsets or (0,) * len(local)


def _obstacle(parameter: Any) -> str | None:
    if getattr(parameter, "_fsdp_flattened", False):
        return "FSDP1 cuts them at any element; use fully_shard"
    if not is_dtensor(parameter):
        return None
    shape, dims, pieces = parameter.shape, row_dims(parameter.shape), 1
    split = f"their shards would split groups of {GROUP}"
    for ranks, placement in zip(parameter.device_mesh.shape, parameter.placements, strict=True):
        if (dim := getattr(placement, "dim", -1)) > dims or dim == dims == 0:
            return split
        if dim == dims:
            pieces *= ranks * getattr(placement, "split_factor", 1)
    uneven = shape[dims] % pieces or math.prod(shape[dims:]) % (pieces * GROUP)
    return split if pieces > 1 and uneven else None
