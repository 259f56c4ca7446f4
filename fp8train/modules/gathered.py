"""The parameter that a layer sees while FSDP2 holds its weight gathered in FP8."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fp8train.formats import QuantizedTensor, Scheme
from fp8train.kernels import dispatch, layout
from fp8train.kernels.interface import allocate
from fp8train.modules.operands import Matrix, Operand, Saved

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default)
_VIEWS = (aten.view.default, aten.as_strided.default)
_SHAPE_ONLY = (aten.zeros_like.default, aten.empty_like.default, aten.ones_like.default)


class GatheredWeight(Tensor):
    """Has the dtype, shape and gradient of the weight, but stores only its quantized form.

    Code other than the layer, such as DoRA's norm, reads the dequantized values.
    """

    codes: Tensor
    scales: Tensor
    global_gain: Tensor | None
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
                return cls(_quantized(first, first.scheme), first.dtype)
            if func in _SHAPE_ONLY:  # FSDP may have freed the storage
                return func(first.codes.new_empty(first.shape, dtype=first.dtype), **kwargs)
            if func._schema.is_mutable:
                raise RuntimeError(
                    "a weight that was gathered in FP8 is read-only; call reshard() on its FSDP "
                    "module, then change the sharded parameter"
                )
        args, kwargs = tree_map_only(
            cls, lambda w: _quantized(w, w.scheme).dequantize().to(w.dtype), (args, kwargs)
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


def _quantized(weight: GatheredWeight, scheme: Scheme) -> QuantizedTensor:
    gain = weight.global_gain if scheme.kind == "nvfp4" else None
    return QuantizedTensor(
        weight.codes, weight.scales, scheme, (weight.shape[0], weight.shape[1]), gain
    )


def operand(weight: GatheredWeight, scheme: Scheme, backend: str, needed: bool) -> Operand:
    """What is saved is FSDP's own buffer, which it frees after forward and refills for backward."""
    q = _quantized(weight, scheme)
    if not needed:
        return Operand(q)
    return Operand(q, (q.data, q.scales, q.global_gain), Transposed(scheme, q.shape, backend))


class Transposed(NamedTuple):
    """The transpose is made in backward from the same codes, so nothing is rounded twice."""

    scheme: Scheme
    shape: tuple[int, int]
    backend: str

    def restore(self, saved: Saved, after: Tensor | None = None) -> Matrix:
        data, scales, gain = saved
        assert data is not None and scales is not None
        q = QuantizedTensor(data, scales, self.scheme, self.shape, gain)
        return transpose(q, self.backend, after)


def transpose(q: QuantizedTensor, backend: str, after: Tensor | None) -> QuantizedTensor:
    """`layout.transpose`, traceable. Given a gradient as `after`, compilers keep it in backward."""
    if not dispatch.is_traced(q.data):
        return layout.transpose(q, backend)
    rows, cols = q.shape
    parts = torch.ops.fp8train.transposed(q.data, q.scales, q.scheme.key, cols, backend, after)
    return QuantizedTensor(parts[0], parts[1], q.scheme, (cols, rows), q.global_gain)


@torch.library.custom_op("fp8train::transposed", mutates_args=())
def _transpose(
    data: Tensor, scales: Tensor, scheme: str, cols: int, backend: str, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    q = QuantizedTensor(data, scales, Scheme.from_key(scheme), (data.shape[0], cols))
    out = layout.transpose(q, backend)
    return out.data, out.scales


@_transpose.register_fake
def _(data: Tensor, scales: Tensor, scheme: str, cols: int, *rest: Any) -> tuple[Tensor, Tensor]:
    out = allocate(Scheme.from_key(scheme), cols, data.shape[0], data)
    return out.data, out.scales
