"""Assembling layers from another format's tensors, without changing a quantized byte."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8train.checkpoint.contents import Contents, Entry, Layer, Plain, Stack
from fp8train.checkpoint.layouts.fitting import Fit, Kind, fits, scalar_shapes
from fp8train.checkpoint.layouts.native import plain, positives, take
from fp8train.checkpoint.layouts.tensors import scalar
from fp8train.checkpoint.storage.safetensors_io import F4, Shard
from fp8train.formats import CompactTensor, Scheme
from fp8train.formats.elements import E4M3, E5M2, FLOAT_DTYPES
from fp8train.formats.record import Record
from fp8train.recipes import MXFP8, NVFP4, BlockScaling, CurrentScaling, RowwiseScaling

# How a frozen layer quantizes its inputs. Weights of another library are 1×16 blocks in NVFP4.
_RECIPES = {
    "tensor": CurrentScaling(),
    "row": RowwiseScaling(power_of_two=False),
    "block": BlockScaling(power_of_two=False),
    "mxfp8": MXFP8(),
    "nvfp4": NVFP4(square_weight_blocks=False, global_scaling="current"),
}
_OTHER_CODES = (F4, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_ATTENTION_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale")
_ATTENTION_OFFSETS = ("_zero_point", "_bias")
_SCALE_WORDS = ("weight_scale", "weight_global_scale", "scale_weight", "_scale_inv")
_KV_CACHE = "attention and KV-cache scales, such as {}, are left out; only weights are imported"
_DEQUANTIZED = "weights, such as {}, fit none of fp8train's schemes, so they are read dequantized"


class Dequantized(Plain):
    """A quantized weight of the source that no scheme holds."""


@dataclass(frozen=True)
class _Weight:
    ways: list[Fit]
    global_scales: tuple[float, ...]  # NVFP4's, for each matrix
    static_inputs: tuple[float, ...]
    multiplies: bool
    high_nibble_first: bool
    dequantize: bool


class Reader:
    """Each weight takes its tensors out of `rest`; what is left at the end is kept as it is.

    Formats name a weight's tensors as those of a linear layer, such as "weight_scale". For the
    stack `experts.down_proj`, that stands for `down_proj_scale` and `down_proj_weight_scale`.
    """

    def __init__(self, origin: str, shards: Sequence[Shard]) -> None:
        self.origin = origin
        self.rest = {name: stored for shard in shards for name, stored in shard.tensors.items()}
        self._weights: dict[str, _Weight] = {}
        self._notes: dict[str, list[str]] = defaultdict(list)

    def stems(self, *suffixes: str) -> list[str]:
        """The layers, each with its trailing dot, that have a tensor of one of these names."""
        parts = (name.rpartition(".") for name in self.rest)
        return list(dict.fromkeys(stem + dot for stem, dot, last in parts if last in suffixes))

    def weights_with(self, *names: str) -> list[str]:
        """The keys of the weights that have a tensor of one of these names."""
        keys = [f"{stem}weight" for stem in self.stems(*names)]
        for name, stored in self.rest.items():
            key = name.removesuffix("_packed")
            if (len(stored.shape) == 3 or stored.dtype in (E4M3, E5M2)) and self.find(key, *names):
                keys.append(key)
        return list(dict.fromkeys(keys))

    def find(self, key: str, *names: str) -> str | None:
        """The first of these tensors that the weight `key` has."""
        spellings = (spelling for name in names for spelling in _spellings(key, name))
        return next((spelling for spelling in spellings if spelling in self.rest), None)

    def leave_out(self, names: Iterable[str | None], why: str) -> None:
        """Drop these tensors with one warning, in which `{}` stands for the first."""
        for name in filter(None, list(names)):
            del self.rest[name]
            self._notes[why].append(name)

    def unsupported(self, what: str, value: Any) -> ValueError:
        return ValueError(
            f"{self.origin}: unknown scheme: {what} is {value!r}; fp8train reads FP8 scaled per "
            "tensor, per row or per block, MXFP8 and NVFP4"
        )

    def add(
        self,
        key: str,
        kinds: Sequence[Kind],
        *,
        data: str = "weight",
        scales: Sequence[str] = ("weight_scale",),
        global_scale: str | None = "weight_scale_2",
        static_input: Sequence[str] = ("input_scale",),
        multiplies: bool = True,
        transposed: bool | None = None,
        swizzled: bool = False,
        high_nibble_first: bool = False,
        dequantize: bool = False,
    ) -> None:
        """Add the matrix or the stack `key`, in the first of `kinds` that its tensors fit.

        `multiplies` gives the direction of NVFP4's global factors. `transposed` is for formats
        that say which way up a stack is. `swizzled` describes one-byte scales.
        """
        codes = self.rest.pop(self._required(key, data))
        factors = self.rest.pop(self._required(key, *scales))
        ways = fits(codes, factors, kinds, transposed, swizzled)
        groups, gains, statics = ways[0].groups, tuple[float, ...](), tuple[float, ...]()
        if name := self.find(key, *static_input):
            statics = self._scalars(name, groups)
        if ways[0].kind == "nvfp4" and global_scale is not None:
            gains = self._scalars(self._required(key, global_scale), groups)
        elif ways[0].kind == "nvfp4":
            gains = (1.0,) * (groups or 1)
        self.leave_out([self.find(key, "output_scale")], _KV_CACHE)
        self._weights[key] = _Weight(
            ways, gains, statics, multiplies, high_nibble_first, dequantize
        )

    def _required(self, key: str, *names: str) -> str:
        if (found := self.find(key, *names)) is None:
            raise ValueError(f"{self.origin}: tensor {_spellings(key, names[0])[0]!r} is missing")
        return found

    def _scalars(self, name: str, groups: int) -> tuple[float, ...]:
        """A number for each matrix."""
        values = positives(take(self.origin, self.rest, name, FLOAT_DTYPES, scalar_shapes(groups)))
        return values * ((groups or 1) // len(values))

    def finish(self, format: str, *, only_matrices_scaled: bool = False) -> Contents:
        """Refuse whatever quantized tensor no layer took: it would load as a wrong weight."""
        for name in [name for name in self.rest if name.rpartition(".")[2] in _ATTENTION_SCALES]:
            offsets = [name.removesuffix("_scale") + suffix for suffix in _ATTENTION_OFFSETS]
            offsets = offsets if format != "unquantized" else []
            self.leave_out([name, *(other for other in offsets if other in self.rest)], _KV_CACHE)
        for name, stored in self.rest.items():
            last = name.rpartition(".")[2]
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
            if self._is_within_weight(name) or _is_scale(last):
                raise stored.fault(f"belongs to a {format} scheme that fp8train does not read")
        entries = self._entries() | {name: plain(stored) for name, stored in self.rest.items()}
        for why, names in self._notes.items():
            warnings.warn(f"{self.origin}: {len(names)} {why.format(repr(names[0]))}", stacklevel=2)
        return Contents(self.origin, format, entries)

    def _is_within_weight(self, name: str) -> bool:
        """Whether a tensor lies in a quantized layer, or extends a stack's name, and is no bias."""
        stem, dot, last = name.rpartition(".")
        owners = ["weight", *(last[:end] for end, char in enumerate(last) if char == "_")]
        return not last.endswith("bias") and any(stem + dot + o in self._weights for o in owners)

    def _entries(self) -> dict[str, Entry]:
        # Row scales fit a square matrix both ways up. The stacks of one module lie the same way.
        transposed = {
            key.rpartition(".")[0]
            for key, weight in self._weights.items()
            if weight.ways[0].transposed
        }
        entries: dict[str, Entry] = {}
        for key, weight in self._weights.items():
            module, _, parameter = key.rpartition(".")
            fit = weight.ways[-1 if module in transposed else 0]
            # A file holds a single quantized matrix only under the name "weight".
            holdable = (fit.groups or parameter == "weight") and not weight.dequantize
            if holdable and fit.scheme is not None:
                entries[key] = _quantized(fit, fit.scheme, weight)
            elif fit.kind == "nvfp4":
                raise fit.codes.fault("is NVFP4, but is not a linear layer's weight")
            else:
                entries[key] = _dequantized(fit)
                self._notes[_DEQUANTIZED].append(key)
        return entries


