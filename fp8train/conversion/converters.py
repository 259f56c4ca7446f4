"""One converter for each kind of module that has an FP8 form."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fp8train.conversion.architectures import FROZEN, unwrapped
from fp8train.conversion.class_swap import forward_is_replaced, own_class, set_own_class
from fp8train.dtensors import local_part
from fp8train.formats.elements import FLOAT_DTYPES
from fp8train.modules.attention import Fp8MultiheadAttention
from fp8train.modules.base import Fp8Module, Weight
from fp8train.modules.conv1d import TransposedFp8Linear
from fp8train.modules.experts import Fp8Experts
from fp8train.modules.frozen_base import FrozenModule
from fp8train.modules.grouped import Fp8GroupedLinear, GroupedLinear
from fp8train.modules.linear import Fp8Linear
from fp8train.pickling import derive


class Converter(NamedTuple):
    """`replaces` says whether `fp8_class` computes exactly what a plain class does."""

    replaces: Callable[[type], bool]
    fp8_class: type[Fp8Module]


def _is_conv1d(cls: type) -> bool:
    """GPT-2's linear layer, whose weight is stored transposed."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def _has_experts_interface(cls: Any) -> bool:
    """Whether transformers' decorator made the class's forward, with transformers' own registry."""
    forward: Any = getattr(cls, "forward", None)
    namespace = getattr(forward, "__globals__", {})
    if namespace.get("__name__") != "transformers.integrations.moe":
        return False
    registry = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
    shared = namespace["ExpertsInterface"]._global_mapping
    return getattr(registry, "_global_mapping", shared) is shared


CONVERTERS = [
    Converter(lambda cls: cls is nn.Linear, Fp8Linear),
    Converter(lambda cls: cls is NonDynamicallyQuantizableLinear, Fp8Linear),
    Converter(lambda cls: cls is nn.MultiheadAttention, Fp8MultiheadAttention),
    Converter(_is_conv1d, TransposedFp8Linear),
    Converter(lambda cls: cls is GroupedLinear, Fp8GroupedLinear),
    Converter(_has_experts_interface, Fp8Experts),
]


def converter_for(cls: type) -> Converter | None:
    return next((converter for converter in CONVERTERS if converter.replaces(cls)), None)


def weights_of(module: nn.Module) -> list[Weight]:
    """The weights of an FP8 module, or of a module that derives from a class with a converter."""
    if isinstance(module, Fp8Module):
        return module._weights()
    converter = next(filter(None, map(converter_for, type(module).__mro__)), None)
    return [] if converter is None else converter.fp8_class._weights_of(module)


def obstacle(module: nn.Module, in_attention: bool = False) -> str:
    """Why a plain module with weights cannot be converted, whatever the patterns say, or ""."""
    cls = own_class(module)
    if isinstance(module, FrozenModule):
        return FROZEN
    if cls is NonDynamicallyQuantizableLinear and not in_attention:  # its owner may never call it
        return f"{cls.__name__} is a subclass of nn.Linear"
    if converter_for(cls) is None:
        base = next(filter(converter_for, cls.__mro__))
        return (
            f"{cls.__name__} is a subclass of {'nn.' * hasattr(nn, base.__name__)}{base.__name__}"
        )
    if forward_is_replaced(module) and not (_has_experts_interface(cls) and _is_parallel(module)):
        return "its forward was replaced"
    if _has_experts_interface(cls) and not all(weight.shape[0] for weight in weights_of(module)):
        return "its weights are flattened; convert before sharding"
    if isinstance(module, nn.MultiheadAttention) and not weights_of(unwrapped(module.out_proj)):
        return "its out_proj is no linear layer"
    for parameter in module.parameters():
        if parameter.dtype not in FLOAT_DTYPES:
            return f"its parameters are {parameter.dtype}"
        if is_traceable_wrapper_subclass(local := local_part(parameter)):
            return f"its parameters are of type {type(local).__name__}"
    return ""


def _is_parallel(module: nn.Module) -> bool:
    """transformers' expert parallelism wraps a forward, which still goes through the interface."""
    return getattr(module.forward, "__module__", "").startswith("transformers.")


def to_fp8_class(module: Any) -> None:
    """Give a module with no obstacle its FP8 class. It still needs `_configure`."""
    plain = own_class(module)
    converter = converter_for(plain)
    assert converter is not None
    new: Any = converter.fp8_class
    set_own_class(module, new if issubclass(new, plain) else derive(new, plain))
    module._plain_class = plain


def to_plain_class(module: Fp8Module) -> None:
    plain = module._plain_class
    module._unconfigure()
    set_own_class(module, plain)
