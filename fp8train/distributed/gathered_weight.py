"""The parameter that a layer sees while FSDP2 holds its weight gathered in FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.modules.operands import Prequantized, unwrap

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default)
_VIEWS = (aten.view.default, aten.as_strided.default)
_SHAPE_ONLY = (aten.zeros_like.default, aten.empty_like.default, aten.ones_like.default)


class GatheredWeight(Prequantized):
    """Has the dtype, shape and gradient of the weight, but stores only its quantized form.

    Code other than the layer, such as DoRA's norm, reads the dequantized values.
    """

    scheme: Scheme

    @staticmethod
    def __new__(cls: Any, q: QuantizedTensor, dtype: torch.dtype) -> "GatheredWeight":
        return Tensor._make_wrapper_subclass(cls, q.shape, dtype=dtype, device=q.data.device)

    def __init__(self, q: QuantizedTensor, dtype: torch.dtype) -> None:
        self.codes, self.scales, self.global_gain = q.data, q.scales, q.global_gain
        self.scheme = q.scheme

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls):
            if func in _ALIASES or (func in _VIEWS and _is_whole_view(first, *args[1:])):
                return cls(unwrap(first, first.scheme), first.dtype)
            if func in _SHAPE_ONLY:  # FSDP may have freed the storage
                return func(first.codes.new_empty(first.shape, dtype=first.dtype), **kwargs)
            if func._schema.is_mutable:
                raise RuntimeError(
                    "a weight that was gathered in FP8 is read-only; call reshard() on its FSDP "
                    "module, then change the sharded parameter"
                )
        args, kwargs = tree_map_only(
            cls, lambda w: unwrap(w, w.scheme).dequantize().to(w.dtype), (args, kwargs)
        )
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        names = ["codes", "scales"] + ([] if self.global_gain is None else ["global_gain"])
        return names, (self.scheme.key, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[str, torch.dtype], size: Any, stride: Any
    ) -> "GatheredWeight":
        scheme, gain = Scheme.from_key(context[0]), inner.get("global_gain")
        q = QuantizedTensor(inner["codes"], inner["scales"], scheme, (size[0], size[1]), gain)
        return GatheredWeight(q, context[1])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({list(self.shape)}, {self.dtype}, {self.scheme.kind} scales)"


def _is_whole_view(weight: Tensor, size: Any, stride: Any = None, offset: Any = None) -> bool:
    return tuple(size) == weight.shape and tuple(stride or weight.stride()) == weight.stride()
