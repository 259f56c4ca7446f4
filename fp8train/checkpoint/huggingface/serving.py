"""What servers need of quantized layers, beyond the layout of each. Keys are those on disk."""

from collections.abc import Container, Mapping

import torch

from fp8train.checkpoint import rows
from fp8train.checkpoint.contents import Contents, Layer, Note
from fp8train.conversion.architectures import joined_by_servers


def keep_servable(
    contents: Contents, widths: Mapping[str, int], experts: Container[str], note: Note
) -> None:
    """`widths` has the input features of the linear layers that a server might fuse, by name."""
    entries, per_row = contents.entries, False
    for names, certain in joined_by_servers(widths):
        per_row |= _prepare_group(contents, names, certain, note)
    dense = {key: layer for key, layer in contents.layers.items() if key not in experts}
    if per_row or any(_kind(layer) == "row" for layer in dense.values()):
        # A server would requantize a group to its largest scale. One per row keeps the bytes.
        entries |= {key: rows.per_row(layer) for key, layer in dense.items()}
    for key, layer in contents.layers.items():
        if key in experts:
            entries[key] = _as_expert(key, layer, note)


def _prepare_group(contents: Contents, names: list[str], certain: bool, note: Note) -> bool:
    """Give it one scheme, input scale and global scale. Returns whether it needs row scales."""
    entries, keys = contents.entries, [f"{name}.weight" for name in names]
    layers = {key: entry for key in keys if isinstance(entry := entries[key], Layer)}
    if not layers:
        return False
    label = "+".join([names[0], *(name.rpartition(".")[2] for name in names[1:])])
    since = "since servers fuse them" if certain else "since servers may fuse them"
    if reason := _why_unfusable(list(layers.values()), len(keys), certain):
        note(f"written in high precision, {since} and {reason}", label)
        entries |= {k: v.unquantized(torch.bfloat16, master=True) for k, v in layers.items()}
        return False
    if shared := rows.share_global_gain(layers):
        note(f"requantized under one global scale, {since}", label)
        layers |= shared
    widest = rows.widest_input(list(layers.values()))
    entries |= {key: layer.noting(static_input=widest) for key, layer in layers.items()}
    return _kind(layers[keys[0]]) in ("tensor", "row")


def _as_expert(key: str, layer: Layer, note: Note) -> Layer:
    """vLLM pairs static input scales with per-tensor weights, and per-token ones with rows."""
    if layer.record.static_input is None:
        return rows.per_row(layer)
    if _kind(layer) != "row":
        return layer
    note("activations are per token, since servers take no static scale for experts' rows", key)
    return layer.noting(static_input=None)


def _kind(layer: Layer) -> str:
    return layer.record.scheme.kind


def _why_unfusable(layers: list[Layer], members: int, in_order: bool) -> str | None:
    kinds = {_kind(layer).replace("tensor", "row") for layer in layers}
    if len(layers) < members:
        return "only some were quantized"
    if len(kinds) > 1:
        return "their schemes differ"
    followed = layers[:-1] if in_order else layers
    if kinds == {"block"} and any(layer.record.shape[0] % 128 for layer in followed):
        return "their blocks of 128 rows would not line up"
    return None