def _spellings(key: str, name: str) -> list[str]:
    stem, dot, last = key.rpartition(".")
    if last == "weight":
        return [stem + dot + name, f"{key}_{name}"]
    own = [key + name.removeprefix("weight")] if name.startswith("weight") else []
    return [*own, f"{key}_{name}"]


def _is_scale(name: str) -> bool:
    return any(word in name for word in _SCALE_WORDS)


def _quantized(fit: Fit, scheme: Scheme, weight: _Weight) -> Layer | Stack:
    gains, statics, reciprocals = weight.global_scales, weight.static_inputs, {}
    if scheme.kind in ("block", "mxfp8"):
        statics = ()  # their inputs are scaled block by block
    if scheme.kind == "nvfp4" and weight.multiplies:
        for name, factors in (("weight_global_scale", gains), ("input_global_scale", statics)):
            if len(set(factors)) == 1:  # a record has room for one
                reciprocals[name] = factors[0]
        gains, statics = _reciprocals(gains), _reciprocals(statics)

    def read(index: int = 0) -> CompactTensor:
        data = fit.data(index)
        if weight.high_nibble_first and scheme.element == "e2m1":
            data = data << 4 | data >> 4
        gain = scalar(gains[index]) if gains else None
        return CompactTensor(data, fit.scales(index, scheme), scheme, fit.shape, gain)

    recipe = _RECIPES[scheme.kind].to_dict()
    record = Record(scheme, fit.shape, recipe, fit.transposed, reciprocals=reciprocals)
    if fit.groups:
        stacked = dataclasses.replace(record, groups=fit.groups, static_inputs=statics or None)
        return Stack(stacked, read)
    return Layer(dataclasses.replace(record, static_input=statics[0] if statics else None), read)


def _reciprocals(values: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(float(scalar(value).reciprocal()) for value in values)


def _dequantized(fit: Fit) -> Dequantized:
    dtype = torch.bfloat16 if fit.power_of_two else torch.float32  # both lose nothing
    matrix = fit.shape[:: -1 if fit.transposed else 1]

    def part(index: int = 0) -> Tensor:
        return fit.values(index).to(dtype)

    def whole() -> Tensor:
        return torch.stack([part(index) for index in range(fit.groups)])

    if fit.groups:
        return Dequantized(dtype, (fit.groups, *matrix), whole, part)
    return Dequantized(dtype, matrix, part)
