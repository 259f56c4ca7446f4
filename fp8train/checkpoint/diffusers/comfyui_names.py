"""What ComfyUI calls the tensors of each architecture, and what it assumes of its config.

ComfyUI can translate diffusers' names itself, but only those of weights and biases. It would drop
every scale and load the bare codes, so a quantized file needs ComfyUI's own names.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# ComfyUI's name, and diffusers' name or the names that ComfyUI joins, in order. A name is a module
# or a whole key, and `#` is the number of a block.
Names = Mapping[str, str | tuple[str, ...]]


@dataclass(frozen=True)
class Architecture:
    names: Names | None  # None: the same as in diffusers
    fixed: Mapping[str, Any]  # settings that ComfyUI does not read from the file
    measured: tuple[str, ...] = ()  # weights whose stored width ComfyUI takes for a setting
    swapped: tuple[str, ...] = ()  # modules whose two halves of outputs are in the other order
    markers: Mapping[str, str] = field(default_factory=dict)  # an empty tensor for a true setting

    def sources(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """Each of ComfyUI's keys, with those of diffusers that it is made of."""
        if self.names is None:
            return {key: [key] for key in keys}
        places = {
            part: (name, position)
            for name, parts in self.names.items()
            for position, part in enumerate([parts] if isinstance(parts, str) else parts)
        }
        found: dict[str, dict[int, str]] = {}
        for key in keys:
            block = re.match(r"(\w+\.)(\d+)(\..+)", key)
            pattern = f"{block[1]}#{block[3]}" if block else key
            module = pattern if pattern in places else pattern.rpartition(".")[0]
            if module not in places:
                raise ValueError(f"tensor {key!r} has no known name in ComfyUI; use --format bf16")
            name, position = places[module]
            name += pattern.removeprefix(module)
            found.setdefault(name.replace("#", block[2] if block else ""), {})[position] = key
        return {name: [parts[at] for at in sorted(parts)] for name, parts in found.items()}


def _within(theirs: str, ours: str, names: Names) -> Names:
    return {
        f"{theirs}.{name}": (
            f"{ours}.{parts}" if isinstance(parts, str) else tuple(f"{ours}.{p}" for p in parts)
        )
        for name, parts in names.items()
    }


def _embedder(theirs: str, ours: str) -> Names:
    return _within(theirs, ours, {"in_layer": "linear_1", "out_layer": "linear_2"})


def _double_blocks(names: Names) -> Names:
    attention: Names = {
        "img_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
        "img_attn.proj": "attn.to_out.0",
        "img_attn.norm.query_norm.scale": "attn.norm_q.weight",
        "img_attn.norm.key_norm.scale": "attn.norm_k.weight",
        "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
        "txt_attn.proj": "attn.to_add_out",
        "txt_attn.norm.query_norm.scale": "attn.norm_added_q.weight",
        "txt_attn.norm.key_norm.scale": "attn.norm_added_k.weight",
    }
    return _within("double_blocks.#", "transformer_blocks.#", {**attention, **names})


def _single_blocks(names: Names) -> Names:
    norms = {
        "norm.query_norm.scale": "attn.norm_q.weight",
        "norm.key_norm.scale": "attn.norm_k.weight",
    }
    return _within("single_blocks.#", "single_transformer_blocks.#", {**norms, **names})


_FLUX_ENDS: Names = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    "final_layer.linear": "proj_out",
}

_FLUX = Architecture(
    names={
        **_FLUX_ENDS,
        **_embedder("time_in", "time_text_embed.timestep_embedder"),
        **_embedder("guidance_in", "time_text_embed.guidance_embedder"),
        **_embedder("vector_in", "time_text_embed.text_embedder"),
        **_double_blocks(
            {
                "img_mod.lin": "norm1.linear",
                "img_mlp.0": "ff.net.0.proj",
                "img_mlp.2": "ff.net.2",
                "txt_mod.lin": "norm1_context.linear",
                "txt_mlp.0": "ff_context.net.0.proj",
                "txt_mlp.2": "ff_context.net.2",
            }
        ),
        **_single_blocks(
            {
                "modulation.lin": "norm.linear",
                "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
                "linear2": "proj_out",
            }
        ),
    },
    fixed={
        "attention_head_dim": 128,
        "axes_dims_rope": [16, 56, 56],
        "patch_size": 1,
        "out_channels": 64,
    },
    measured=("img_in.weight", "txt_in.weight", "vector_in.in_layer.weight"),
    swapped=("final_layer.adaLN_modulation.1",),
)

