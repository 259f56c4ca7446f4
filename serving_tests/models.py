"""Tiny models of real architectures, with random weights."""

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def _llava():
    vision = tf.CLIPVisionConfig(
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=28,
        patch_size=14,
        hidden_act="gelu",  # vLLM's quick_gelu needs its C++ extension
    )
    return tf.LlavaConfig(
        text_config=tf.LlamaConfig(**SIZES),
        vision_config=vision,
        image_token_index=255,
        vision_feature_layer=-1,
    )


CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**SIZES, attention_bias=True),
    "llava": _llava,
    "qwen3_5": lambda: tf.Qwen3_5TextConfig(
        **SIZES,
        head_dim=64,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=16,
        linear_key_head_dim=64,
        linear_value_head_dim=16,
    ),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(
        **SIZES, head_dim=64, moe_intermediate_size=128, num_experts=4, num_experts_per_tok=2
    ),
    "mixtral": lambda: tf.MixtralConfig(**SIZES, num_local_experts=4),
    # vLLM runs this mixture through its transformers backend.
    "olmoe": lambda: tf.OlmoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, eos_token_id=2),
    # The default ranks give kv_a_proj_with_mqa the published model's 576 rows.
    "deepseek_v3": lambda: tf.DeepseekV3Config(
        **SIZES | {"num_attention_heads": 2},
        q_lora_rank=128,
        first_k_dense_replace=1,
        moe_intermediate_size=128,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    ),
}


def pretrained(name, folder):
    """A bf16 model, loaded from the `folder` that this writes with the published tensor names.

    Every matrix, expert and row has a range of its own, so that a misplaced scale shows.
    """
    torch.manual_seed(0)
    auto = tf.AutoModelForImageTextToText if name == "llava" else tf.AutoModelForCausalLM
    model = auto.from_config(CONFIGS[name](), dtype=torch.bfloat16)
    for tensor in model.state_dict().values():
        tensor.normal_(mean=float(tensor.dim() == 1), std=0.03)
        for leading in range(tensor.dim()):
            shape = tensor.shape[:leading] + (1,) * (tensor.dim() - leading)
            tensor *= torch.empty(shape).uniform_(-1, 1).exp2()
    model.save_pretrained(folder)
    if name == "llava":
        tensors = load_file(file := folder / "model.safetensors")
        tower = "vision_tower.", "vision_tower.vision_model."
        save_file({key.replace(*tower): value for key, value in tensors.items()}, file)
    return auto.from_pretrained(folder)


def batch(model):
    ids = torch.randint(3, 255, (2, 16))
    if model.config.model_type != "llava":
        return {"input_ids": ids, "labels": ids}
    ids[:, :4] = model.config.image_token_index
    pixels = torch.randn(2, 3, 28, 28, dtype=torch.bfloat16)
    return {"input_ids": ids, "labels": ids, "pixel_values": pixels}


def distance(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())
