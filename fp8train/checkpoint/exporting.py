"""The tensors that transformers and servers load: as a folder, or one by one from a live model."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import SHARD_SIZE, Contents, Layer, Plain
from fp8train.checkpoint.diffusers.exporting import Export as DiffusersExport
from fp8train.checkpoint.export_options import ExportOptions
from fp8train.checkpoint.huggingface import adapters, folder, trainer_folder
from fp8train.checkpoint.huggingface.folder import Base
from fp8train.checkpoint.huggingface.planning import Planner
from fp8train.checkpoint.layouts import tensors
from fp8train.checkpoint.sources import open_source
from fp8train.checkpoint.storage.paths import Location, PathLike
from fp8train.recipes import RecipeLike


def export(
    model_or_path: nn.Module | PathLike,
    out_dir: PathLike,
    *,
    format: str = "compressed-tensors",
    base: PathLike | None = None,
    recipe: RecipeLike | None = None,
    force: bool = False,
    shard_size: int = SHARD_SIZE,
) -> None:
    """Write a Hugging Face folder that transformers and servers load as it is.

    Whatever had to change on the way is reported as a warning. If the model is sharded, every
    rank must call this.

    Args:
        model_or_path: A transformers or diffusers model, a module around one, or any path or Hub
            name that `load` reads, or a folder from a run with `FP8TrainerCallback`. A
            transformers model's LoRA adapters are merged on the way.
        out_dir: The folder to write, or the file for "comfyui": a local path or an fsspec URL.
        format: "compressed-tensors", "deepseek" or "bf16". A diffusers model takes "comfyui", or
            "bf16" for a diffusers folder.
        base: A folder or a name on the Hub, for the config and tokenizer that the source lacks.
        recipe: Quantizes the weights afresh. By default they keep their scheme.
        force: Whether to replace the model in a folder that is not empty.
        shard_size: The most bytes in one file.

    Raises:
        ValueError: The source is damaged, does not fit the base, or cannot take this format.
        FileExistsError: `out_dir` is not empty, and `force` is false.
        FileNotFoundError: The source or the base does not exist.
        ImportError: transformers, or diffusers, is not installed.

    Example:
        checkpoint.export("last.fp8.safetensors", "served", base="HuggingFaceTB/SmolLM2-135M")
    """
    options, out = ExportOptions.checked(format, recipe), Location.of(out_dir)
    if not DiffusersExport(out, options, force, shard_size).run(model_or_path, base):
        _export_transformers(model_or_path, base, out, options, force, shard_size)
    options.note.warn()


def _export_transformers(
    source: nn.Module | PathLike,
    base: PathLike | None,
    out: Location,
    options: ExportOptions,
    force: bool,
    shard_size: int,
) -> None:
    def write(contents: Contents, own: Base | None) -> None:
        if own is None and not base:
            raise ValueError(
                f"{contents.origin} has no Hugging Face config; pass --base (base=) with the "
                "folder or the name of the model that it was trained from"
            )
        found = own or folder.base_in(folder.locate(base or ""))
        export_contents(contents, found, out, options, force, shard_size, foreign_base=bool(base))

    if isinstance(source, nn.Module):
        saving.with_contents(
            source, lambda own: write(adapters.merged(source, own), folder.base_of(source, base))
        )
    elif trained := trainer_folder.open_trained(source, base, options.note):
        write(*trained)
    elif base:
        write(open_source(source), None)
    else:
        write(*folder.open_with_base(source))


def export_contents(
    source: Contents,
    base: Base,
    out: Location,
    options: ExportOptions,
    force: bool,
    shard_size: int = SHARD_SIZE,
    *,
    foreign_base: bool = False,
) -> None:
    """`foreign_base` says that the base was named by the user, and did not come with the source."""
    planner = Planner(options)
    folder.check_output(out, [*source.files, source.folder, base.folder], force)
    contents = planner.plan(source, base, foreign_base=foreign_base)
    if not base.has_tokenizer:
        options.note("has no tokenizer, since the base has none; see --base", str(out))
    folder.write_folder(contents, out, base, shard_size, planner.naming)


def iter_weights(
    model: nn.Module, *, format: str = "compressed-tensors", recipe: RecipeLike | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The names and tensors that `export` would write, for a server's weight reload.

    Each weight is gathered and quantized when its turn comes, so do not step the optimizer
    meanwhile. A module's tensors come together. If the model is sharded, every rank must
    iterate to the end, and each gets whole tensors.

    Args:
        model: A transformers model, or a module around one. LoRA adapters are merged on the way.
        format: "compressed-tensors", "deepseek" or "bf16": that of the folder the server loaded.
        recipe: Quantizes the weights afresh. By default they keep their scheme.

    Returns:
        Pairs of a name and a contiguous tensor on the model's device. An unquantized one may share
        its memory with the model.

    Raises:
        ValueError: The model is not from transformers, or cannot take this format.

    Example:
        for name, tensor in checkpoint.iter_weights(model):
            send(name, tensor)
    """
    planner = Planner(ExportOptions.checked(format, recipe))
    source = adapters.merged(model, saving.contents_on_every_rank(model))
    if (inner := folder.pretrained_within(model)) is None:
        raise ValueError(
            f"iter_weights needs one transformers model, or a module around one, for the names "
            f"that servers expect; got a {type(model).__name__}"
        )
    with torch.no_grad():
        contents = planner.plan(source, folder.described(inner))
    planner.note.warn()
    return _read(contents, planner)


@torch.no_grad()
def _read(contents: Contents, planner: Planner) -> Iterator[tuple[str, Tensor]]:
    for key, entry in sorted(contents.entries.items()):
        if isinstance(entry, Layer):
            named = tensors.layer_tensors({key: entry}, planner.naming)
            yield from ((name, tensor.contiguous()) for name, tensor in named)
        else:
            assert isinstance(entry, Plain)
            yield key, entry.read().contiguous()
