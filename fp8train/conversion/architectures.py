"""What we know of models' layers by their names and kinds. diffusers' have a file of their own."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from fp8train.conversion import diffusion
from fp8train.modules.frozen import FrozenLinear
from fp8train.scaling.scaled_module import join


class Siblings(NamedTuple):
    """Children of one module that are fed the same tensor, in the order that servers stack them."""

    names: tuple[str, ...]
    joined_by_servers: bool = True  # into one matrix, by vLLM and SGLang


SIBLINGS = (
    Siblings(("q_proj", "k_proj", "v_proj")),
    Siblings(("query", "key", "value")),
    Siblings(("wq", "wk", "wv")),
    Siblings(("q_a_proj", "kv_a_proj_with_mqa")),
    Siblings(("gate_proj", "up_proj")),
    Siblings(("w1", "w3")),
    Siblings(("in_proj_qkv", "in_proj_z")),
    Siblings(("in_proj_b", "in_proj_a")),
    Siblings(("in_proj_qkvz", "in_proj_ba"), joined_by_servers=False),
    Siblings(("wi_0", "wi_1"), joined_by_servers=False),
)
# Layers that read what their module has computed, so that no sibling has the same input.
_LATER_LAYERS = {"o_proj", "out_proj", "output_proj", "o", "wo", "dense", "q_b_proj", "kv_b_proj"}
_LATER_LAYERS |= {"down_proj", "w2", "fc2", "linear_2", "linear_fc2", "dense_4h_to_h", "c_proj"}
_AFTER_ATTENTION = re.compile(
    r"(\b(o_proj|out_proj|to_out\.0)|(attn|attention)\.(o|wo|proj|c_proj|(output\.)?dense))$", re.I
)
_CROSS_ATTENTION = ("cross", "encoder_attn")
_HEADS = {"lm_head", "head", "classifier", "cls", "score", "logits", "embed_out"}
_HEADS |= {"output_layer", "qa_outputs"}
# Names that mean the head only on the model's last linear layer.
_LAST_LAYER_HEADS = {"output", "out", "fc", "decoder", "proj_out"}
_PEFT_SUFFIX = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)$")
# Attributes and config keys that say how many experts a token goes to.
_CHOSEN_EXPERTS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "topk")

_CONVOLUTIONS = nn.modules.conv._ConvNd
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
ROUTER = "mixture-of-experts router"
FROZEN = "a frozen layer"


def sibling_groups(
    names: Iterable[str], table: Iterable[Siblings] = SIBLINGS
) -> Iterator[tuple[str, Siblings, list[str]]]:
    """Each parent, entry of the table, and those of `names` that it lists, in the table's order."""
    groups = defaultdict(list)
    for name in names:
        parent, _, child = name.removesuffix(".base_layer").rpartition(".")
        for siblings in table:
            if child in siblings.names:
                groups[parent, siblings].append((siblings.names.index(child), name))
    for (parent, siblings), found in groups.items():
        yield parent, siblings, [name for _, name in sorted(found)]


def joined_by_servers(widths: Mapping[str, int]) -> Iterator[tuple[list[str], bool]]:
    """The layers that a server may join, and whether it is known to, and in this order.

    `widths` has each layer's input features. Beside a layer that no table names, any sibling of
    the same width may be joined.
    """
    known, alike = {name for siblings in SIBLINGS for name in siblings.names}, defaultdict(list)
    for name, width in widths.items():
        parent, _, child = name.rpartition(".")
        if child not in _LATER_LAYERS and not child.isdigit():
            alike[parent, width].append(name)
    for names in alike.values():
        groups = [(of, found) for _, of, found in sibling_groups(names) if len(found) > 1]
        # A name without its partners, such as a `gate_proj` beside q, k and v, may mean anything.
        stray = groups and sum(len(found) for _, found in groups) < len(names)
        if not stray and all(name.rpartition(".")[2] in known for name in names):
            yield from ((found, True) for of, found in groups if of.joined_by_servers)
        elif len(names) > 1:
            yield names, False


def fed_together(
    names: Iterable[str], modules: Mapping[str, nn.Module]
) -> Iterator[tuple[str, list[str]]]:
    """Each parent, with the layers that it feeds one tensor."""
    table = [*SIBLINGS, *map(Siblings, diffusion.SIBLINGS)]
    for parent, siblings, found in sibling_groups(names, table):
        # In cross-attention, keys and values come from another sequence than the queries.
        cross = len(siblings.names) == 3 and any(word in parent for word in _CROSS_ATTENTION)
        if siblings.names in diffusion.SIBLINGS:
            if not diffusion.is_from_diffusers(modules[parent]):
                continue
            crossed = cross or diffusion.is_cross_attention(parent, modules[parent])
            cross = crossed and siblings.names[0] == "to_q"
        if cross:
            query = join(parent, siblings.names[0])
            found = [name for name in found if name.removesuffix(".base_layer") != query]
        yield parent, found


