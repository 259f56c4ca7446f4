"""What it takes to use a cast again: knowing that its source is unchanged, and that it is safe."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8train.kernels import dispatch
from fp8train.kernels.interface import Cast


@dataclass
class Memo:
    """A cast that may serve again while its source is the same, unedited tensor."""

    source: "weakref.ref[Tensor]"
    stamp: tuple[int, ...]
    cast: Cast
    uses: int = 0
    sums: Tensor | None = None  # of the rows and columns that were cast

    def serves(
        self, source: Tensor, stamp: tuple[int, ...], rowwise: bool, columnwise: bool
    ) -> bool:
        return (
            self.source() is source
            and self.stamp == stamp
            and (self.cast.rowwise is not None or not rowwise)
            and (self.cast.columnwise is not None or not columnwise)
        )


def is_recorded(x: Tensor) -> bool:
    """By a tracer or a CUDA graph. That must hold the cast, or replays would read an old one."""
    return dispatch.is_traced(x) or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def sums_of(x: Tensor) -> Tensor:
    """The bits of the sums of rows and columns. They show a write that left no other mark."""
    sums = [x.detach().sum(dim, dtype=torch.float32).flatten() for dim in (-1, -2)]
    return torch.cat(sums).view(torch.int32)


# A compiler would add in another order than eager code does.
_traced_sums = torch.library.custom_op("fp8train::sums", sums_of, mutates_args=())
_traced_sums.register_fake(sums_of)
