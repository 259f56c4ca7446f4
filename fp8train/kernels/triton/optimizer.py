"""AdamW for many parameters in one launch. Each byte of state is read once and written once.

A program takes consecutive groups of one parameter, a tile of them at a time.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.scheme import ceil_div
from fp8train.kernels import adamw_tensors
from fp8train.kernels.adamw_tensors import AdamWTensors
from fp8train.kernels.reference import optimizer as reference
from fp8train.kernels.triton import moments
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.noise import mix
from fp8train.kernels.triton.numerics import short_reciprocal, short_root
from fp8train.kernels.triton.runtime import address_table, reaching, row_of_program

GROUP, HALF = tl.constexpr(adamw_tensors.GROUP), tl.constexpr(adamw_tensors.GROUP // 2)
PROGRAM_GROUPS = tl.constexpr(128)
# A row of the table: the first program, nine addresses, the number of groups, and from `cols` on
# the other fields of `AdamWTensors`.
FIELDS = tl.constexpr(17)
REGISTERS = 128  # lets four programs share a processor
LEAST_SECOND = tl.constexpr(reference.LEAST_SECOND)


@triton.jit
def _pointer(field: tl.tensor, dtype: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """From which `RUN` elements at a time can be moved.

    `is_aligned` checks for 16 bytes. Given more, Triton moves 32 at once from sm_100 on.
    """
    alignment: tl.constexpr = min(RUN * dtype.primitive_bitwidth // 8, 16)
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(dtype)), alignment)


@triton.jit
def _halves(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A thread takes a run from each half of a group, so that few threads share its reductions."""
    return tl.join(left, right).reshape(left.shape[0], GROUP)


@triton.jit
def _load(tensor: tl.tensor, where: tl.tensor) -> tl.tensor:
    at, left, right = where
    return _halves(tl.load(tensor + at, left, other=0), tl.load(tensor + at + HALF, right, other=0))


@triton.jit
def _store(tensor: tl.tensor, values: tl.tensor, where: tl.tensor) -> None:
    at, left, right = where
    first, second = values.reshape(values.shape[0], HALF, 2).split()
    tl.store(tensor + at, first, left)
    tl.store(tensor + at + HALF, second, right)


