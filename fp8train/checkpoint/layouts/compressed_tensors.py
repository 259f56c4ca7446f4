"""The compressed-tensors format, which vLLM, SGLang and transformers read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts.fitting import Kind, block_of
from fp8train.checkpoint.layouts.reader import Reader
from fp8train.formats.elements import E4M3, FLOAT_DTYPES
from fp8train.formats.record import Record

NAME = "compressed-tensors"

_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_WEIGHTS: dict[str, dict[str, Any]] = {
    "tensor": {"num_bits": 8, "strategy": "tensor"},
    "row": {"num_bits": 8, "strategy": "channel"},
    "block": {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    "mxfp8": {"num_bits": 8, **_MX},
    "nvfp4": {"num_bits": 4, **_NV},
}
_FORMATS = {"mxfp8": "mxfp8-quantized", "nvfp4": "nvfp4-pack-quantized"}


def read(reader: Reader, config: Mapping[str, Any]) -> Contents:
    for key in ("transform_config", "sparsity_config"):
        value = config.get(key)
        if value and not (isinstance(value, dict) and value.get("format") == "dense"):
            raise reader.unsupported(key, value)
    if isinstance(inner := config.get("quantization_config"), dict):
        return read(reader, inner)
    # The status does not say what the weights are: older releases called FP8 ones "frozen".
    status = config.get("quantization_status") or "initialized"
    if status not in ("initialized", "calibration", "frozen", "compressed", "decompressed"):
        raise reader.unsupported("quantization_status", status)
    groups = config.get("config_groups") or {}
    if not isinstance(groups, dict) or not (groups or config.get("kv_cache_scheme")):
        raise reader.unsupported("config_groups", groups)
    found = (kind for name, group in groups.items() for kind in _kinds(reader, name, group))
    kinds = list(dict.fromkeys(found))
    for key in reader.weights_with("weight_scale", "weight_packed"):
        if status != "compressed" and key in reader.rest and reader.rest[key].dtype in FLOAT_DTYPES:
            _keep_unquantized(reader, key)
            continue
        for point in ("weight_zero_point", "input_zero_point", "output_zero_point"):
            name = reader.find(key, point)
            if name and not reader.rest[name].read().view(-1).view(torch.uint8).any():
                del reader.rest[name]
        if name := reader.find(key, "weight_shape"):  # the data's own shape says the same
            del reader.rest[name]
        if reader.find(key, "weight_packed"):
            reader.add(
                key,
                kinds,
                data="weight_packed",
                global_scale="weight_global_scale",
                static_input=["input_global_scale"],
                multiplies=False,
            )
        else:
            reader.add(key, kinds)
    return reader.finish(NAME)


def _keep_unquantized(reader: Reader, key: str) -> None:
    """A weight that was saved uncompressed has its true values, and its scales do not apply."""
    stored = reader.rest[key]
    weight = stored.read()
    # No trained weight is this large and also exact in FP8.
    if (weight.abs() >= 128).any() and torch.equal(weight.to(E4M3).to(weight.dtype), weight):
        raise stored.fault(
            f"is {stored.dtype}, but holds unscaled FP8 values; use the folder it was cast from"
        )
    parts = ("scale", "global_scale", "zero_point")
    names = [f"{role}_{part}" for role in ("weight", "input", "output") for part in parts]
    reader.leave_out(
        (reader.find(key, name) for name in names),
        "scales and zero points, such as {}, are left out, since their weights were saved "
        "uncompressed; those are read in high precision",
    )


def _kinds(reader: Reader, name: str, group: Any) -> list[Kind]:
    """Those that a group's weights may be in: none, if it quantizes only activations."""
    weights = group.get("weights") if isinstance(group, dict) else group
    if weights is None:
        return []
    if isinstance(weights, dict) and weights.get("type") == "float":
        for kind, fields in _WEIGHTS.items():
            wanted = {key: value for key, value in fields.items() if key != "scale_dtype"}
            if all(weights.get(key) == value for key, value in wanted.items()):
                # Groups of 32 may also have float scales, unless the config rules that out.
                floats = kind == "mxfp8" and weights.get("scale_dtype") != fields["scale_dtype"]
                return [kind, (1, 32)] if floats else [kind]
        sizes = {"block": weights.get("block_structure"), "group": [1, weights.get("group_size")]}
        block = block_of(sizes.get(str(weights.get("strategy"))))
        if weights.get("num_bits") == 8 and block is not None:
            return [block]
    raise reader.unsupported(f"the weights of {name}", weights)


def config_for(
    layers: Mapping[str, Record],
    experts: Mapping[str, Record],
    unquantized: Sequence[str],
    always_named: Sequence[str],
) -> dict[str, Any]:
    """The `quantization_config` for these layers and experts, and those other ones, by target."""
    members = defaultdict(list)
    for is_expert, records in enumerate((layers, experts)):
        for name, record in records.items():
            members[record.scheme.kind, record.static_input is not None, is_expert].append(name)
    if len(alike := {(kind, static) for kind, static, _ in members}) == 1:
        members = defaultdict(list, {(*alike.pop(), 0): ["Linear", *always_named]})
    groups = [
        {
            "targets": names,
            "format": _FORMATS.get(kind, "float-quantized"),
            "weights": _arguments(**_WEIGHTS[kind], dynamic=False),
            "input_activations": _activations(kind, static),
            "output_activations": None,
        }
        for (kind, static, _), names in members.items()
    ]
    formats = {str(group["format"]) for group in groups}
    return {
        "quant_method": NAME,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(unquantized),
        "kv_cache_scheme": None,
    }


def _activations(kind: str, static: bool) -> dict[str, Any] | None:
    if kind == "nvfp4":
        return _arguments(**_WEIGHTS[kind], dynamic="local") if static else None
    if kind == "mxfp8":
        return _arguments(**_WEIGHTS[kind], dynamic=True)
    if kind == "block":
        return _arguments(num_bits=8, strategy="group", group_size=128, dynamic=True)
    return _arguments(num_bits=8, strategy="tensor" if static else "token", dynamic=not static)


def _arguments(**fields: Any) -> dict[str, Any]:
    return {"type": "float", "symmetric": True, **fields}
