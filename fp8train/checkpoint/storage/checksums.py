"""The `fp8train` metadata of a file: its version, its kind, and checksums over all of it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fp8train.checkpoint.storage.parts import Streamed
from fp8train.checkpoint.storage.safetensors_io import (
    Shard,
    Stored,
    canonical,
    checksum,
    parse_json,
    spelling,
    tensor_checksum,
)

KEY = "fp8train"
VERSION = 2  # the highest that is read. A file has the lowest that can describe it.


def seal(
    kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Tensor | Streamed], version: int = 1
) -> dict[str, str]:
    checksums = {name: tensor_checksum(tensor) for name, tensor in tensors.items()}
    header = {"version": version, "kind": kind, **fields, "checksums": checksums}
    return {KEY: canonical({**header, "header_checksum": _digest(header, tensors)})}


def unseal(shard: Shard) -> dict[str, Any]:
    """The metadata. From here on, reading one of the shard's tensors checks its checksum."""
    header = parse_json(shard.metadata[KEY], f"the fp8train metadata of {shard.file}")
    version, checksums = header.get("version"), header.get("checksums")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{shard.file} has format version {version}, but this fp8train reads up to {VERSION}; "
            "upgrade fp8train"
        )
    if version not in range(1, VERSION + 1) or not isinstance(checksums, dict):
        raise ValueError(f"{shard.file} is damaged: its metadata lacks a version or checksums")
    for name in checksums:
        if name not in shard.tensors:
            raise ValueError(f"{shard.file}: tensor {name!r} is missing")
    for name, stored in shard.tensors.items():
        if not isinstance(checksums.get(name), str):
            raise stored.fault("has no checksum; the file was changed after it was saved")
        stored.checksum = checksums[name]
    return header


def check_header(shard: Shard, header: Mapping[str, Any]) -> None:
    """Verify the header's checksum. Call it last: other checks name the damage more exactly."""
    rest = {key: value for key, value in header.items() if key != "header_checksum"}
    if header.get("header_checksum") != _digest(rest, shard.tensors):
        raise ValueError(
            f"{shard.file} is damaged: its header fails its checksum; copy or save the file again"
        )


def _digest(header: Mapping[str, Any], tensors: Mapping[str, Tensor | Streamed | Stored]) -> str:
    table = {name: spelling(t.dtype, t.shape) for name, t in tensors.items()}
    return checksum(canonical([header, table]).encode())
