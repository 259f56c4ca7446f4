"""What FP8 modules make of their inputs: dtypes, nested tensors, and those of `torch.func`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fp8train.formats.elements import FLOAT_DTYPES

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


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


def output_dtype(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype that `nn.Linear` would return, once the operands are known to fit."""
    refuse_transforms(input, weight, bias)
    if input.dim() == 0 or input.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"{layer._label()} takes inputs whose last dimension is {weight.shape[-1]}, "
            f"got shape {list(input.shape)}"
        )
    device, dtype = input.device, input.dtype
    kind = device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    for name, tensor in (("input", input), ("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"{layer._label()} takes float32, bfloat16 or float16, "
                f"but its {name} is {tensor.dtype}"
            )
        if tensor.device != device:
            raise ValueError(
                f"{layer._label()} has its input on {device} but its {name} on {tensor.device}"
            )
        if tensor.dtype != dtype and not autocast:
            raise TypeError(
                f"{layer._label()} got a {input.dtype} input, but its {name} is {tensor.dtype}; "
                "cast one of them or use autocast"
            )
    return torch.get_autocast_dtype(kind) if autocast else dtype


def check_integers(layer: Any, name: str, value: Any, input: Tensor) -> None:
    """`value` must be a tensor of integers on the device of `input`."""
    if not isinstance(value, Tensor) or value.dtype not in _INTEGERS:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{layer._label()}: {name} must be a tensor of integers, got {got}")
    if value.device != input.device:
        raise ValueError(
            f"{layer._label()}: the input is on {input.device} but {name} on {value.device}"
        )
