"""AdamW on coded state, a piece of a parameter at a time, so that temporaries stay small."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8train.formats.scheme import ceil_div
from fp8train.kernels.adamw_tensors import GROUP, AdamWTensors, Positions, Rates
from fp8train.kernels.reference import moments
from fp8train.kernels.reference.noise import mix

# A smaller second moment counts as this one, from which on a GPU's short square root is exact.
LEAST_SECOND = 2.0**-100
# Elements at a time. A CPU is fastest within its cache, and a GPU with few launches.
CPU_PIECE, GPU_PIECE = 2**17, 2**22


class Piece(NamedTuple):
    """Whole groups of a matrix that is `width` wide. Values come as `[rows, groups, GROUP]`."""

    rows: slice
    cols: slice
    width: int

    def read(self, tensor: Tensor) -> Tensor:
        part = tensor.view(-1, self.width)[self.rows, self.cols]
        if missing := -part.shape[1] % GROUP:
            part = torch.nn.functional.pad(part, (0, missing))
        return part.unflatten(1, (-1, GROUP))

    def write(self, tensor: Tensor, values: Tensor) -> None:
        part = tensor.view(-1, self.width)[self.rows, self.cols]
        part.copy_(values.flatten(1)[:, : part.shape[1]])

    def of_groups(self, tensor: Tensor) -> Tensor:
        """A view, `[rows, groups, 1]`, of a tensor that has one element for each group."""
        groups = slice(self.cols.start // GROUP, self.cols.stop // GROUP)
        return tensor.view(-1, ceil_div(self.width, GROUP), 1)[self.rows, groups]

    def noise(self, step: Tensor, salt: int, at: Positions) -> Tensor:
        """Each group's hash, times an odd factor for each element, which keeps it uniform."""
        row = torch.arange(self.rows.start, self.rows.stop, device=step.device)[:, None]
        col = torch.arange(self.cols.start, self.cols.stop, GROUP, device=step.device)
        position = at.origin + row * at.row_step + row // at.period * at.leap + col
        key = mix(mix(step.int().view(1)) + salt)
        return mix(mix(position.int()) + key)[:, :, None] * moments.odd_factors(step.device)


def pieces(tensor: Tensor, width: int) -> Iterator[Piece]:
    if not tensor.numel():
        return
    most = CPU_PIECE if tensor.is_cpu else GPU_PIECE
    height, padded = tensor.numel() // width, ceil_div(width, GROUP) * GROUP
    down = max(most // padded, 1)
    for top in range(0, height, down):
        for left in range(0, padded, most):
            rows, cols = slice(top, min(top + down, height)), slice(left, min(left + most, padded))
            yield Piece(rows, cols, width)


def adamw(parameters: Sequence[AdamWTensors], steps: Tensor, rates: Tensor) -> None:
    for tensors, step, own in zip(parameters, steps, rates, strict=True):
        for piece in pieces(tensors.weight, tensors.cols):
            _update(tensors, piece, step, Rates(*own))


def read_weight(
    piece: Piece,
    weight: Tensor,
    correction: Tensor | None,
    checksums: Tensor | None,
    master: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """With all the bits that the state still holds for it, and which groups to keep in 16 bits."""
    stored = piece.read(weight)
    if correction is not None and checksums is not None:
        expected = piece.of_groups(checksums)
        stale = moments.checksum(stored) != expected
        exact = moments.join_weight(stored, piece.read(correction).masked_fill(stale, 0))
        # Where something else writes the weights at every step, only rounding them stochastically
        # lets small updates through. A checksum of 0 is that of new state.
        return exact, stale & (expected != 0)
    exact = stored.to(torch.promote_types(stored.dtype, torch.float32))
    if master is not None:
        kept = piece.read(master)
        exact = torch.where(kept.to(stored.dtype) == stored, kept, exact)
    return exact, stored.new_ones((), dtype=torch.bool)


def _update(t: AdamWTensors, piece: Piece, step: Tensor, rates: Rates) -> None:
    wide = rates.eps.dtype
    grad, first, second = piece.read(t.grad).to(wide), piece.read(t.first), piece.read(t.second)
    if t.exponents is not None and t.spans is not None:
        first = moments.decode_first(first, piece.of_groups(t.exponents))
        second = moments.decode_second(second, piece.of_groups(t.spans))
    first = rates.beta1 * first + rates.first_share * grad
    second = rates.beta2 * second + rates.second_share * grad * grad
    first, second = moments.spread_nan(first, second)

    weight, coarse = read_weight(piece, t.weight, t.correction, t.checksums, t.master)

    # Only through fp64 is torch's root correctly rounded on every processor.
    root = second.clamp(min=LEAST_SECOND).double().sqrt_().to(wide)
    change = rates.step_size * (first * (root * rates.root_gain + rates.eps).reciprocal_())
    weight = weight - (rates.decay * weight + change)

    if t.exponents is not None and t.spans is not None:
        noise = piece.noise(step, t.salt, t.positions)
        first, exponents = moments.encode_first(first, noise)
        second, spans = moments.encode_second(second, noise)
        piece.of_groups(t.exponents).copy_(exponents)
        piece.of_groups(t.spans).copy_(spans)
        if t.weight.dtype == torch.bfloat16:
            weight, correction = moments.split_weight(weight, coarse, noise)
            if t.correction is not None and t.checksums is not None:
                piece.write(t.correction, correction)
                piece.of_groups(t.checksums).copy_(moments.checksum(weight))
    for tensor, values in ((t.first, first), (t.second, second), (t.weight, weight)):
        piece.write(tensor, values)
    if t.master is not None:
        piece.write(t.master, weight)
