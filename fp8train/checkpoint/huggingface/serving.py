"""What servers need of quantized layers, beyond the layout of each."""

import dataclasses
from collections.abc import Callable, Iterable

import torch

from fp8train.checkpoint.contents import Contents, Layer, compact
from fp8train.checkpoint.layouts.tensors import scalar
from fp8train.conversion.architectures import sibling_groups
from fp8train.formats import CompactTensor, QuantizedTensor, Scheme
from fp8train.kernels import dispatch
from fp8train.kernels.interface import Delayed
from fp8train.kernels.reference.rounding import finite_amax, gain_for

Note = Callable[[str, str], None]  # what happened, and to which layer


def fused_groups(keys: Iterable[str]) -> list[list[str]]:
    """The weights that servers join into one matrix, in the order in which they stack them."""
    names = (key.removesuffix(".weight") for key in keys if key.endswith(".weight"))
    return [
        [f"{name}.weight" for name in found]
        for _, siblings, found in sibling_groups(names)
        if siblings.joined_by_servers and len(found) > 1
    ]


def keep_servable(contents: Contents, note: Note) -> None:
    """Give each fused group one scheme, one input scale and one tensor-wide weight scale."""
    entries, per_row = contents.entries, False
    for keys in fused_groups(entries):
        layers = {key: entry for key in keys if isinstance(entry := entries[key], Layer)}
        if not layers:
            continue
        names = [key.removesuffix(".weight") for key in keys]
        label = "+".join([names[0], *(name.rpartition(".")[2] for name in names[1:])])
        if reason := _why_unfusable(list(layers.values()), len(keys)):
            note(f"written in high precision, since servers fuse them and {reason}", label)
            entries |= {k: v.unquantized(torch.bfloat16, master=True) for k, v in layers.items()}
            continue
        kind = next(iter(layers.values())).record.scheme.kind
        if kind == "nvfp4" and (shared := _share_global_gain(layers)):
            note("requantized under one global scale, since servers fuse them", label)
            layers |= shared
        statics = [layer.record.static_input for layer in layers.values()]
        known = [value for value in statics if value is not None]
        widest = (min if kind == "nvfp4" else max)(known) if known == statics else None
        entries |= {key: layer.noting(static_input=widest) for key, layer in layers.items()}
        per_row = per_row or kind in ("tensor", "row")
    kinds = {layer.record.scheme.kind for layer in contents.layers.values()}
    if per_row or "row" in kinds:
        # A server would requantize a group to its largest scale. One per row keeps the bytes.
        entries |= {k: _per_row(v) for k, v in contents.layers.items() if _kind(v) == "tensor"}


def _kind(layer: Layer) -> str:
    return layer.record.scheme.kind


def _why_unfusable(layers: list[Layer], members: int) -> str | None:
    kinds = {_kind(layer).replace("tensor", "row") for layer in layers}
    if len(layers) < members:
        return "only some were quantized"
    if len(kinds) > 1:
        return "their schemes differ"
    if kinds == {"block"} and any(layer.record.shape[0] % 128 for layer in layers[:-1]):
        return "their blocks of 128 rows would not line up"
    return None


def _per_row(layer: Layer) -> Layer:
    scheme, shape = Scheme("row"), layer.record.shape

    def read() -> CompactTensor:
        (matrix,) = compact([layer.read()])
        return CompactTensor(matrix.data, matrix.scales.repeat(shape[0], 1), scheme, shape)

    return dataclasses.replace(layer.noting(scheme=scheme), read=read)


def _share_global_gain(layers: dict[str, Layer]) -> dict[str, Layer]:
    """The members that must be quantized again, under the group's smallest gain."""
    gains = {key: _global_gain(layer) for key, layer in layers.items()}
    shared = min(gains.values())
    return {key: _with_gain(layer, shared) for key, layer in layers.items() if gains[key] != shared}


def _global_gain(layer: Layer) -> float:
    if layer.master is not None:
        return float(gain_for(finite_amax(layer.master()).float(), layer.record.scheme.largest))
    gain = layer.read().global_gain
    assert gain is not None
    return float(gain)


def _with_gain(layer: Layer, gain: float) -> Layer:
    def read() -> QuantizedTensor:
        matrix = (layer.master or layer.dequantize)()
        frozen = Delayed(scalar(gain).to(matrix.device), None, 0.0)
        cast = dispatch.cast(matrix, layer.record.scheme, None, "reference", delayed=frozen)
        assert cast.rowwise is not None
        return cast.rowwise

    return dataclasses.replace(layer.noting(reciprocals={}), read=read)