def unwrapped(module: nn.Module) -> nn.Module:
    """The layer within a PEFT adapter, or the module itself."""
    return module._modules.get("base_layer") or module


def output_projections(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """The name of each `nn.MultiheadAttention`'s last layer, by the name of the attention."""
    return {
        name: join(name, "out_proj", "base_layer" * (unwrapped(one.out_proj) is not one.out_proj))
        for name, one in modules.items()
        if isinstance(one, nn.MultiheadAttention)
    }


def is_adapter_name(part: str) -> bool:
    return part.startswith("lora_") or "adapter" in part


def within_adapter(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """PEFT wraps a layer as `base_layer`, and all that it puts beside that is the adapter."""
    parts = name.split(".")
    return any(
        is_adapter_name(part)
        or (part != "base_layer" and "base_layer" in modules[".".join(parts[:depth])]._modules)
        for depth, part in enumerate(parts)
    )


def output_heads(modules: Mapping[str, nn.Module], widths: Mapping[str, int]) -> set[str]:
    """Layers that are named as heads, tied to an embedding, or last and as wide as a vocabulary.

    `widths` has the output features of each linear layer.
    """
    embeddings = [module for module in modules.values() if isinstance(module, nn.Embedding)]
    tied = {id(parameter) for module in embeddings for parameter in module.parameters()}
    # Each layer under the name that it had before PEFT wrapped it.
    own = {
        name: _PEFT_SUFFIX.sub("", name).split(".")
        for name in widths
        if not within_adapter(name, modules)
    }
    heads = {
        name
        for name, parts in own.items()
        if not _HEADS.isdisjoint(parts)
        or parts[-1].endswith("_head")
        or any(id(parameter) in tied for parameter in modules[name].parameters())
    }
    if len(own) > 1 and not heads:
        name, parts = list(own.items())[-1]
        named = parts[-1] in _LAST_LAYER_HEADS and not any(part.isdigit() for part in parts)
        if named or any(widths[name] == module.num_embeddings for module in embeddings):
            heads.add(name)
    return heads


def looks_gated(module: nn.Module) -> bool:
    return {"gate_proj", "down_proj"} <= module._modules.keys()


def is_decoder_block(module: nn.Module) -> bool:
    return {"input_layernorm", "self_attn"} <= module._modules.keys()


def follows_attention(name: str) -> bool:
    """Whether the layer's input is the result of attention."""
    return _AFTER_ATTENTION.search(name.removesuffix(".base_layer")) is not None


def checkpointed(model: nn.Module) -> set[nn.Module]:
    """What lies within transformers' or diffusers' checkpointing, or torch's wrapper."""
    return {
        inner
        for wrapper in model.modules()
        if vars(wrapper).get("gradient_checkpointing") is True
        or "_checkpoint_wrapped_module" in wrapper._modules
        for inner in wrapper.modules()
    }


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
    """The name, weight shape and kind of each recognised matmul that is not in `linears`."""
    for name, module in modules.items():
        if name in linears:
            continue
        if isinstance(module, FrozenLinear):
            yield name, tuple(module.weight.shape), FROZEN
            continue
        if isinstance(module, _CONVOLUTIONS):
            kind = "a convolution"
        elif isinstance(module, _RECURRENT):
            kind = "a recurrent layer"
        elif isinstance(module, nn.Bilinear):
            kind = f"a bare parameter of {type(module).__name__}"
        elif is_router(name, modules):
            kind = ROUTER
        elif "norm" in name.rpartition(".")[2]:
            continue
        elif "expert" in name.rpartition(".")[2] or "Expert" in type(module).__name__:
            kind = "fused expert weights, without transformers' experts interface"
        else:
            continue
        for own, parameter in module.named_parameters(recurse=False):
            if not nn.parameter.is_lazy(parameter) and parameter.dim() > 1 and "bias" not in own:
                yield join(name, "" if own == "weight" else own), tuple(parameter.shape), kind


def token_share(name: str, modules: Mapping[str, nn.Module], groups: int = 0) -> float:
    """The part of all tokens that a weight sees: less than all only among routed experts.

    `groups` is the number of matrices in a stacked weight. Each token goes to one of them, unless
    a module nearby says to how many.
    """
    parts = name.split(".")
    if "experts" not in parts and not groups:
        return 1.0
    block = modules[".".join(parts[: parts.index("experts") if "experts" in parts else -1])]
    experts = getattr(block, "experts", None)

    def setting(*names: str) -> int:
        owners = [block, *block.children()]
        configs = [getattr(owner, "config", None) for owner in owners]
        values = (getattr(owner, key, None) for owner in owners + configs for key in names)
        return next((value for value in values if isinstance(value, int)), 0)

    listed = isinstance(experts, nn.ModuleList | nn.ModuleDict)
    count = groups or (len(experts) if listed else setting("num_experts"))  # type: ignore[arg-type]
    chosen = setting(*_CHOSEN_EXPERTS) or int(groups > 0)
    return chosen / count if 0 < chosen <= count else 1.0
