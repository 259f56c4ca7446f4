"""Grouped products, on the dense GEMMs' kernels and `gemm_outer`."""

import torch
from torch import Tensor

from fp8train.formats.grouped import GroupedTensor
from fp8train.kernels.choice import Choice, choose_grouped, describe_grouped
from fp8train.kernels.interface import Epilogue, GroupedEpilogue
from fp8train.kernels.triton.gemms import Grouping, multiply
from fp8train.kernels.triton.placing import clear_unwritten, gather_and_sum
from fp8train.kernels.triton.runtime import target_of


def grouped_choice(
    a: GroupedTensor, b: GroupedTensor, promote_every: int, result: GroupedEpilogue | torch.dtype
) -> Choice:
    """The choice for the arguments of `grouped_matmul` or of `grouped_outer`."""
    if isinstance(result, torch.dtype):
        cols, out_dtype = b.shape[0], result
    else:
        cols, out_dtype = result.cols, result.out_dtype
    fields = describe_grouped(a, b, promote_every, cols, out_dtype)
    return choose_grouped(fields, a.across, b.across, target_of(a.data))


def grouped_matmul(
    a: GroupedTensor,
    b: GroupedTensor,
    promote_every: int,
    epilogue: GroupedEpilogue,
    choice: Choice | None = None,
) -> Tensor:
    choice = choice or grouped_choice(a, b, promote_every, epilogue)
    cols, bias, out_dtype, places, targets, factors = epilogue
    (starts, owners, _), number, rows = a.groups, a.groups.number, a.shape[0]
    # From one group's matrix to the next. FP4 has two elements in a byte, unless it is decoded.
    down, across = (0, b.shape[1] // number) if b.across else (b.shape[0] // number, 0)
    across //= 2 if choice.family == "nvfp4" else 1
    groups: tuple[Tensor | int, ...] = (starts, owners, down, across)
    form = "rows"
    if places is not None and places.shape[1] == 1 and factors is None and targets is not None:
        # There is nothing to sum, so the GEMM stores each row where it belongs.
        rows, groups, form = places.shape[0], (*groups, targets.contiguous()), "scattered"
    out = a.data.new_empty(rows, cols, dtype=out_dtype)
    multiply(a, b, choice, Epilogue(bias, out_dtype=out_dtype), Grouping(out, groups, number, form))
    if places is not None and form == "rows":
        return gather_and_sum(out, places, factors)
    clear_unwritten(out, places, starts)
    return out


def grouped_outer(
    a: GroupedTensor,
    b: GroupedTensor,
    promote_every: int,
    out_dtype: torch.dtype,
    choice: Choice | None = None,
) -> Tensor:
    choice = choice or grouped_choice(a, b, promote_every, out_dtype)
    number = a.groups.number
    out = a.data.new_empty(number, a.shape[0], b.shape[0], dtype=out_dtype)
    grouping = Grouping(out, (a.groups.starts,), number, "outer")
    return multiply(a, b, choice, Epilogue(out_dtype=out_dtype), grouping)
