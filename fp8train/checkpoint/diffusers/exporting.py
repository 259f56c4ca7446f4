"""The export of a diffusers model, in either of its formats."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fp8train.checkpoint import saving, sources
from fp8train.checkpoint.contents import Contents, Entry, Plain, Quantized
from fp8train.checkpoint.diffusers import comfyui_file, comfyui_layers, comfyui_names, finding
from fp8train.checkpoint.diffusers.finding import WEIGHTS, Found
from fp8train.checkpoint.export_options import ExportOptions
from fp8train.checkpoint.layouts import comfyui, native
from fp8train.checkpoint.requantizing import apply_recipe
from fp8train.checkpoint.storage import paths
from fp8train.checkpoint.storage.paths import SUFFIX, Location, PathLike


@dataclass
class Export:
    out: Location
    options: ExportOptions
    force: bool
    shard_size: int

    def run(self, source: nn.Module | PathLike, base: PathLike | None) -> bool:
        """Export the source if it is a diffusers model, and say whether it was."""
        for_comfyui = self.options.format == comfyui.NAME
        found = finding.find(source, base, only_diffusers=for_comfyui)
        if found is None:
            if for_comfyui:
                raise ValueError(
                    "the comfyui format takes a diffusers model or its folder; for a file or a "
                    "checkpoint, pass --base (base=) with the local folder of that model"
                )
            return False
        if not for_comfyui and self.options.format != "bf16":
            raise ValueError(
                f"{found.name} is a diffusers model, which cannot be exported as "
                f"{self.options.format}; use --format comfyui, or --format bf16 for a diffusers "
                "folder"
            )
        if isinstance(source, nn.Module):
            saving.with_contents(source, lambda contents: self._write(contents, found))
        else:
            self._write(sources.open_source(finding.weights_of(source)), found)
        return True

    def _write(self, source: Contents, found: Found) -> None:
        model = found.skeleton()
        contents, extra = finding.tensors_of(source, model, found.prefix)
        for key in extra:
            self.options.note(f"left out, since {found.name} has no such tensor", key)
        inputs = [*source.files, *filter(None, [source.folder])]
        if found.folder is not None:
            inputs += [found.folder, *paths.parts(found.folder / WEIGHTS)]
        write = self._write_folder if self.options.format == "bf16" else self._write_file
        write(contents, model, inputs)

    def _write_folder(self, contents: Contents, model: Any, inputs: list[Location]) -> None:
        # `open_source` would prefer a transformers model's weights, if they stayed.
        out, replaced = self.out, [WEIGHTS, sources.WEIGHTS]
        _check_not_input([out, *(part for n in replaced for part in paths.parts(out / n))], inputs)
        if out.is_file():
            raise NotADirectoryError(f"{out} is a file; name a folder")
        if out.names() and not self.force:
            raise FileExistsError(
                f"{out} is not empty; pass --force (force=True) to replace its model"
            )
        contents.entries = {k: _dequantized(k, v, model) for k, v in contents.entries.items()}
        with paths.staged(out, replaced, clear_first=True) as put:
            put(sources.CONFIG, [model.to_json_string().encode()])
            native.write_shards(contents, out / WEIGHTS, self.shard_size, put)

    def _write_file(self, contents: Contents, model: Any, inputs: list[Location]) -> None:
        architecture, out = comfyui_names.architecture_of(model), self.out
        if out.is_dir() or not out.name.endswith(SUFFIX):
            raise ValueError(f"the comfyui format is one file; name a *{SUFFIX}, and not {out}")
        _check_not_input(existing := paths.parts(out.target), inputs)
        if existing and not self.force:
            raise FileExistsError(f"{existing[0]} exists; pass --force (force=True) to replace it")
        comfyui_layers.check_recipe(self.options.recipe)
        apply_recipe(contents, model, self.options.recipe, "current", self.options.note)
        entries = comfyui_layers.arrange(contents, architecture, model.config, self.options.note)
        comfyui_file.write(entries, out.target)


def _check_not_input(outputs: list[Location], inputs: list[Location]) -> None:
    for output in outputs:
        if any(map(output.is_same, inputs)):
            raise ValueError(f"{output} is the source or the base; write somewhere else")


def _dequantized(key: str, entry: Entry, model: Any) -> Plain:
    """In bf16, except what `from_pretrained` keeps in fp32 whatever dtype it is asked for."""
    exact = not set(model._keep_in_fp32_modules or ()).isdisjoint(key.split("."))
    dtype = torch.float32 if exact else torch.bfloat16
    if isinstance(entry, Quantized):
        return entry.unquantized(dtype, master=True)
    return entry.to(dtype) if entry.dtype.is_floating_point else entry
