"""What an export was asked for, once it is checked."""

from dataclasses import dataclass

from fp8train.checkpoint.layouts import comfyui, compressed_tensors, deepseek
from fp8train.checkpoint.notes import Notes
from fp8train.recipes import Recipe, RecipeLike, resolve

FORMATS = (compressed_tensors.NAME, deepseek.NAME, "bf16", comfyui.NAME)


@dataclass(frozen=True)
class ExportOptions:
    format: str
    recipe: Recipe | None
    note: Notes

    @staticmethod
    def checked(format: str, recipe: RecipeLike | None) -> "ExportOptions":
        chosen = format.strip().lower().replace("_", "-") if isinstance(format, str) else format
        if chosen not in FORMATS:
            raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
        if recipe is not None and chosen == "bf16":
            raise ValueError("the bf16 format quantizes nothing, so it takes no recipe")
        return ExportOptions(chosen, None if recipe is None else resolve(recipe), Notes())
