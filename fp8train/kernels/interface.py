"""What a backend implements, and the values that cross that boundary."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.grouped import GroupedTensor, Groups, group_scale_shape
from fp8train.formats.scheme import round_up
from fp8train.formats.swizzle import swizzled_size
from fp8train.kernels.adamw_tensors import AdamWTensors
from fp8train.pickling import pickled_as


class Delayed(NamedTuple):
    """Frozen gains for one cast, one lane per tensor-wide gain.

    Lane 0 serves the rowwise copy. The columnwise copy uses the last lane, which is a lane of its
    own only when that copy is rotated and so has another amax.
    """

    gain: Tensor  # 0 means no history
    pending: Tensor | None  # max-accumulates the finite amax
    window: float  # recast unless amax * gain is in [largest / window, largest]; 0 turns that off


class Producer(NamedTuple):
    """An elementwise function that a cast applies to `x` as it reads it, in fp32.

    "norm":    `(x - mean) * rstd * weight + bias`, from `(mean, rstd, weight, bias)`, where all
               but `rstd` may be None
    "swiglu":  `silu(x) * up`, from `(up,)`
    "expert":  `silu(x) * up * factors[:, None]`, from `(up, factors)`, for a grouped cast. Without
               `up` it starts from `x` itself. `factors`, contiguous fp32, may be None too
    """

    kind: str
    tensors: tuple[Tensor | None, ...]


class Cast(NamedTuple):
    rowwise: QuantizedTensor | None
    columnwise: QuantizedTensor | None  # the quantized transpose
    column_sum: Tensor | None  # of an output gradient, this is the bias gradient


class Epilogue(NamedTuple):
    """What follows a GEMM's scaled product, in this order."""

    bias: Tensor | None = None
    amax_out: Tensor | None = None
    scale_result: Tensor | None = None
    out_dtype: torch.dtype = torch.bfloat16
    leading: Sequence[int] | None = None  # the sizes that the output has in place of its rows


class GroupedCast(NamedTuple):
    rowwise: GroupedTensor | None
    columnwise: GroupedTensor | None  # the quantized transpose, whose groups lie across
    amax: Tensor | None  # shaped as the frozen gains, if there were any; 0 in an unused lane


class GroupedEpilogue(NamedTuple):
    """What follows the scaled product of a padded matrix and each group's weight, in this order."""

    cols: int  # the product's, without the padding of the weights
    bias: Tensor | None  # [groups, cols]
    out_dtype: torch.dtype
    # With `places`, int32 `[n, k]`, the output has `n` rows. Each is the fp32 sum, in order, of the
    # product's rows `places[i]`, times their `factors`. A place of -1 adds nothing.
    places: Tensor | None = None
    targets: Tensor | None = None  # the inverse: for each row of the product its `i`, or -1
    factors: Tensor | None = None  # fp32, one for each row of the product


@pickled_as("Slot")
@dataclass(eq=False)
class Slot:
    """The delayed-scaling state of one operand. Every tensor is fp32, with one row per lane."""

    gain: Tensor
    pending: Tensor  # the amax since the last update; 0 if nothing was seen
    history: Tensor  # [lanes, length], newest first
    target: float  # what the gain maps the chosen amax to
    rule: str | Callable[[Tensor], Tensor]  # picks that amax from one lane's history


