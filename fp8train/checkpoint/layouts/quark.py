"""AMD Quark's Hugging Face export: `quant_method: quark`."""

from collections.abc import Mapping
from typing import Any

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts.fitting import Kind, block_of
from fp8train.checkpoint.layouts.reader import Reader

NAME = "quark"


def read(reader: Reader, config: Mapping[str, Any]) -> Contents:
    # A rotation may also apply to the inputs, so the weights alone would give another model.
    if "rotation" in str(algorithms := config.get("algo_config")).lower():
        raise reader.unsupported("algo_config", algorithms)
    groups = [config.get("global_quant_config")]
    for name in ("layer_quant_config", "layer_type_quant_config"):
        groups += overrides.values() if isinstance(overrides := config.get(name), dict) else ()
    weights = [group.get("weight") if isinstance(group, dict) else group for group in groups]
    kinds = [_kind(reader, weight) for weight in weights if weight is not None]
    for key in reader.weights_with("weight_scale"):
        reader.add(key, list(dict.fromkeys(kinds)))
    return reader.finish(NAME)


def _kind(reader: Reader, weight: Any) -> Kind:
    if isinstance(weight, dict) and weight.get("dtype") in ("fp8_e4m3", "fp8_e5m2"):
        scope = weight.get("qscheme")
        if scope == "per_tensor":
            return "tensor"
        if scope == "per_channel" and weight.get("ch_axis", 0) == 0:
            return "row"
        if scope == "per_block" and (block := block_of(weight.get("block_size"))):
            return block
    raise reader.unsupported("the weights' quant_config", weight)
