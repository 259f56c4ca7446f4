"""Recognising norms and gated MLPs in a model, and giving them the fused forward."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from fp8train.conversion import architectures
from fp8train.conversion.class_swap import forward_is_replaced, own_class, set_own_class
from fp8train.conversion.forward_code import GatedForward, read_gated
from fp8train.modules.fused import (
    Fp8SwiGLU,
    NormLinearForward,
    fuses_now,
    gated,
    is_hooked,
    is_norm,
    why_unfused,
)
from fp8train.modules.linear import Fp8Linear
from fp8train.pickling import derive, pickled_as
from fp8train.scaling.scaled_module import named_modules

_TRANSFORMERS_SILU = ("transformers.activations", "SiLUActivation")
_NOT_GATED = "not fused: its forward is not exactly down(silu(gate(x)) * up(x))"


@pickled_as("SwiGLUForward")
class SwiGLUForward(nn.Module):
    """Stands before the class of a gated MLP, whose own forward runs whenever it might differ."""

    _fp8_gated: GatedForward | None
    _unfused_class: Any

    def __init_subclass__(cls) -> None:
        if SwiGLUForward in cls.__bases__:
            own = cls.__bases__[1].forward  # type: ignore[attr-defined]

            @functools.wraps(own)  # for those who read its signature, as torch.export does
            def forward(self: SwiGLUForward, *args: Any, **kwargs: Any) -> Any:
                return self._fp8_forward(*args, **kwargs)

            cls._fp8_gated, cls.forward = read_gated(own), forward

    def _fp8_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        code = self._fp8_gated
        if (
            code is None
            or code.function is not self._unfused_class.forward
            or (len(args), list(kwargs)) not in ((1, []), (0, [code.argument]))
            or not _runs_silu(self, code)
            or not fuses_now(getattr(self, code.down))
        ):
            return super().forward(*args, **kwargs)
        x = args[0] if args else kwargs[code.argument]
        if code.gate_first:
            gate, up = getattr(self, code.gate)(x), getattr(self, code.up)(x)
        else:
            up, gate = getattr(self, code.up)(x), getattr(self, code.gate)(x)
        return gated(getattr(self, code.down), gate, up)


def _runs_silu(module: nn.Module, code: GatedForward) -> bool:
    """Whether the activation is torch's SiLU or transformers', and nothing watches it."""
    if code.activation is None:
        return True
    activation = getattr(module, code.activation, None)
    kind = type(activation)
    if kind is nn.SiLU or (kind.__module__, kind.__name__) == _TRANSFORMERS_SILU:
        # An activation in place changes the tensor that a hook on the gate has seen.
        edits = getattr(activation, "inplace", False) and is_hooked(getattr(module, code.gate))
        return not (edits or is_hooked(activation))  # type: ignore[arg-type]
    return activation is nn.functional.silu


def fuse(model: nn.Module) -> list[tuple[str, str]]:
    """Fuse what is recognised. Returns each candidate's name with what became of it."""
    modules = named_modules(model, nn.Module)
    outcomes = [(name, text) for name in modules if (text := _fuse_module(modules[name]))]
    return outcomes or [("", "nothing fused: found no gated MLP and no Sequential(norm, linear)")]


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if "_unfused_class" in vars(module):
            set_own_class(module, vars(module).pop("_unfused_class"))
            vars(module).pop("_swiglu_names", None)  # the first release's pickles have it


def fused_inputs(modules: Mapping[str, Any]) -> dict[nn.Module, str]:
    """Each layer whose cast computes its input, with what it computes: "swiglu" or "norm"."""
    found: dict[nn.Module, str] = {}
    for module in modules.values():
        if isinstance(module, Fp8SwiGLU):
            found[module.down_proj] = "swiglu"
        elif isinstance(module, SwiGLUForward) and module._fp8_gated is not None:
            found[getattr(module, module._fp8_gated.down)] = "swiglu"
        elif isinstance(module, NormLinearForward) and len(module._modules) == 2:
            found[list(module.children())[-1]] = "norm"
    return {layer: kind for layer, kind in found.items() if why_unfused(layer) is None}


def _fuse_module(module: Any) -> str | None:
    children = list(module._modules.values())
    plain: Any = vars(module).get("_unfused_class") or own_class(module)
    if plain.forward is Fp8SwiGLU.forward:
        return _outcome("SwiGLU", module.down_proj)
    if isinstance(module, NormLinearForward):
        return _outcome("norm", children[-1], children[0])
    if plain is nn.Sequential and len(children) == 2 and is_norm(children[0]):
        if not _is_linear(children[1]):
            return None
        return _retype(module, NormLinearForward) or _outcome("norm", children[1], children[0])
    if sum(map(_is_linear, children)) >= 3 and (code := read_gated(plain.forward)):
        names = code.gate, code.up, code.down
        # An attribute of the class may be a property, which is the user's code.
        direct = not any(hasattr(plain, name) for name in (*names, code.activation or ""))
        if not (direct and all(_is_linear(module._modules.get(name)) for name in names)):
            return _NOT_GATED
        if not _runs_silu(module, code):
            return f"{_NOT_GATED}, with a plain SiLU that has no hooks"
        return _retype(module, SwiGLUForward) or _outcome("SwiGLU", module._modules[code.down])
    if architectures.looks_gated(module):
        return _NOT_GATED
    if architectures.is_decoder_block(module):
        return (
            "norms not fused into q/k/v or gate/up: their result is an argument of another "
            "module, where hooks and adapters may read it"
        )
    return None


def _is_linear(module: nn.Module | None) -> bool:
    """An FP8 layer, or an adapter around one."""
    return module is not None and isinstance(architectures.unwrapped(module), Fp8Linear)


def _retype(module: nn.Module, mixin: type) -> str | None:
    if forward_is_replaced(module):
        return "not fused: its forward was replaced"
    if not isinstance(module, mixin):
        plain = vars(module)["_unfused_class"] = own_class(module)
        set_own_class(module, derive(mixin, plain))
    return None


def _outcome(producer: str, consumer: nn.Module, norm: nn.Module | None = None) -> str:
    reason = "the norm has hooks" if norm and is_hooked(norm) else why_unfused(consumer)
    return f"{producer} fused" if reason is None else f"{producer} not fused: {reason}"
