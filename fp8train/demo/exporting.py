"""A run as a folder that transformers loads, with a config and a tokenizer of its own."""

import importlib.util
import json
import os
import warnings
from pathlib import Path

from fp8train.checkpoint.contents import Contents, Stack
from fp8train.checkpoint.export_options import ExportOptions
from fp8train.checkpoint.exporting import export_contents
from fp8train.checkpoint.huggingface.folder import Base
from fp8train.checkpoint.layouts import compressed_tensors
from fp8train.checkpoint.storage.paths import Location
from fp8train.demo import architecture, saved
from fp8train.demo.tokenizer import tokenizer_files


def export_run(run: saved.Run, out: str, *, format: str, recipe: str | None, force: bool) -> None:
    """The options are those of `checkpoint.export`."""
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("export needs transformers: pip install 'transformers>=5.15'")
    options = ExportOptions.checked(format, recipe)
    _check_output(Location.of(out), run.folder)
    shape, contents = saved.read(run)
    companions = tokenizer_files(shape.context)
    # The model has seen no later position, and has no token that would end a text before it.
    companions["generation_config.json"] = json.dumps({"max_length": shape.context}).encode()
    base = Base(architecture.config_for(shape), companions)
    contents = architecture.renamed(contents, shape)
    if shape.experts and options.format == compressed_tensors.NAME and recipe is None:
        options = ExportOptions.checked(format, _loadable_recipe(contents))
    export_contents(contents, base, Location.of(out), options, force)
    options.note.warn()


def _loadable_recipe(mixture: Contents) -> str | None:
    """The recipe for a mixture that transformers could not load as it was trained, or None.

    It reads experts only with a scale per tensor or per row. Beside other layers in NVFP4, it
    expects the experts to be packed as those are.
    """
    for entry in mixture.quantized.values():
        scheme, name = entry.record.scheme, entry.record.recipe["name"]
        if scheme.kind == "nvfp4" or (isinstance(entry, Stack) and scheme.block_cols):
            deepseek = ", and --format deepseek for transformers too" if name == "blockwise" else ""
            warnings.warn(
                f"transformers cannot load a mixture in {name} as compressed-tensors, so it is "
                f"quantized again as rowwise; --recipe {name} keeps it for servers{deepseek}",
                stacklevel=2,
            )
            return "rowwise"
    return None


def _check_output(out: Location, run: Path) -> None:
    """A folder within the run is fine, unless it takes a name that the run writes to."""
    if not out.is_local:
        return
    home, checkpoint = Location.of(run), Location.of(run / saved.CHECKPOINT)
    target = Path(os.path.realpath(out))
    taken = (
        checkpoint.is_same(Location.of(path))
        or (saved.NAMES.fullmatch(path.name.lower()) and home.is_same(Location.of(path.parent)))
        for path in (target, *target.parents)
    )
    if home.is_same(out) or any(taken):
        raise ValueError(f"{out} belongs to the run; write to a folder such as {run / 'served'}")
