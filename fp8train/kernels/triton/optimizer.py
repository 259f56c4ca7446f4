"""AdamW for many parameters in one launch. Each byte of state is read once and written once.

A program takes consecutive groups of one parameter, a tile of them at a time.
"""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from fp8train.formats.scheme import ceil_div
from fp8train.kernels import adamw_tensors
from fp8train.kernels.adamw_tensors import AdamWTensors
from fp8train.kernels.triton import moments
from fp8train.kernels.triton.launching import launch
from fp8train.kernels.triton.noise import GOLDEN, mix
from fp8train.kernels.triton.numerics import nan_like, widen
from fp8train.kernels.triton.runtime import address_table, reaching, row_of_program

GROUP = tl.constexpr(adamw_tensors.GROUP)
TILE_GROUPS, PROGRAM_GROUPS = tl.constexpr(16), tl.constexpr(128)
# A row of the table: the first program, nine addresses, the number of groups, and from `cols` on
# the other fields of `AdamWTensors`.
FIELDS = tl.constexpr(17)
TINY = tl.constexpr(2.0**-126)


@triton.jit
def _pointer(field: tl.tensor, dtype: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """From which `RUN` elements at a time can be moved."""
    alignment: tl.constexpr = RUN * dtype.primitive_bitwidth // 8
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(dtype)), alignment)


@triton.jit(
    do_not_specialize=["count", "halvings"],
    do_not_specialize_on_alignment=["steps", "rates", "like_weight", "like_grad"],
)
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
    lane = tl.arange(0, GROUP)[None, :]
    start = (tl.program_id(0) - tl.load(entry).to(tl.int32)) * PROGRAM_GROUPS
    for tile in range(start, tl.minimum(start + PROGRAM_GROUPS, groups), TILE_GROUPS):
        group = tile + tl.arange(0, TILE_GROUPS)
        exists = group < groups
        row = group.to(tl.uint32) // across
        place = group.to(tl.uint32) - row * across
        length = tl.where(exists, tl.where(place == across - 1, GROUP - lacking, GROUP), 0)
        inside = lane < length[:, None]
        at = (group.to(tl.int64) * GROUP - row.to(tl.int64) * lacking)[:, None] + lane

        grad = widen(tl.load(grads + at, inside, other=0.0))
        stored = tl.load(weights + at, inside, other=0.0)
        first = tl.load(firsts + at, inside, other=0)
        second = tl.load(seconds + at, inside, other=0)
        if CODED:
            first = moments.decode_first(first, tl.load(exponents + group, exists, other=0))
            second = moments.decode_second(second, tl.load(spans + group, exists, other=0))
        first = beta1 * first + first_share * grad
        second = beta2 * second + second_share * grad * grad
        bad = ~(second <= moments.LARGEST)

        weight, coarse = widen(stored), exists
        if MASTER:
            master = tl.load(masters + at, inside, other=0.0)
            weight = tl.where(widen(master.to(stored_type)) == weight, master, weight)
        if CORRECTED:
            correction = tl.load(corrections + at, inside, other=0).to(tl.int32)
            expected = tl.load(checksums + group, exists, other=0)
            coarse = (moments.checksum(stored) != expected) & (expected != 0)
            weight = moments.join_weight(weight, tl.where(coarse[:, None], 0, correction))

        root = tl.math.sqrt_rn(tl.maximum(second, TINY))
        change = step_size * tl.math.div_rn(first, root * root_gain + eps)
        weight -= decay * weight + change
        weight = tl.where(bad | (weight != weight), nan_like(weight), weight)

        if MASTER:
            tl.store(masters + at, weight, inside)
        if CODED:
            position = origin + row * row_step + row // period * leap + place * GROUP
            noise = mix((position * GOLDEN + key)[:, None] + lane.to(tl.uint32) * GOLDEN)
            first, exponent = moments.encode_first(first, bad, noise)
            second, span = moments.encode_second(second, bad, noise)
            if stored_type == tl.bfloat16:
                weight, correction = moments.split_weight(weight, coarse, noise)
            # One thread writes a group's scales, which all the group's threads must have read.
            tl.debug_barrier()
            tl.store(exponents + group, exponent, exists)
            tl.store(spans + group, span, exists)
            if CORRECTED:
                tl.store(corrections + at, correction, inside)
                tl.store(checksums + group, moments.checksum(weight), exists)
        else:
            first = tl.where(bad, nan_like(first), first)
            second = tl.where(bad, nan_like(second), second)
        tl.store(firsts + at, first, inside)
        tl.store(seconds + at, second, inside)
        tl.store(weights + at, weight.to(stored_type), inside)


def adamw(parameters: Sequence[AdamWTensors], steps: Tensor, rates: Tensor) -> None:
    stepper(parameters, steps, rates)()


def stepper(parameters: Sequence[AdamWTensors], steps: Tensor, rates: Tensor) -> Callable[[], None]:
    """The launch, with its table in place."""
    rows, programs = [], 0
    for p in parameters:
        groups = p.weight.numel() // p.cols * ceil_div(p.cols, GROUP.value)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in p.tensors()]
        rows.append([programs, *addresses, groups, p.cols, p.salt, *p.positions])
        programs += ceil_div(groups, PROGRAM_GROUPS.value)
    like = parameters[0]
    table = address_table(rows, like.weight)
    arguments = (
        *(table, len(rows), (len(rows) - 1).bit_length(), steps, rates, like.weight, like.grad),
        *(like.spans is not None, like.correction is not None, like.master is not None),
        8 if like.is_aligned() else 1,
    )

    def step() -> None:
        with reaching(t for p in parameters for t in p.tensors() if t is not None):
            launch(adamw_step, (programs,), table, arguments)

    return step
