"""Telling the user which loaders will not take an export, or will run it otherwise than we did."""

from collections.abc import Collection

import torch

from fp8train.checkpoint.contents import Contents, Layer
from fp8train.checkpoint.layouts import deepseek
from fp8train.checkpoint.notes import Notes

_PER_TENSOR = ("delayed", "current")
_STATIC = (
    "static input scales stop llama.cpp's converter and vLLM's fallback kernel; "
    "--recipe current exports the same weights without them"
)
_STATIC_EXPERTS = (
    "experts' static input scales stop llama.cpp's converter and vLLM's weight reload; "
    "--recipe current exports the same weights without them"
)
_RAGGED = (
    "its last block is ragged, as in DeepSeek-V3; vLLM loads that, but transformers refuses it "
    "wherever it dequantizes, as on a CPU"
)
_SERVERS_ONLY = "for servers only, since transformers refuses or misreads"
_UNCAST = (
    "transformers before 5.21 leaves fp32 tensors and scales that it renames in fp32, and then "
    "raises; upgrade it, or call .bfloat16() on the model that it loads"
)
_MIXED = (
    "mixes schemes, which transformers loads by default but not with dequantize=True; "
    "--recipe gives all layers one"
)


def note_limits(disk: Contents, format: str, experts: Collection[str], note: Notes) -> None:
    """`experts` has the keys of single experts' weights, quantized or not."""
    dense = set()
    for key, layer in disk.layers.items():
        record, kind = layer.record, layer.record.scheme.kind
        static = record.static_input is not None
        if not static and (record.recipe.get("name") in _PER_TENSOR or kind == "nvfp4"):
            how = "stay in high precision" if kind == "nvfp4" else "are dynamic, per token"
            note(f"no history gives a static input scale, so activations {how}", key)
        if static and kind != "nvfp4":
            note(_STATIC_EXPERTS if key in experts else _STATIC, key)
        if format == deepseek.NAME and record.shape[0] > 128 and record.shape[0] % 128:
            note(_RAGGED, key)
        if key not in experts:
            dense.add(kind)
        elif format != deepseek.NAME and kind not in ("tensor", "row"):
            remedy = "--format deepseek" if kind == "block" else "--recipe rowwise"
            note(f"{_SERVERS_ONLY} {kind} experts in this format; for it use {remedy}", key)
    plain = [key for key in experts if not isinstance(disk.entries[key], Layer)]
    for key in plain if "nvfp4" in dense else ():
        note(f"{_SERVERS_ONLY} unquantized experts beside NVFP4; for it use --recipe rowwise", key)
    if len(dense) > 1:
        note(_MIXED, disk.origin)


def note_uncast(disk: Contents, renamed: Collection[str], note: Notes) -> None:
    """Only where the installed transformers has that fault."""
    from transformers.quantizers.base import HfQuantizer

    for key in () if hasattr(HfQuantizer, "get_new_dtype") else renamed:
        entry = disk.entries[key]
        if isinstance(entry, Layer) or getattr(entry, "dtype", None) == torch.float32:
            note(_UNCAST, key)
