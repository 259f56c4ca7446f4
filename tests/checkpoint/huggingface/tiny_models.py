"""Any architecture of transformers at a tiny size, and its folders as they are published."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

_WIDTHS = ("hidden_size", "d_model", "embed_dim", "out_hidden_size", "projection_dim", "n_embd")
_INNER = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "d_ff")
_HEADS = ("num_attention_heads", "num_key_value_heads", "num_heads", "n_head")
_HEADS += ("encoder_attention_heads", "decoder_attention_heads")
_DEPTHS = ("num_hidden_layers", "depth", "encoder_layers", "decoder_layers", "num_layers")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_SIZES = dict.fromkeys(_WIDTHS, 32) | dict.fromkeys(_INNER, 48) | dict.fromkeys(_HEADS, 2)
_SIZES |= dict.fromkeys(_DEPTHS, 2) | dict.fromkeys(_EXPERTS, 3)
_SIZES |= {"vocab_size": 64, "pad_token_id": 0, "head_dim": 16, "num_experts_per_tok": 2}
_SIZES |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "kv_lora_rank": 16}
_SIZES |= {"q_lora_rank": 16, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_SIZES |= {"intermediate_size_mlp": 48, "max_position_embeddings": 64}


def _shrunk(fields):
    small = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            value = _shrunk(value)
        elif type(value) is int:
            value = _SIZES.get(key, value)
        elif isinstance(value, list) and len(value) == fields.get("num_hidden_layers"):
            value = [value[0], value[-1]]
        small[key] = value
    return small


def tiny_config(name):
    kind = getattr(transformers, name).config_class
    return kind.from_dict(_shrunk(kind().to_dict()))


def tiny(name):
    """The class of that name in bf16, with no two tensors alike."""
    torch.manual_seed(0)
    model = getattr(transformers, name)(tiny_config(name)).bfloat16().eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return model


def publish(model, folder, encode, config, chosen=lambda key: key.endswith("_proj.weight")):
    """`save_pretrained`, with some matrices quantized. Returns a twin folder of their values.

    `encode` gives a matrix's tensors by suffix, and the values that they stand for.
    """
    twin = folder.with_name(f"{folder.name}-values")
    for place in (folder, twin):
        model.save_pretrained(place)
    tensors, values = (load_file(folder / "model.safetensors") for _ in range(2))
    for key in [key for key, value in tensors.items() if value.dim() == 2 and chosen(key)]:
        parts, values[key] = encode(tensors.pop(key).float())
        tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    save_file(values, twin / "model.safetensors", {"format": "pt"})
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(fields))
    return twin