_FLUX2 = Architecture(
    names={
        **_FLUX_ENDS,
        **_embedder("time_in", "time_guidance_embed.timestep_embedder"),
        **_embedder("guidance_in", "time_guidance_embed.guidance_embedder"),
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
        **_double_blocks(
            {
                "img_mlp.0": "ff.linear_in",
                "img_mlp.2": "ff.linear_out",
                "txt_mlp.0": "ff_context.linear_in",
                "txt_mlp.2": "ff_context.linear_out",
            }
        ),
        **_single_blocks({"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}),
    },
    fixed={
        "attention_head_dim": 128,
        "axes_dims_rope": [32, 32, 32, 32],
        "rope_theta": 2000,
        "patch_size": 1,
        "out_channels": 128,
        "mlp_ratio": 3.0,
        "timestep_guidance_channels": 256,
        "eps": 1e-6,
    },
    measured=("img_in.weight", "txt_in.weight"),
    swapped=_FLUX.swapped,
)

_QWEN_IMAGE = Architecture(
    names=None,
    fixed={
        "attention_head_dim": 128,
        "axes_dims_rope": [16, 56, 56],
        "patch_size": 2,
        "out_channels": 16,
        "num_attention_heads": 24,
        "joint_attention_dim": 3584,
        "use_additional_t_cond": False,
        "use_layer3d_rope": False,
    },
    measured=("img_in.weight",),
    markers={"zero_cond_t": "__index_timestep_zero__"},
)

_WAN_ATTENTION: Names = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
}

_WAN = Architecture(
    names={
        "patch_embedding": "patch_embedding",
        "time_embedding.0": "condition_embedder.time_embedder.linear_1",
        "time_embedding.2": "condition_embedder.time_embedder.linear_2",
        "time_projection.1": "condition_embedder.time_proj",
        "text_embedding.0": "condition_embedder.text_embedder.linear_1",
        "text_embedding.2": "condition_embedder.text_embedder.linear_2",
        **_within(
            "img_emb.proj",
            "condition_embedder.image_embedder",
            {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"},
        ),
        **_within("blocks.#.self_attn", "blocks.#.attn1", _WAN_ATTENTION),
        **_within("blocks.#.cross_attn", "blocks.#.attn2", _WAN_ATTENTION),
        "blocks.#.norm3": "blocks.#.norm2",
        "blocks.#.ffn.0": "blocks.#.ffn.net.0.proj",
        "blocks.#.ffn.2": "blocks.#.ffn.net.2",
        "blocks.#.modulation": "blocks.#.scale_shift_table",
        "head.modulation": "scale_shift_table",
        "head.head": "proj_out",
    },
    fixed={
        "attention_head_dim": 128,
        "patch_size": [1, 2, 2],
        "text_dim": 4096,
        "freq_dim": 256,
        "cross_attn_norm": True,
        "eps": 1e-6,
    },
)

ARCHITECTURES = {
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": _FLUX2,
    "QwenImageTransformer2DModel": _QWEN_IMAGE,
    "WanTransformer3DModel": _WAN,
}


def architecture_of(model: Any) -> Architecture:
    """Refuse a model that ComfyUI would reject, or would build as another one."""
    name = type(model).__name__
    if name not in ARCHITECTURES:
        raise ValueError(
            f"{name} cannot be exported as comfyui, since ComfyUI's tensor names are known only "
            f"for {', '.join(ARCHITECTURES)}; use --format bf16"
        )
    config = dict(model.config)
    config["out_channels"] = config["out_channels"] or config["in_channels"]
    for setting, expected in ARCHITECTURES[name].fixed.items():
        value = config.get(setting, expected)  # an earlier diffusers lacks some
        if (list(value) if isinstance(value, tuple) else value) != expected:
            raise ValueError(
                f"this {name} has {setting}={value}, but ComfyUI builds it with {expected} "
                "whatever the file holds; use --format bf16"
            )
    return ARCHITECTURES[name]
