"""The FP8 format of DeepSeek and Qwen: `quant_method: fp8`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts import tensors
from fp8train.checkpoint.layouts.reader import Reader
from fp8train.formats.scheme import ceil_div

NAME = "deepseek"

# It multiplies to dequantize, despite its name.
_SCALES = "weight_scale_inv"


def read(reader: Reader, config: Mapping[str, Any]) -> Contents:
    block = config.get("weight_block_size")
    kind = {"None": "tensor", "[128, 128]": "block", "[1, 32]": "mxfp8"}.get(str(block))
    if kind is None:
        raise reader.unsupported("weight_block_size", block)
    for stem in reader.stems(_SCALES, "weight_scale"):
        scales = _SCALES if stem + _SCALES in reader.rest else "weight_scale"
        static = "activation_scale" if f"{stem}activation_scale" in reader.rest else "input_scale"
        reader.add(stem, [kind], scales=scales, static_input=static)
    return reader.finish(NAME)


def tensor_names(key: str, kind: str) -> tensors.Names:
    return tensors.tensor_names(key, kind)._replace(scales=key.removesuffix("weight") + _SCALES)


def is_misread(rows: int) -> bool:
    """To dequantize, transformers divides the rows evenly among the scales, wherever it can."""
    blocks = ceil_div(rows, 128)
    return blocks > 1 and rows % 128 != 0 and rows % blocks == 0


def config_for(unquantized: Sequence[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        # transformers reads the first list, and vLLM the second.
        "modules_to_not_convert": list(unquantized),
        "ignored_layers": list(unquantized),
    }