class Backend(Protocol):
    """Arguments are validated, not empty and on one device by the time they get here."""

    def cast(
        self,
        x: Tensor,
        rowwise: Scheme | None,
        columnwise: Scheme | None,
        delayed: Delayed | None,
        counter: Tensor | None,
        column_sum: torch.dtype | None,
        producer: Producer | None,
    ) -> Cast:
        """Quantize `as_matrix(x)`, its transpose, or both. The schemes are of one kind.

        Without `delayed`, tensor-wide gains come from `x` itself. `counter`, one int64, keys
        stochastic rounding. `column_sum` asks for the sums of the columns, taken in fp32 and
        rounded to that dtype. Only the "tensor" kind takes a `producer`.
        """

    def matmul(
        self, a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
    ) -> Tensor:
        """`a @ b.T`, contiguous. With tensor or row scales, `data` may have any strides.

        At most `promote_every` terms, a multiple of 128, meet in a short accumulator before they
        are added in fp32; 0 sets no limit. Under block scales it is never more than 128.
        """

    def transpose(self, data: Tensor, cols: int) -> Tensor:
        """The transpose of the first `cols` columns of FP8 `data`, its rows padded with zeros."""

    def swizzle(self, scales: Sequence[Tensor]) -> list[Tensor]: ...

    def unswizzle(
        self, flats: Sequence[Tensor], shapes: Sequence[tuple[int, int]]
    ) -> list[Tensor]: ...

    def update(self, slots: Sequence[Slot]) -> None:
        """Move each lane's pending amax, if any, into its history and derive its next gain."""

    def row_moments(self, x: Tensor, eps: float, center: bool) -> tuple[Tensor | None, Tensor]:
        """A norm's fp32 `(mean, rstd)` per row; without `center`, RMSNorm's `(None, rstd)`."""

    def norm_backward(
        self, grad: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A norm's gradient for `x`, and those for its weight and bias as fp32 `[2, cols]`."""

    def swiglu_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `silu(gate) * up` for `gate` and `up`."""

    def grouped_cast(
        self,
        x: Tensor,
        groups: Groups,
        rowwise: Scheme | None,
        columnwise: Scheme | None,
        delayed: Delayed | None,
        counter: Tensor | None,
        producer: Producer | None,
    ) -> GroupedCast:
        """`cast`, of the padded matrix that `groups` takes from the matrix `x`.

        Each group has its own tensor-wide gains and guard. The frozen gains are `[lanes, groups]`,
        with contiguous rows, and have two lanes if `columnwise` is rotated. Nothing is pending:
        the amaxes are returned. Every kind takes an "expert" `producer`.
        """

    def grouped_matmul(
        self, a: GroupedTensor, b: GroupedTensor, promote_every: int, epilogue: GroupedEpilogue
    ) -> Tensor:
        """Each group of rows of `a`, times the transpose of that group's matrix in `b`.

        The groups of `b` are of one size, and may lie across. The product's tail is zeros.
        """

    def grouped_outer(
        self, a: GroupedTensor, b: GroupedTensor, promote_every: int, out_dtype: torch.dtype
    ) -> Tensor:
        """`[groups, a's rows, b's rows]`: `a @ b.T` over each group's columns, if it has any.

        Both have the same groups, which lie across. An empty group gives zeros.
        """

    def sum_groups(
        self, x: Tensor, groups: Groups, factors: Tensor | None, out_dtype: torch.dtype
    ) -> Tensor:
        """`[groups, cols]`: the fp32 sum of each group's padded rows.

        `factors`, if any, has one for each padded row, where a producer has one for each of `x`.
        """

    def expert_backward(
        self, grad: Tensor, x: Tensor, gated: bool, factors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The gradients of an "expert" producer for `x`, and for `factors` (or ones) in fp32.

        If `gated`, the left half of `x` is the gate and the right half is `up`.
        """

    def adamw(self, parameters: Sequence[AdamWTensors], steps: Tensor, rates: Tensor) -> None:
        """One step, in place, of parameters of one `kind`.

        Each has an int64 in `steps`, and a row of `Rates` in the fp32 `rates`. Only the reference
        takes fp64 parameters, with fp64 rates.
        """


FUNCTIONS = tuple(name for name in vars(Backend) if not name.startswith("_"))


def as_matrix(x: Tensor) -> Tensor:
    """`x` without autograd history, and with its leading dimensions as rows.

    Backends do this themselves, since a view costs a layer more than a launch does.
    """
    x = x.detach() if x.requires_grad else x
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def with_leading(out: Tensor, leading: Sequence[int] | None) -> Tensor:
    """A fresh matrix with its rows split into `leading`, as a tensor that is no view."""
    if leading is None or len(leading) == 1:
        return out
    return torch.ops.aten._unsafe_view.default(out, [*leading, out.shape[1]])


def block_scale_stride(rows: int) -> int:
    """Block scales are column-major, so that TMA fetches those of one step along K as one row."""
    return round_up(rows, 4)


def allocate(scheme: Scheme, rows: int, cols: int, like: Tensor) -> QuantizedTensor:
    """An uninitialised `[rows, cols]` matrix, with the strides that every backend produces."""
    cols = scheme.logical_cols(cols)
    data = like.new_empty((rows, scheme.padded_row_bytes(cols)), dtype=scheme.dtype)
    shape = scheme.scale_shape(rows, cols)
    if scheme.swizzled:
        scales = like.new_empty((swizzled_size(*shape),), dtype=scheme.scale_dtype)
    elif scheme.kind == "block":
        scales = like.new_empty_strided(
            shape, (1, block_scale_stride(shape[0])), dtype=torch.float32
        )
    else:
        scales = like.new_empty(shape, dtype=torch.float32)
    gain = like.new_empty((1,), dtype=torch.float32) if scheme.kind == "nvfp4" else None
    return QuantizedTensor(data, scales, scheme, (rows, cols), gain)


def allocate_cast(
    x: Tensor, rowwise: Scheme | None, columnwise: Scheme | None, column_sum: torch.dtype | None
) -> Cast:
    """The uninitialised result of casting `x`. Per-tensor copies share one scale."""
    *leading, cols = x.shape
    rows = math.prod(leading)
    sums = x.new_empty(cols, dtype=column_sum) if column_sum else None
    scheme = rowwise or columnwise
    first = second = None
    if scheme is not None and scheme.kind == "tensor":
        # Spelled out, since every call of a per-tensor layer pays for this three times.
        dtype, scale = scheme.dtype, x.new_empty(1, dtype=torch.float32)
        if rowwise is not None:
            data = x.new_empty(rows, (cols + 15) // 16 * 16, dtype=dtype)
            first = QuantizedTensor(data, scale, rowwise, (rows, cols))
        if columnwise is not None:
            data = x.new_empty(cols, (rows + 15) // 16 * 16, dtype=dtype)
            second = QuantizedTensor(data, scale, columnwise, (cols, rows))
        return Cast(first, second, sums)
    first = None if rowwise is None else allocate(rowwise, rows, cols, x)
    second = None if columnwise is None else allocate(columnwise, cols, rows, x)
    return Cast(first, second, sums)


def allocate_grouped(
    x: Tensor,
    groups: Groups,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    delayed: Delayed | None,
) -> GroupedCast:
    """The result of a grouped cast: uninitialised, but for amaxes of 0."""
    copies: list[GroupedTensor | None] = []
    for scheme, across in ((rowwise, False), (columnwise, True)):
        if scheme is None:
            copies.append(None)
            continue
        rows, cols = (x.shape[1], groups.rows) if across else (groups.rows, x.shape[1])
        q = allocate(scheme, rows, cols, x)
        if (shape := group_scale_shape(scheme, rows, groups.number, across)) is not None:
            q.scales = q.scales.new_empty(shape)
        gain = None if q.global_gain is None else q.global_gain.new_empty(groups.number)
        copies.append(
            GroupedTensor(q.data, q.scales, scheme, q.shape, gain, groups=groups, across=across)
        )
    amax = None if delayed is None else x.new_zeros(delayed.gain.shape, dtype=torch.float32)
    return GroupedCast(copies[0], copies[1], amax)
