"""What a backend's `adamw` takes for one parameter. docs/optimizer.md describes the codes."""

from typing import NamedTuple

from torch import Tensor

GROUP = 128  # this many neighbours in a row share their scales


class Rates(NamedTuple):
    """The columns of `adamw`'s rates, which have a row for each parameter."""

    beta1: Tensor
    first_share: Tensor  # 1 - beta1, negated to maximize
    beta2: Tensor
    second_share: Tensor
    root_gain: Tensor  # undoes the bias of the second moment's root
    eps: Tensor
    step_size: Tensor  # the learning rate, over the first moment's bias
    decay: Tensor  # the learning rate times the weight decay


class Positions(NamedTuple):
    """Where a shard's elements lie in the whole parameter, modulo 2³².

    That of `[row, col]` is `origin + row * row_step + row // period * leap + col`.
    """

    origin: int
    row_step: int
    period: int
    leap: int


class AdamWTensors(NamedTuple):
    """All are contiguous. Each has an element for each weight, or else for each group."""

    weight: Tensor
    grad: Tensor
    first: Tensor  # the moments: codes if there are exponents and spans, otherwise values
    second: Tensor
    exponents: Tensor | None
    spans: Tensor | None
    correction: Tensor | None  # the next eight bits of a bf16 weight
    checksums: Tensor | None  # of the weights that the corrections belong to
    master: Tensor | None  # or the whole of a 16-bit weight, in fp32
    cols: int  # the width of a row
    salt: int  # 31 bits that key the noise, with the step
    positions: Positions

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:9]

    def is_aligned(self) -> bool:
        """Whether every run of eight elements can be moved at once."""
        starts = 0
        for tensor in (
            self.weight,
            self.grad,
            self.first,
            self.second,
            self.correction,
            self.master,
        ):
            starts |= 0 if tensor is None else tensor.data_ptr()
        return starts % 16 == 0 and self.cols % 8 == 0

    def kind(self) -> tuple[object, ...]:
        """Parameters of one kind can share a call."""
        dtypes = self.weight.dtype, self.grad.dtype, self.first.dtype
        return self.weight.device, dtypes, self.correction is None, self.is_aligned()
