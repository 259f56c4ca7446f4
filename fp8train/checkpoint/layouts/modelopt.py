"""NVIDIA Model Optimizer's Hugging Face export."""

from collections.abc import Mapping
from typing import Any

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts.reader import Reader

NAME = "modelopt"

_SCALES = ("weight_scale_inv", "weight_scale")
_KINDS = {
    "FP8": "tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "row",
    "FP8_PB_WO": "block",
    "FP8_BLOCK_SCALES": "block",
    "MXFP8": "mxfp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}


def read(reader: Reader, config: Mapping[str, Any]) -> Contents:
    """`config` is a `quantization_config`, or the content of hf_quant_config.json."""
    inner = config.get("quantization")
    config = inner if isinstance(inner, dict) else config
    algorithms, layers = [config.get("quant_algo")], config.get("quantized_layers")
    if str(algorithms[0]).upper() == "MIXED_PRECISION" and isinstance(layers, dict):
        algorithms = [v.get("quant_algo") if isinstance(v, dict) else v for v in layers.values()]
    elif algorithms == [None] and config.get("kv_cache_quant_algo"):
        algorithms = []
    for algorithm in algorithms:
        if str(algorithm).upper() not in _KINDS:
            raise reader.unsupported("quant_algo", algorithm)
    kinds = list(dict.fromkeys(_KINDS[str(algorithm).upper()] for algorithm in algorithms))
    for key in reader.weights_with(*_SCALES):
        # Its per-channel export gives each of the stacked experts a single scale.
        stacked = key in reader.rest and len(reader.rest[key].shape) == 3
        own = [*kinds, "tensor"] if stacked and "row" in kinds else kinds
        reader.add(key, own, scales=_SCALES)
    return reader.finish(NAME)
