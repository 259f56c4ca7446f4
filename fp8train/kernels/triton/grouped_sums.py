"""The sum of each group's rows, in a fixed order.

One launch sums each run of 128 rows, so its work is spread evenly whatever the routing. A second
adds the runs of each group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.grouped import Groups
from fp8train.formats.scheme import ceil_div
from fp8train.kernels.triton.gather import GROUP_ROWS, gather_arguments, read_tile
from fp8train.kernels.triton.guard import SUM_COLS, add_partial_sums
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.memory import in_fixed_layout, store_column_sums

COLS, WARPS = tl.constexpr(128), 8


@triton.jit
def run_sums(
    x: tl.tensor, cols: tl.tensor, gather: tl.tuple, factors: tl.tensor, sums: tl.tensor
) -> None:
    """`factors` has one value for each padded row."""
    strips = tl.cdiv(cols, COLS)
    run = tl.program_id(0) // strips
    c = tl.program_id(0) % strips * COLS + tl.arange(0, COLS)
    r = run * GROUP_ROWS + tl.arange(0, GROUP_ROWS)
    tile = read_tile((x, cols, 1, (run + 1) * GROUP_ROWS, cols), gather, r, c)
    if factors is not None:
        tile *= tl.load(factors + r)[:, None]
    store_column_sums(sums, tile, run, c, cols)


@triton.jit
def group_sums(sums: tl.tensor, cols: tl.tensor, starts: tl.tensor, out: tl.tensor) -> None:
    strips = tl.cdiv(cols, SUM_COLS)
    group = tl.program_id(0) // strips
    c = tl.program_id(0) % strips * SUM_COLS + tl.arange(0, SUM_COLS)
    first, last = tl.load(starts + group) // GROUP_ROWS, tl.load(starts + group + 1) // GROUP_ROWS
    total = add_partial_sums(sums + first.to(tl.int64) * cols, last - first, c, cols)
    tl.store(out + group.to(tl.int64) * cols + c, total, c < cols)


def sum_groups(x: Tensor, groups: Groups, factors: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    x, runs, cols = in_fixed_layout(x), groups.rows // GROUP_ROWS.value, x.shape[1]
    sums = x.new_empty((runs, cols), dtype=torch.float32)
    out = x.new_empty((groups.number, cols), dtype=out_dtype)
    factors = None if factors is None else factors.contiguous()
    arguments = (x, cols, gather_arguments(groups, None), factors, sums)
    # Told no budget, Triton 3.6's ptxas spills to make room for an eighth program.
    launch(run_sums, (runs * ceil_div(cols, COLS.value),), x, arguments, WARPS, 0, 128)
    grid = (groups.number * ceil_div(cols, SUM_COLS.value),)
    launch(group_sums, grid, x, (sums, cols, groups.starts, out))
    return out
