"""Turning another library's checkpoint into a native file or a high-precision folder."""

import torch

from fp8train.checkpoint.contents import SHARD_SIZE, Contents, Quantized
from fp8train.checkpoint.huggingface import folder
from fp8train.checkpoint.layouts import native
from fp8train.checkpoint.layouts.reader import Dequantized
from fp8train.checkpoint.sources import CONFIG
from fp8train.checkpoint.storage import paths
from fp8train.checkpoint.storage.paths import Location, PathLike

_DTYPES = {"float32": torch.float32, "float16": torch.float16}


def import_checkpoint(
    source: PathLike,
    out: PathLike,
    *,
    dequantize: bool = False,
    force: bool = False,
    shard_size: int = SHARD_SIZE,
) -> Contents:
    """Write `source` as the native file `out`, or dequantized as the folder `out`."""
    (contents, base), output = folder.open_with_base(source), Location.of(out)
    if not contents.quantized and not was_dequantized(contents):
        raise ValueError(
            f"{contents.origin} has no quantized layer; to quantize it, use fp8train export"
        )
    if not contents.quantized and not dequantize:
        raise ValueError(
            f"{contents.origin} has no layer in a scheme that a native file holds; pass "
            "--dequantize, or requantize it with fp8train export"
        )
    if dequantize:
        _write_dequantized(contents, base, output, force, shard_size)
        return contents
    existing, sources = paths.parts(output.target), [Location.of(source), *contents.files]
    homes, places = filter(None, [*sources, contents.folder]), (output, output.target)
    within = output.is_file() and any(p.parent.is_same(home) for home in homes for p in places)
    if within or any(part.is_same(file) for part in (output, *existing) for file in sources):
        raise ValueError(f"{output} is the source, or part of it; write to another file")
    if existing and not force and not output.is_dir():
        raise FileExistsError(f"{existing[0]} exists; pass --force to replace it")
    native.write(contents, output, shard_size)
    return contents


def was_dequantized(contents: Contents) -> list[str]:
    """The keys of the source's quantized weights that fit no scheme."""
    return [key for key, entry in contents.entries.items() if isinstance(entry, Dequantized)]


def _write_dequantized(
    contents: Contents, base: folder.Base | None, out: Location, force: bool, shard_size: int
) -> None:
    """Weights take the dtype of the source's config, or else bf16."""
    folder.check_output(out, [*contents.files, contents.folder], force)
    config = {} if base is None else base.config
    if base is None and (out / CONFIG).is_file():
        base = folder.base_in(out)  # its config stays, but must not say that it is quantized
    dtype = _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.bfloat16)
    whole = Contents(contents.origin, "unquantized", {})
    for key in contents.all_keys():
        entry = contents.entries[contents.owner(key)]
        entry = entry.to(dtype) if isinstance(entry, Dequantized) else entry
        whole.entries[key] = entry.unquantized(dtype) if isinstance(entry, Quantized) else entry
    folder.write_folder(whole, out, base, shard_size)
