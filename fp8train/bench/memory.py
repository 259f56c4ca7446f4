"""The bytes that Hugging Face's Llama block and experts save for backward, counted by storage."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8train.bench.mixtures import MODELS, Mixture, has_transformers, plain_experts, route
from fp8train.bench.timing import Row
from fp8train.conversion.convert import convert
from fp8train.recipes import DelayedScaling
from fp8train.recipes.names import RECIPES

_META = torch.device("meta")


class Saved(NamedTuple):
    per_token: float  # activations
    per_parameter: float  # quantized weights: what is saved however few the tokens


def saved_bytes(module: nn.Module, *args: Tensor, **kwargs: object) -> int:
    """Parameters are there anyway, so they do not count."""
    storages: dict[int, torch.UntypedStorage] = {}  # by identity: on `meta` all addresses are 0

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        module(*args, **kwargs)
    held = {parameter.untyped_storage()._cdata for parameter in module.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in held)


def llama_block(recipe: DelayedScaling | None, fuse: bool = False, width: int = 512) -> Saved:
    """With Llama 3's proportions and bf16 parameters. Two token counts part the two kinds."""
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_attention_heads=width // 128,
        num_key_value_heads=width // 512,
        attn_implementation="sdpa",
    )
    block = LlamaDecoderLayer(config, 0).bfloat16()
    if recipe is not None:
        convert(block, recipe, backend="reference", fuse=fuse)

    def measure(tokens: int) -> int:
        x = torch.randn(1, tokens, width, dtype=torch.bfloat16, requires_grad=True)
        angles = torch.ones(1, tokens, 128, dtype=torch.bfloat16)
        return saved_bytes(block, x, position_embeddings=(angles, angles))

    few, many = measure(32), measure(64)
    parameters = sum(parameter.numel() for parameter in block.parameters())
    return Saved((many - few) / 32, (2 * few - many) / parameters)


def experts_activations(mixture: Mixture, recipe: str | None) -> int:
    """In bf16, on `meta`. Padding counts. Weights do not: they are cast again in backward."""
    experts = plain_experts(mixture, _META, torch.bfloat16)
    if recipe is not None:
        convert(experts, {"name": recipe, "recompute_weight": True})
    x = torch.zeros(mixture.tokens, mixture.hidden, dtype=torch.bfloat16, device=_META)
    ids, weights = route(mixture, _META)
    return saved_bytes(experts, x.requires_grad_(), ids, weights.bfloat16().requires_grad_())


def experts_costs() -> list[Row]:
    if not has_transformers():
        return [{"case": "saved by experts", "note": "transformers is not installed"}]
    plain = {name: experts_activations(mixture, None) for name, mixture in MODELS.items()}
    return [
        {
            "case": f"saved by {recipe} experts, {name}",
            "shape": tuple(mixture),
            "bytes": {"ours": experts_activations(mixture, recipe), "bf16 grouped_mm": plain[name]},
        }
        for recipe in RECIPES
        for name, mixture in MODELS.items()
    ]


def costs() -> list[Row]:
    if not has_transformers():
        return [{"case": "saved activations", "note": "transformers is not installed"}]
    plain, ours = llama_block(None), llama_block(DelayedScaling())
    lean = llama_block(DelayedScaling(recompute_weight=True), fuse=True)
    figures = [
        ("saved activations, Llama block", ours.per_token / plain.per_token, "× bf16's"),
        ("  with fuse=True", lean.per_token / plain.per_token, "× bf16's"),
        ("saved FP8 weights", ours.per_parameter, "bytes per parameter"),
        ("  with recompute_weight=True", lean.per_parameter, "bytes per parameter"),
    ]
    return [{"case": case, "value": round(value, 3), "unit": unit} for case, value, unit in figures]
