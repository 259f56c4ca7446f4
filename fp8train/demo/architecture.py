"""The demo model as one of transformers' own: Llama if it is dense, and otherwise Qwen2-MoE.

Mixtral renormalises the chosen experts' weights, and Qwen3-MoE and OLMoE normalise queries and
keys. Qwen2-MoE need do neither. It has attention biases and a shared expert, which get zeros.
"""

import functools
import re
import warnings
from typing import Any

import torch

from fp8train.checkpoint.contents import Contents, Entry, Layer, Plain
from fp8train.checkpoint.rows import cut
from fp8train.demo.config import ModelConfig
from fp8train.demo.model import NORM_EPS, ROPE_BASE, VOCABULARY

_OUTER = {
    "embedding.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "lm_head.weight": "lm_head.weight",
}
_BLOCK = {
    "attention.qkv.0.weight": "input_layernorm.weight",
    "attention.o_proj.weight": "self_attn.o_proj.weight",
    "mlp_norm.weight": "post_attention_layernorm.weight",
}
_DENSE = {key: key for key in (f"mlp.{name}_proj.weight" for name in ("gate", "up", "down"))}
_MIXTURE = {
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.gate_up_proj.weight": "mlp.experts.gate_up_proj",
    "mlp.down_proj.weight": "mlp.experts.down_proj",
}


def config_for(shape: ModelConfig) -> dict[str, Any]:
    """The contents of `config.json`."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": shape.width,
        "intermediate_size": shape.hidden,
        "num_hidden_layers": shape.depth,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "max_position_embeddings": shape.context,
        "hidden_act": "silu",
        "rms_norm_eps": NORM_EPS,
        "rope_parameters": {"rope_type": "default", "rope_theta": float(ROPE_BASE)},
        "tie_word_embeddings": False,
        # Llama's defaults would end a text at the byte 2.
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if not shape.experts:
        return config
    return config | {
        "model_type": "qwen2_moe",
        "architectures": ["Qwen2MoeForCausalLM"],
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.top_k,
        "norm_topk_prob": False,
        "moe_intermediate_size": shape.hidden,
        "shared_expert_intermediate_size": _shared_width(shape),
    }


def renamed(contents: Contents, shape: ModelConfig) -> Contents:
    """A `ByteModel`'s tensors under the names that transformers gives them in memory."""
    entries = {new: contents.entries[old] for old, new in _OUTER.items()}
    for index in range(shape.depth):
        block = _block(contents.beneath(f"blocks.{index}.").entries, shape)
        entries |= {f"model.layers.{index}.{key}": entry for key, entry in block.items()}
    # A cut keeps a quantized matrix's bytes unless it runs across its blocks.
    joint = sum(".qkv." in key for key in contents.layers)
    parts = [entry for key, entry in entries.items() if re.search(r"\.[qkv]_proj\.", key)]
    if sum(isinstance(part, Layer) for part in parts) < 3 * joint:
        warnings.warn(
            "q_proj, k_proj and v_proj are written in high precision, since they were one matrix "
            f"whose blocks of 128 rows do not end at model.width={shape.width}",
            stacklevel=2,
        )
    return Contents(contents.origin, contents.format, entries, files=contents.files)


def _block(ours: dict[str, Entry], shape: ModelConfig) -> dict[str, Entry]:
    names, width = _BLOCK | (_MIXTURE if shape.experts else _DENSE), shape.width
    block = {new: ours[old] for old, new in names.items()}
    qkv = ours["attention.qkv.1.weight"]
    assert isinstance(qkv, Layer | Plain)
    for index, name in enumerate("qkv"):
        block[f"self_attn.{name}_proj.weight"] = cut(qkv, index * width, (index + 1) * width)
    if shape.experts:
        shared = _shared_width(shape)
        block |= {f"self_attn.{name}_proj.bias": _zeros(width) for name in "qkv"}
        block |= {
            "mlp.shared_expert.gate_proj.weight": _zeros(shared, width),
            "mlp.shared_expert.up_proj.weight": _zeros(shared, width),
            "mlp.shared_expert.down_proj.weight": _zeros(width, shared),
            "mlp.shared_expert_gate.weight": _zeros(1, width),
        }
    return block


def _shared_width(shape: ModelConfig) -> int:
    """Small, yet a whole number of blocks in every scheme that the routed experts can take."""
    return min(shape.hidden, 128)


def _zeros(*shape: int) -> Plain:
    return Plain(torch.bfloat16, shape, functools.partial(torch.zeros, shape, dtype=torch.bfloat16))
