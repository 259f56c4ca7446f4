"""The FP8 format of DeepSeek and Qwen: `quant_method: fp8`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts import tensors
from fp8train.checkpoint.layouts.fitting import Kind, block_of
from fp8train.checkpoint.layouts.reader import Reader
from fp8train.formats.scheme import ceil_div

NAME = "deepseek"

# It multiplies to dequantize, despite its name.
_SCALES = "weight_scale_inv"


def read(reader: Reader, config: Mapping[str, Any]) -> Contents:
    given = config.get("weight_block_size")
    if (block := block_of(given)) is None and given is not None:
        raise reader.unsupported("weight_block_size", given)
    # A layer may have coarser scales than the config says, and experts may be MXFP4.
    kinds: list[Kind] = ["tensor", "row", "block"] if block is None else [block, "tensor", "row"]
    if block == (1, 32) or str(config.get("quant_method")).lower() == "mxfp8":
        kinds.insert(0, "mxfp8")
    names = (_SCALES, "weight_scale", "qscale_weight")
    keys = reader.weights_with(*names)
    # DeepSeek-V4's name for the scales is also that of many a norm's weight.
    for key in reader.weights_with("scale"):
        if key in reader.rest and reader.rest[key].dtype.itemsize == 1 and key not in keys:
            keys.append(key)
    tables = tuple(f"{name}.weight" for name in config.get("modules_to_convert") or ())
    by_row = _halved_stacks(reader, keys) if block is None else {}
    for key in keys:
        reader.add(
            key,
            [by_row[key]] if key in by_row else [*kinds, "mxfp4"],
            scales=(*names, "scale"),
            static_input=("activation_scale", "input_scale", "act_scale", "qscale_act"),
            dequantize=key.endswith(tables),  # embeddings, which cannot be frozen
        )
    return reader.finish(NAME)


def _halved_stacks(reader: Reader, keys: Sequence[str]) -> dict[str, Kind]:
    """The blocks of stacks whose gate and up halves have a scale each, and of their down stacks.

    Both become scaled per row, since a module is frozen only if its stacks have one scheme.
    """
    blocks: dict[str, Kind] = {}
    for key in keys:
        down = key.removesuffix("gate_up_proj") + "down_proj"
        scales = reader.rest.get(f"{key}_scale_inv")
        if key.endswith("gate_up_proj") and down in keys and scales and scales.shape[1:] == (2, 1):
            for name, parts in ((key, 2), (down, 1)):
                rows, cols = reader.rest[name].shape[-2:]
                blocks[name] = (max(rows // parts, 1), cols)
    return blocks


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