@triton.jit(do_not_specialize=["count", "halvings", "steps", "rates", "like_weight", "like_grad"])
def adamw_step(
    table: tl.tensor,
    count: tl.tensor,
    halvings: tl.tensor,
    steps: tl.tensor,
    rates: tl.tensor,
    like_weight: tl.tensor,
    like_grad: tl.tensor,
    CODED: tl.constexpr,
    CORRECTED: tl.constexpr,
    MASTER: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`RUN` divides every width, and so many elements of any tensor are aligned."""
    index = row_of_program(table, count, halvings, FIELDS)
    entry = table + index * FIELDS
    stored_type: tl.constexpr = like_weight.dtype.element_ty
    moment_type: tl.constexpr = tl.uint8 if CODED else tl.float32
    weights = _pointer(entry + 1, stored_type, RUN)
    grads = _pointer(entry + 2, like_grad.dtype.element_ty, RUN)
    firsts, seconds = _pointer(entry + 3, moment_type, RUN), _pointer(entry + 4, moment_type, RUN)
    exponents, spans = _pointer(entry + 5, tl.uint8, 1), _pointer(entry + 6, tl.int32, 1)
    corrections, checksums = _pointer(entry + 7, tl.int8, RUN), _pointer(entry + 8, tl.int32, 1)
    masters = _pointer(entry + 9, tl.float32, RUN)
    groups, cols = tl.load(entry + 10).to(tl.int32), tl.load(entry + 11)
    key = mix(mix(tl.load(steps + index).to(tl.uint32)) + tl.load(entry + 12).to(tl.uint32))
    origin, row_step = tl.load(entry + 13).to(tl.uint32), tl.load(entry + 14).to(tl.uint32)
    period, leap = tl.load(entry + 15).to(tl.uint32), tl.load(entry + 16).to(tl.uint32)
    rates += index * 8
    beta1, first_share = tl.load(rates), tl.load(rates + 1)
    beta2, second_share = tl.load(rates + 2), tl.load(rates + 3)
    root_gain, eps = tl.load(rates + 4), tl.load(rates + 5)
    step_size, decay = tl.load(rates + 6), tl.load(rates + 7)

    across = tl.cdiv(cols, GROUP).to(tl.uint32)
    lacking = (-cols & (GROUP - 1)).to(tl.int32) // RUN * RUN  # in a row's last group
    lane = tl.arange(0, HALF)[None, :]
    run = lane // RUN * RUN  # shows the compiler that a run has one mask
    places = tl.arange(0, GROUP).to(tl.uint32)[None, :]
    factors = moments.odd_factors(places // 2 + places % 2 * HALF)  # as `_halves` orders them
    start = (tl.program_id(0) - tl.load(entry).to(tl.int32)) * PROGRAM_GROUPS
    for tile in range(start, tl.minimum(start + PROGRAM_GROUPS, groups), TILE):
        group = tile + tl.arange(0, TILE)
        exists = group < groups
        row = group.to(tl.uint32) // across
        column = group.to(tl.uint32) - row * across
        length = tl.where(exists, tl.where(column == across - 1, GROUP - lacking, GROUP), 0)
        at = (group.to(tl.int64) * GROUP - row.to(tl.int64) * lacking)[:, None] + lane
        where = at, run < length[:, None], run + HALF < length[:, None]

        grad, stored = _load(grads, where).to(tl.float32), _load(weights, where)
        first, second = _load(firsts, where), _load(seconds, where)
        if CODED:
            first = moments.decode_first(first, tl.load(exponents + group, exists, other=0))
            second = moments.decode_second(second, tl.load(spans + group, exists, other=0))
        first = beta1 * first + first_share * grad
        second = beta2 * second + second_share * grad * grad
        first, second = moments.spread_nan(first, second)

        weight, coarse = stored.to(tl.float32), tl.full([TILE], True, tl.int1)
        if MASTER:
            master = _load(masters, where)
            weight = tl.where(master.to(stored_type).to(tl.float32) == weight, master, weight)
        if CORRECTED:
            expected = tl.load(checksums + group, exists, other=0)
            stale = moments.checksum(stored, factors) != expected
            coarse = stale & (expected != 0)
            weight = moments.join_weight(stored, _load(corrections, where), stale)

        root = short_root(tl.maximum(second, LEAST_SECOND))
        change = step_size * (first * short_reciprocal(root * root_gain + eps))
        weight -= decay * weight + change

        if MASTER:
            _store(masters, weight, where)
        if CODED:
            position = origin + row * row_step + row // period * leap + column * GROUP
            noise = mix(mix(position) + key)[:, None] * factors
            first, exponent = moments.encode_first(first, noise)
            second, span = moments.encode_second(second, noise)
            if stored_type == tl.bfloat16:
                weight, correction = moments.split_weight(weight, coarse, noise)
        _store(firsts, first, where)
        _store(seconds, second, where)
        _store(weights, weight.to(stored_type), where)
        if CORRECTED:
            _store(corrections, correction, where)
            checksum = moments.checksum(weight, factors)
        if CODED:
            # One thread writes a group's scales, which all the group's threads must have read.
            tl.debug_barrier()
            tl.store(exponents + group, exponent, exists)
            tl.store(spans + group, span, exists)
        if CORRECTED:
            tl.store(checksums + group, checksum, exists)


def tile_groups(aligned: bool) -> int:
    """Single elements each need an address and a mask, so fewer fit in the registers."""
    return 16 if aligned else 4


def adamw(parameters: Sequence[AdamWTensors], steps: Tensor, rates: Tensor) -> None:
    rows, programs = [], 0
    for p in parameters:
        groups = p.weight.numel() // p.cols * ceil_div(p.cols, GROUP.value)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in p.tensors()]
        rows.append([programs, *addresses, groups, p.cols, p.salt, *p.positions])
        programs += ceil_div(groups, PROGRAM_GROUPS.value)
    like, aligned = parameters[0], parameters[0].is_aligned()
    table = address_table(rows, like.weight)
    arguments = (
        *(table, len(rows), (len(rows) - 1).bit_length(), steps, rates, like.weight, like.grad),
        *(like.spans is not None, like.correction is not None, like.master is not None),
        *(8 if aligned else 1, tile_groups(aligned)),
    )
    with reaching(t for p in parameters for t in p.tensors() if t is not None):
        launch(adamw_step, (programs,), table, arguments, registers=REGISTERS)
