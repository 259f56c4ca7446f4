"""Several matrices in one, as the experts of a layer need them.

The rows of each group are padded with zeros to a multiple of 128. So no block of scales and no
tile of a kernel holds rows of two groups, and each group is quantized as if it were alone.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8train.formats.elements import decode
from fp8train.formats.scheme import Scheme, round_up
from fp8train.formats.tensor import QuantizedTensor, block_scaled_values

GROUP_ROWS = 128


class Groups(NamedTuple):
    """A padded matrix, by the rows that it takes from another. All three are contiguous int32.

    The matrix may go on past its last group. That tail is padding, and counts as the last group's.
    """

    starts: Tensor  # [groups + 1]: each group's first row, and the end of the last
    owners: Tensor  # [rows / 128]: the group of each run of 128 rows
    sources: Tensor  # [rows]: the row of the other matrix, or -1 for padding

    @property
    def number(self) -> int:
        return self.starts.shape[0] - 1

    @property
    def rows(self) -> int:
        return self.sources.shape[0]


@dataclass(eq=False, kw_only=True)
class GroupedTensor(QuantizedTensor):
    """A quantized padded matrix or, with `across`, its transpose.

    It is laid out as any matrix of its `shape`, except for the scales that would span groups:

    - "tensor" scales, and NVFP4's `global_gain`, are `[groups]`;
    - "row" scales of a matrix whose groups lie `across` are `[groups, rows]`.
    """

    groups: Groups
    across: bool  # the groups lie side by side, and not one below the other

    def spanning_scales(self) -> Tensor | None:
        """The factors that no block holds, as `[rows, 1]`, or as `[rows or 1, runs]` if `across`.

        A run is 128 columns. NVFP4's factors are the reciprocals of its global gains.
        """
        kind, owners = self.scheme.kind, self.groups.owners
        if kind == "row":
            return self.scales.index_select(0, owners).t() if self.across else self.scales
        per_group = self.scales if kind == "tensor" else self.global_scale
        if per_group is None:
            return None
        runs = per_group.index_select(0, owners)
        return runs[None] if self.across else runs.repeat_interleave(GROUP_ROWS)[:, None]

    def summed_values(self) -> Tensor:
        """The fp32 values that a GEMM sums: all but for `spanning_scales`."""
        if self.scheme.block_cols:
            return block_scaled_values(self, self.compact_scales())
        return decode(self.data, self.scheme.element)[:, : self.shape[1]]

    def dequantize(self) -> Tensor:
        values, scales = self.summed_values(), self.spanning_scales()
        if scales is None:
            return values
        return values * (scales.repeat_interleave(GROUP_ROWS, dim=1) if self.across else scales)


def group_scale_shape(scheme: Scheme, rows: int, number: int, across: bool) -> list[int] | None:
    """The shape of a `GroupedTensor`'s scales; None if it is that of any matrix."""
    if scheme.kind == "tensor":
        return [number]
    return [number, rows] if scheme.kind == "row" and across else None


def even_groups(number: int, height: int, device: torch.device) -> Groups:
    """For `number` matrices of `height` rows, one below the other."""
    padded = round_up(height, GROUP_ROWS)
    index = torch.arange(number + 1, dtype=torch.int32, device=device)
    within = torch.arange(padded, dtype=torch.int32, device=device)
    sources = torch.where(within < height, index[:-1, None] * height + within, -1)
    owners = index[:-1, None].expand(number, padded // GROUP_ROWS).flatten().contiguous()
    return Groups(index * padded, owners, sources.flatten())


def gather_rows(x: Tensor, sources: Tensor) -> Tensor:
    """`x[sources]`, with zeros where a source is -1."""
    rows = x.index_select(0, sources.clamp(min=0).flatten()).view(*sources.shape, x.shape[1])
    return rows.masked_fill_(sources[..., None] < 0, 0)
