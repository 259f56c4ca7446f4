"""A model's weight matmuls that are not linear layers, and how much work each matmul does."""

from collections.abc import Container, Iterator, Mapping
from typing import Any, cast

from torch import nn

_CONVOLUTIONS = nn.modules.conv._ConvNd
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
ROUTER = "mixture-of-experts router"
FROZEN = "a frozen layer"


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def is_router(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether the module is, or lies within, a router or a gate beside `experts`."""
    parts = name.split(".")
    return any(
        "router" in part
        or (part.endswith("gate") and hasattr(modules[".".join(parts[:depth])], "experts"))
        for depth, part in enumerate(parts)
    )


def other_matmuls(
    modules: Mapping[str, nn.Module], linears: Container[str]
) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """The name, weight shape and kind of each one that is recognised."""
    for name, module in modules.items():
        if name in linears:
            continue
        if hasattr(module, "quantized_weight"):
            yield name, tuple(cast(Any, module).weight.shape), FROZEN
            continue
        if isinstance(module, _CONVOLUTIONS):
            kind = "a convolution"
        elif isinstance(module, _RECURRENT):
            kind = "a recurrent layer"
        elif isinstance(module, nn.MultiheadAttention | nn.Bilinear):
            kind = f"a bare parameter of {type(module).__name__}"
        elif is_router(name, modules):
            kind = ROUTER
        elif "expert" in name.rpartition(".")[2] or "Expert" in type(module).__name__:
            kind = "fused expert weights"
        else:
            continue
        for own, parameter in module.named_parameters(recurse=False):
            if not nn.parameter.is_lazy(parameter) and parameter.dim() > 1 and "bias" not in own:
                yield join(name, "" if own == "weight" else own), tuple(parameter.shape), kind


def token_share(name: str, modules: Mapping[str, nn.Module]) -> float:
    """The part of all tokens that a weight sees: less than all only among routed experts."""
    parts = name.split(".")
    if "experts" not in parts:
        return 1.0
    block = modules[".".join(parts[: parts.index("experts")])]
    experts = getattr(block, "experts", None)

    def setting(*names: str) -> int:
        values = (
            getattr(owner, key, None) for owner in (block, *block.children()) for key in names
        )
        return next((value for value in values if isinstance(value, int)), 0)

    listed = isinstance(experts, nn.ModuleList | nn.ModuleDict)
    count = len(experts) if listed else setting("num_experts")  # type: ignore[arg-type]
    chosen = setting("top_k", "num_experts_per_tok")
    return chosen / count if 0 < chosen <= count else 1.0
