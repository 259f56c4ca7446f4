"""What FP8 modules make of unusual inputs: nested tensors, and those of `torch.func`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def map_nested(input: Any, linear: Callable[[Tensor], Tensor]) -> Tensor:
    """`linear` on all rows of a nested tensor at once. A jagged one keeps its offsets."""
    if input.layout == torch.jagged and input.lengths() is None and input._ragged_idx == 1:
        return torch.nested.nested_tensor_from_jagged(
            linear(input.values()),
            input.offsets(),
            min_seqlen=input._maybe_min_seqlen,
            max_seqlen=input._maybe_max_seqlen,
        )
    rows = input.unbind()  # nn.TransformerEncoder passes strided ones in eval mode
    outputs = linear(torch.cat(rows)).split([len(row) for row in rows])
    return torch.nested.as_nested_tensor(list(outputs), layout=input.layout)


def refuse_transforms(*operands: Tensor | None) -> None:
    if torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0
        and any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in operands)
    ):
        raise RuntimeError(
            "FP8 layers do not support torch.func transforms (grad, vmap, jvp and the like) or "
            "forward-mode differentiation; call fp8train.revert(model) first"
        )
