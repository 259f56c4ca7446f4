"""Assembling layers from another format's tensors, without changing a quantized byte."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8train.checkpoint.contents import Contents, Entry, Layer
from fp8train.checkpoint.layouts.native import plain, positive, take
from fp8train.checkpoint.layouts.tensors import scalar
from fp8train.checkpoint.storage.safetensors_io import F4, Shard, Stored
from fp8train.formats import CompactTensor, Scheme
from fp8train.formats.elements import E4M3, E5M2, FLOAT_DTYPES, decode
from fp8train.formats.record import Record
from fp8train.formats.swizzle import swizzled_size, tile_counts
from fp8train.kernels import layout
from fp8train.recipes import MXFP8, NVFP4, BlockScaling, CurrentScaling, RowwiseScaling

# How a frozen layer quantizes its inputs. Weights of another library are 1×16 blocks in NVFP4.
_RECIPES = {
    "tensor": CurrentScaling(),
    "row": RowwiseScaling(power_of_two=False),
    "block": BlockScaling(power_of_two=False),
    "mxfp8": MXFP8(),
    "nvfp4": NVFP4(square_weight_blocks=False, global_scaling="current"),
}
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_SCALE_DTYPES = {"mxfp8": _E8M0, "nvfp4": (E4M3, torch.uint8), "block": FLOAT_DTYPES + _E8M0}
_SCALARS: list[tuple[int, ...]] = [(1,), (), (1, 1)]
_OTHER_CODES = (F4, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_ATTENTION_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale")
_SCALE_WORDS = ("weight_scale", "weight_global_scale", "scale_weight", "_scale_inv")


class Reader:
    """Each layer takes its tensors out of `rest`; what is left at the end is kept as it is."""

    def __init__(self, origin: str, shards: Sequence[Shard]) -> None:
        self.origin = origin
        self.rest = {name: stored for shard in shards for name, stored in shard.tensors.items()}
        self._layers: dict[str, Entry] = {}

    def stems(self, *suffixes: str) -> list[str]:
        """The layers, each with its trailing dot, that have a tensor of one of these names."""
        parts = (name.rpartition(".") for name in self.rest)
        return list(dict.fromkeys(stem + dot for stem, dot, last in parts if last in suffixes))

    def unsupported(self, what: str, value: Any) -> ValueError:
        return ValueError(
            f"{self.origin}: unknown scheme: {what} is {value!r}; fp8train reads FP8 scaled per "
            "tensor, per row or per 128×128 block, MXFP8 and NVFP4"
        )

    def add(
        self,
        stem: str,
        kinds: Sequence[str],
        *,
        data: str = "weight",
        scales: str = "weight_scale",
        global_scale: str = "weight_scale_2",
        static_input: str = "input_scale",
        multiplies: bool = True,
        tiled: bool = False,
    ) -> None:
        """Add the layer `stem`, in the first of `kinds` that its tensors fit.

        `multiplies` gives the direction of NVFP4's global factors. `tiled` says that one-byte
        scales are swizzled, and that the even E2M1 element is in the high nibble.
        """
        codes, factors = (self._required(stem + name) for name in (data, scales))
        scheme, shape = _fit(codes, factors, kinds, tiled)
        static, gain, reciprocals = None, None, {}
        if stem + static_input in self.rest:
            static = self._scalar(stem + static_input)
        if scheme.kind == "nvfp4":
            gain = self._scalar(stem + global_scale)
            if multiplies:
                reciprocals["weight_global_scale"], gain = gain, float(scalar(gain).reciprocal())
            if multiplies and static is not None:
                reciprocals["input_global_scale"] = static
                static = float(scalar(static).reciprocal())
        elif scheme.kind in ("block", "mxfp8"):
            static = None  # their inputs are scaled block by block

        def read() -> CompactTensor:
            values = codes.read()
            if tiled and scheme.element == "e2m1":
                values = values << 4 | values >> 4
            compact = _compact(factors.read(), scheme, scheme.scale_shape(*shape), tiled)
            return CompactTensor(values, compact, scheme, shape, scalar(gain) if gain else None)

        recipe = _RECIPES[scheme.kind].to_dict()
        record = Record(scheme, shape, recipe, static_input=static, reciprocals=reciprocals)
        self._layers[f"{stem}weight"] = Layer(record, read)

    def _required(self, name: str) -> Stored:
        if name not in self.rest:
            raise ValueError(f"{self.origin}: tensor {name!r} is missing")
        return self.rest.pop(name)

    def _scalar(self, name: str) -> float:
        return positive(take(self.origin, self.rest, name, FLOAT_DTYPES, _SCALARS))

    def finish(self, format: str, *, only_matrices_scaled: bool = False) -> Contents:
        """Refuse whatever quantized tensor no layer took: it would load as a wrong weight."""
        dropped = [name for name in self.rest if name.rpartition(".")[2] in _ATTENTION_SCALES]
        if dropped:
            warnings.warn(
                f"{self.origin}: {len(dropped)} attention and KV-cache scales, such as "
                f"{dropped[0]!r}, are left out; only linear layers are imported",
                stacklevel=2,
            )
        rest = {name: stored for name, stored in self.rest.items() if name not in dropped}
        for name, stored in rest.items():
            stem, dot, last = name.rpartition(".")
            in_layer = f"{stem}{dot}weight" in self._layers and last != "bias"
            matrix = last == "weight" and len(stored.shape) == 2
            narrow = (matrix or not only_matrices_scaled) and stored.dtype in (E4M3, E5M2)
            other = matrix and format != "unquantized" and stored.dtype in _OTHER_CODES
            packed = last == "weight" and not stored.dtype.is_floating_point
            if format == "unquantized" and (narrow or packed or _is_scale(last)):
                raise stored.fault(
                    "is quantized, but no metadata says how; name the folder that holds the "
                    "file with its config.json"
                )
            if narrow or packed or other:
                raise stored.fault(f"is {stored.dtype}, but its scale is missing")
            if in_layer or _is_scale(last):
                raise stored.fault(f"belongs to a {format} scheme that fp8train does not read")
        entries = {**self._layers, **{name: plain(stored) for name, stored in rest.items()}}
        return Contents(self.origin, format, entries)


def _is_scale(name: str) -> bool:
    return any(word in name for word in _SCALE_WORDS)


def _fit(
    codes: Stored, factors: Stored, kinds: Sequence[str], tiled: bool
) -> tuple[Scheme, tuple[int, int]]:
    packed = codes.dtype == torch.uint8
    possible = [kind for kind in kinds if (kind == "nvfp4") == packed]
    narrow = codes.dtype == E4M3 or (codes.dtype == E5M2 and possible == ["tensor"])
    if len(codes.shape) != 2 or not possible or not (packed or narrow):
        raise codes.fault(
            f"must be a matrix in the {' or '.join(kinds)} scheme, "
            f"got {codes.dtype} {list(codes.shape)}"
        )
    shape = (codes.shape[0], codes.shape[1] * (2 if packed else 1))
    element = "e2m1" if packed else "e5m2" if codes.dtype == E5M2 else "e4m3"
    expected = []
    for kind in possible:
        scheme = Scheme(kind, element, 128 if kind == "block" else 1)
        shapes, dtypes = _shapes(scheme, shape, tiled), _SCALE_DTYPES.get(kind, FLOAT_DTYPES)
        if factors.shape in shapes and factors.dtype in dtypes:
            return scheme, shape
        expected.append(f"{dtypes[0]} {list(shapes[0])}")
    raise factors.fault(
        f"must be {' or '.join(expected)} for a weight of {list(shape)}, "
        f"got {factors.dtype} {list(factors.shape)}"
    )


def _shapes(scheme: Scheme, shape: tuple[int, int], tiled: bool) -> list[tuple[int, ...]]:
    """The shapes in which libraries store these scales."""
    compact = scheme.scale_shape(*shape)
    if scheme.kind == "tensor":
        return _SCALARS
    if scheme.kind == "row":
        return [compact, compact[:1]]
    if scheme.kind == "block":
        return [compact, (compact[0], 1, compact[1], 1)]
    down, across = tile_counts(*compact)
    return [(down * 128, across * 4), (swizzled_size(*compact),)] if tiled else [compact]


def _compact(scales: Tensor, scheme: Scheme, shape: tuple[int, ...], tiled: bool) -> Tensor:
    if scheme.swizzled:
        scales = scales.view(scheme.scale_dtype)
        if tiled:
            return layout.unswizzle_scales(scales.view(-1), shape[0], shape[1], backend="reference")
        return scales
    scales = scales.view(shape)
    return decode(scales, "e8m0") if scales.dtype in _E8M0 else scales.float()
