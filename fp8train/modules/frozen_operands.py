"""The transposes of frozen stacked weights, which backward makes from their codes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.grouped import GroupedTensor
from fp8train.formats.scheme import ceil_div
from fp8train.kernels import grouped_layout
from fp8train.kernels.grouped_ops import from_tensors
from fp8train.modules.operands import Matrix, Saved, transpose

# Dequantizing takes several fp32 temporaries, so a stack goes through in this many runs.
_RUNS = 8


class TransposedGroups(NamedTuple):
    """The codes are transposed, so nothing is rounded twice."""

    scheme: Scheme
    cols: int
    backend: str

    def restore(self, saved: Saved, after: Tensor) -> Matrix:
        q, per_group = (
            from_tensors(saved, self.scheme, self.cols, False),
            self.scheme.kind == "tensor",
        )
        # The stack transposes as one matrix, while the scales of whole groups stay as they are.
        one = QuantizedTensor(q.data, q.scales[:1] if per_group else q.scales, q.scheme, q.shape)
        out = transpose(one, self.backend, after)
        scales = q.scales if per_group else out.scales
        return GroupedTensor(
            out.data, scales, q.scheme, out.shape, q.global_gain, groups=q.groups, across=True
        )


class DequantizedGroups(NamedTuple):
    """The blocks lie along rows only, so the backward GEMM stays in high precision."""

    scheme: Scheme
    shape: tuple[int, int]
    dtype: torch.dtype

    def restore(self, saved: Saved, after: Tensor) -> Matrix:
        arguments = (self.scheme.key, *self.shape, self.dtype, after)
        return torch.ops.fp8train.dequantized_groups(list(saved), *arguments).mT


@torch.library.custom_op("fp8train::dequantized_groups", mutates_args=())
def _dequantized(
    tensors: Sequence[Tensor | None],
    scheme: str,
    rows: int,
    cols: int,
    dtype: torch.dtype,
    after: Tensor,
) -> Tensor:
    """`[groups, rows, cols]`. As an operator that takes `after`, compilers keep it in backward."""
    q = from_tensors(tensors, Scheme.from_key(scheme), cols, False)
    number = q.groups.number
    out, step = q.data.new_empty((number, rows, cols), dtype=dtype), ceil_div(number, _RUNS)
    for start in range(0, number, step):
        run = grouped_layout.members(q, start, min(start + step, number))
        values = run.dequantize().unflatten(0, (run.groups.number, q.shape[0] // number))
        out[start : start + step] = values[:, :rows]
    return out


@_dequantized.register_fake
def _(tensors: Any, scheme: str, rows: int, cols: int, dtype: torch.dtype, after: Tensor) -> Tensor:
    q = from_tensors(tensors, Scheme.from_key(scheme), cols, False)
    return q.data.new_empty((q.groups.number, rows, cols), dtype=dtype)
