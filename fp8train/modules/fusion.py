"""Recognising norms and gated MLPs in a model, and giving them the fused forward."""

import operator

import torch
from torch import fx, nn

from fp8train.modules.classes import derive, forward_is_replaced, own_class, set_own_class
from fp8train.modules.fused import NormLinearForward, SwiGLUForward, is_norm, why_unfused
from fp8train.modules.linear import Fp8Linear, plain_name


def fuse(model: nn.Module) -> list[tuple[str, str]]:
    """Fuse what is recognised. Returns each candidate's name with what became of it."""
    outcomes = []
    for name, module in model.named_modules():
        if outcome := _fuse_module(module):
            outcomes.append((plain_name(name), outcome))
    return outcomes or [("", "nothing fused: found no gated MLP and no Sequential(norm, linear)")]


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if "_unfused_class" in module.__dict__:
            set_own_class(module, module.__dict__.pop("_unfused_class"))
            module.__dict__.pop("_swiglu_names", None)


def _fuse_module(module: nn.Module) -> str | None:
    children = list(module.children())
    linears = [child for child in children if _is_linear(child)]
    if isinstance(module, SwiGLUForward):
        return _outcome("SwiGLU", getattr(module, module._swiglu_names[2]))
    if isinstance(module, NormLinearForward):
        return _outcome("norm", children[-1])
    pair = own_class(module) is nn.Sequential and len(children) == 2
    if pair and is_norm(children[0]) and children[1] in linears:
        return _retype(module, NormLinearForward) or _outcome("norm", children[1])
    if len(linears) == 3 and (names := _swiglu_in_both_modes(module)):
        if obstacle := _retype(module, SwiGLUForward):
            return obstacle
        module.__dict__["_swiglu_names"] = names
        return _outcome("SwiGLU", getattr(module, names[2]))
    if hasattr(module, "down_proj") and hasattr(module, "gate_proj"):
        return "not fused: its forward is not exactly down(silu(gate(x)) * up(x))"
    if hasattr(module, "input_layernorm") and hasattr(module, "self_attn"):
        return (
            "norms not fused into q/k/v or gate/up: their result is an argument of another "
            "module, where hooks and adapters may read it"
        )
    return None


def _is_linear(module: nn.Module) -> bool:
    """An FP8 layer, or an adapter around one."""
    return isinstance(getattr(module, "base_layer", module), Fp8Linear)


def _retype(module: nn.Module, mixin: type) -> str | None:
    if forward_is_replaced(module):
        return "not fused: its forward was replaced"
    plain = module.__dict__["_unfused_class"] = own_class(module)
    set_own_class(module, derive(mixin, plain))
    return None


def _outcome(producer: str, consumer: nn.Module) -> str:
    reason = why_unfused(consumer)
    return f"{producer} fused" if reason is None else f"{producer} not fused: {reason}"


class _Shallow(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _swiglu_in_both_modes(module: nn.Module) -> tuple[str, ...] | None:
    """A trace follows one branch, and a forward may branch on `training`."""
    was, found = module.training, set()
    for mode in (not was, was):
        module.training = mode
        found.add(_swiglu_names(module))
    return found.pop() if len(found) == 1 else None


def _swiglu_names(module: nn.Module) -> tuple[str, ...] | None:
    """The gate, up and down layers, if tracing shows that the forward is a SwiGLU and no more."""
    try:
        nodes = list(_Shallow().trace(module).nodes)
    except Exception:  # a forward that cannot be traced is not the pattern
        return None
    if len(nodes) != 7:
        return None
    x, down = nodes[0], nodes[-1].args[0]

    def is_layer(node: fx.Node) -> bool:
        return node.op == "call_module" and _is_linear(module.get_submodule(str(node.target)))

    def is_silu(node: fx.Node) -> bool:
        if node.op != "call_module":
            return node.target is nn.functional.silu
        return type(module.get_submodule(str(node.target))).__name__ in ("SiLU", "SiLUActivation")

    if not (isinstance(down, fx.Node) and is_layer(down) and len(down.all_input_nodes) == 1):
        return None
    product = down.all_input_nodes[0]
    if product.target not in (operator.mul, torch.mul) or len(product.all_input_nodes) != 2:
        return None
    activation, up = sorted(product.all_input_nodes, key=is_layer)
    if not is_silu(activation):
        return None
    gate = activation.all_input_nodes[0]
    if not all(is_layer(node) and node.args == (x,) for node in (gate, up)):
        return None
    return tuple(str(node.target) for node in (gate, up, down))
