"""What a frozen module shows in place of a weight."""

from typing import Any

import torch
from torch import Tensor

from fp8train.modules import frozen_merging

_DESCRIPTIONS = {"dtype", "device", "shape", "ndim", "layout"}
_DESCRIPTIONS |= {"requires_grad", "is_meta", "is_cuda"}
_DESCRIPTIONS |= {"size", "dim", "numel", "is_floating_point", "is_complex", "element_size"}

_EDITS = {
    "add_": frozen_merging.add,
    "sub_": frozen_merging.subtract,
    "copy_": frozen_merging.assign,
    "data": frozen_merging.assign,  # `weight.data = values`
}


def refusal() -> RuntimeError:
    # PEFT asks whether a head is still tied, and takes this RuntimeError to mean "cannot tell".
    return NotImplementedError(
        "a frozen layer has no high-precision weight to read or change. Plain LoRA trains on it "
        "and merges; for more, such as DoRA or PiSSA, load the checkpoint without frozen=True"
    )


class AbsentWeight(Tensor):
    """Tells the weight's shape, dtype and device. Other uses raise, since it holds no values.

    That of a linear layer also passes on what PEFT does to `weight.data` in a merge.
    """

    layer: Any = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = func.__name__ in ("__get__", "__set__")
        name = func.__self__.__name__ if is_attribute else func.__name__
        if name == "__repr__":
            return "<the weight of a frozen FP8 layer>"
        if name in _DESCRIPTIONS and func.__name__ != "__set__":
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if kwargs or not isinstance(args[0], cls) or args[0].layer is None:
            raise refusal()
        own, *others = args
        # `weight.data += delta` reads `data`, adds to it, and assigns it again.
        if name == "data" and all(getattr(one, "layer", None) is own.layer for one in others):
            return own
        if name == "clone":
            return frozen_merging.stored_weight(own.layer)
        if name not in _EDITS or len(others) != 1 or not isinstance(others[0], Tensor):
            raise refusal()
        with torch.no_grad():
            _EDITS[name](own.layer, others[0])
        return own


def mergeable(weight: Any, layer: Any) -> Tensor:
    """`weight`, an `AbsentWeight`, as that of a `FrozenLinear`."""
    weight.layer = layer
    return weight
