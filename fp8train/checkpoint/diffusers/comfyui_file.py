"""Writing ComfyUI's file. It cannot be sharded, so each tensor is made only as it is written."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from fp8train.checkpoint.contents import Layer, Plain, compact
from fp8train.checkpoint.storage import paths
from fp8train.checkpoint.storage.parts import Streamed, raw_bytes
from fp8train.checkpoint.storage.paths import Location
from fp8train.checkpoint.storage.safetensors_io import serialize
from fp8train.formats import CompactTensor
from fp8train.formats.record import Record
from fp8train.formats.swizzle import tile_counts
from fp8train.kernels import layout

_PER_TENSOR = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


class _Deferred(Streamed):
    """A tensor of one part, which is the whole."""

    def pieces(self) -> Iterator[memoryview]:
        yield raw_bytes(self.part(0))


def write(entries: Mapping[str, Layer | Plain], file: Location) -> None:
    """Replace `file` in one step."""

    # A layer's codes and block scales are neighbours in the file, and so share one read.
    @functools.lru_cache(1)
    def read(key: str) -> CompactTensor:
        layer = entries[key]
        assert isinstance(layer, Layer)
        return compact([layer.read()])[0]

    tensors: dict[str, Plain] = {}
    for key, entry in entries.items():
        if isinstance(entry, Plain):
            tensors[key] = entry
        else:
            own = _layer_tensors(entry.record, functools.partial(read, key))
            tensors |= {key.removesuffix("weight") + name: one for name, one in own.items()}
    deferred = {name: _deferred(name, one) for name, one in tensors.items()}
    with paths.staged(file.parent, [file.name]) as put:
        put(file.name, serialize(deferred, {}))


def _deferred(name: str, plain: Plain) -> _Deferred:
    return _Deferred(name, plain.dtype, plain.shape, lambda _: plain.read())


def _layer_tensors(record: Record, read: Callable[[], CompactTensor]) -> dict[str, Plain]:
    """By their names within the layer. Every scale multiplies, and a scalar has no dimensions."""
    scheme, (rows, cols), static = record.scheme, record.shape, record.static_input
    description: dict[str, str | bool] = {"format": scheme.kind}
    shape = (rows, scheme.row_bytes(cols))
    tensors = {"weight": Plain(scheme.dtype, shape, lambda: _codes(read()))}
    if scheme.swizzled:
        down, across = tile_counts(*scheme.scale_shape(rows, cols))
        tensors["weight_scale"] = Plain(
            scheme.scale_dtype,
            (down * 128, across * 4),
            lambda: layout.swizzle_scales(read().scales.cpu(), backend="reference"),
        )
    else:
        description["format"] = _PER_TENSOR[scheme.element]
        tensors["weight_scale"] = Plain(torch.float32, (), lambda: read().scales)
        if static is None:
            # ComfyUI would otherwise cast the inputs with a scale of 1, and clip them at 448.
            description["full_precision_matrix_mult"] = True
    if scheme.kind == "nvfp4":
        tensors["weight_scale_2"] = Plain(torch.float32, (), lambda: _global_scale(record, read()))
        static = None if static is None else 1 / static
    if static is not None:
        tensors["input_scale"] = _constant(static, torch.float32)
    tensors["comfy_quant"] = _constant(list(json.dumps(description).encode()), torch.uint8)
    return tensors


def _codes(matrix: CompactTensor) -> Tensor:
    """ComfyUI has the even E2M1 element in the high nibble."""
    return matrix.data << 4 | matrix.data >> 4 if matrix.scheme.element == "e2m1" else matrix.data


def _global_scale(record: Record, matrix: CompactTensor) -> Tensor:
    if (exact := record.reciprocals.get("weight_global_scale")) is not None:
        return _constant(exact, torch.float32).read()
    assert matrix.global_gain is not None
    return matrix.global_gain.reciprocal()


def _constant(value: float | list[int], dtype: torch.dtype) -> Plain:
    tensor = torch.tensor(value, dtype=dtype, device="cpu")
    return Plain(dtype, tuple(tensor.shape), lambda: tensor)
