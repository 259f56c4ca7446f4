"""A folder of the Hugging Face Trainer as a source, quantized as it was trained."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch

from fp8train.checkpoint.contents import Contents, Entry, Plain, Quantized
from fp8train.checkpoint.huggingface import adapter_folder, fitting, folder, names
from fp8train.checkpoint.huggingface.folder import Base
from fp8train.checkpoint.notes import Notes
from fp8train.checkpoint.saving import weight_key
from fp8train.checkpoint.sources import CONFIG, WEIGHTS, open_source
from fp8train.checkpoint.storage import hub, paths
from fp8train.checkpoint.storage.paths import Location, PathLike
from fp8train.checkpoint.storage.safetensors_io import parse_json
from fp8train.checkpoint.training import trainer_state, training_state

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_PEFT_LEVELS = re.compile(r"^base_model\.model\.|\.base_layer\b|\.modules_to_save\.[^.]+")


def open_trained(
    path: PathLike, given: PathLike | None, note: Notes
) -> tuple[Contents, Base] | None:
    """The model and its config, if `FP8TrainerCallback` trained what is in the folder `path`.

    `given` is the base that the user named.
    """
    if hub.is_name(path) or not (named := Location.of(path)).is_dir():
        return None
    place = named if _has_model(named) else _chosen_checkpoint(named)
    if place is None or not (saved := trainer_state.read(place)):
        return None
    if place != named:
        note(f"holds no model of its own, so its {place.name} is exported", str(named))
    base = _base(place, saved, given)
    if paths.parts(place / WEIGHTS):
        contents = _from_masters(open_source(place / WEIGHTS), base, saved, place)
    elif reason := _why_no_masters(place, saved, given):
        if not paths.parts(file := trainer_state.fp8_file(place)):
            raise ValueError(
                f"{place} has no FP8 file, and no master weights, since {reason}; call "
                "fp8train.checkpoint.export on the loaded model"
            )
        note(f"exported from its FP8 file, without master weights, since {reason}", str(place))
        contents = open_source(file)
    else:
        contents = _from_adapter(place, given, base, saved)
    contents.files = [*contents.files, named, place]  # none of them may be written to
    return contents, base


def _has_model(place: Location) -> bool:
    files = paths.parts(place / WEIGHTS) or paths.parts(trainer_state.fp8_file(place))
    named = _CHECKPOINT.fullmatch(place.name)
    return bool(files or named or (place / adapter_folder.CONFIG).is_file())


def _chosen_checkpoint(run: Location) -> Location | None:
    """The last checkpoint, or the one that it calls the best."""
    steps = {
        int(match[1]): run / name
        for name in run.names()
        if (match := _CHECKPOINT.fullmatch(name)) and (run / name / trainer_state.FILE).is_file()
    }
    if not steps:
        return None
    file = steps[max(steps)] / trainer_state.FILE
    best = parse_json(file.read(), file).get("best_global_step")
    if best is not None and type(best) not in (int, float):
        raise ValueError(
            f"{file}: best_global_step must be a number or null, got {best!r}; correct it, or "
            "name the checkpoint to export"
        )
    return steps[best if best in steps else max(steps)]


def _base(place: Location, saved: Mapping[str, Any], given: PathLike | None) -> Base:
    """An adapter's folder has no config, nor has a sharded one, so the callback saves it."""
    if given and (saved["config"] is None or not (place / adapter_folder.CONFIG).is_file()):
        return folder.base_in(folder.locate(given))
    if (place / CONFIG).is_file() and not given:
        base = folder.base_in(place)
    elif saved["config"] is not None:
        base = Base(saved["config"], folder.companions_in(place), place)
    else:
        raise ValueError(
            f"{place} has no Hugging Face config; pass --base (base=) with the folder or the "
            "name of the model that it was trained from"
        )
    origin = given or saved["name_or_path"]
    if origin and not base.has_tokenizer and (source := _located(origin, weights=False)):
        base.companions = folder.companions_in(source) | base.companions
    return base


def _located(origin: PathLike, *, weights: bool) -> Location | None:
    try:
        if hub.is_name(origin):
            return hub.download(str(origin), weights=weights)
        return folder.locate(origin) if Location.of(origin).is_dir() else None
    except FileNotFoundError:
        return None


def _why_no_masters(place: Location, saved: Mapping[str, Any], given: PathLike | None) -> str:
    """Why the folder's adapter and the model beneath it do not give the trained weights."""
    if not (file := place / adapter_folder.CONFIG).is_file():
        return f"it has neither {WEIGHTS} nor one adapter"
    if saved["frozen"]:
        return "its adapter was trained on a frozen base"
    config = parse_json(file.read(), file)
    if (start := config.get("init_lora_weights", True)) not in adapter_folder.PLAIN_STARTS:
        return f"init_lora_weights={start!r} changed the base's weights"
    if config.get("revision") and not given:
        return "its base is a revision on the Hub, whose folder --base (base=) can name"
    origin = given or saved["name_or_path"]
    source = _located(origin, weights=True) if origin else None
    if source is None or not paths.parts(source / WEIGHTS):
        return f"the weights of its base {str(origin)!r} are not found; see --base (base=)"
    return ""


def _from_masters(source: Contents, base: Base, saved: Mapping[str, Any], at: Location) -> Contents:
    # A transformers model is saved under its names on disk, and any other module under its own.
    if source.folder is not None:
        model = folder.skeleton(base)
        base.rules = names.Loader(model).rules_for(source.all_keys())
        source, _ = fitting.within(source, model, None)
    return _as_trained(source, saved, at)


def _from_adapter(
    place: Location, given: PathLike | None, base: Base, saved: Mapping[str, Any]
) -> Contents:
    origin = _located(given or saved["name_or_path"], weights=True)
    assert origin is not None
    whole, model = open_source(origin), folder.skeleton(base)
    source, _ = fitting.within(whole, model, None)
    base.rules = names.Loader(model).rules_for(whole.all_keys())
    saved = _without_peft_levels(saved)
    trained = {*saved["recipes"], *map(weight_key, saved["recipes"])}

    def as_loaded(key: str, entry: Entry) -> Plain:
        """An FP8 layer's sum with its adapter is rounded only once, from fp32."""
        plain = entry.unquantized(torch.float32) if isinstance(entry, Quantized) else entry
        plain = plain.to(saved["dtypes"].get(key, plain.dtype))
        return plain.to(torch.float32) if key in trained else plain

    source.entries = {key: as_loaded(key, entry) for key, entry in source.entries.items()}
    contents = _as_trained(adapter_folder.merged(place, model, source), saved, place)
    contents.files = [*whole.files, origin]
    return contents


def _without_peft_levels(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The state under the names of the model that PEFT wrapped."""
    renamed = {
        part: {_PEFT_LEVELS.sub("", key): value for key, value in saved[part].items()}
        for part in ("scales", "recipes", "fields", "dtypes")
    }
    return renamed | {"transposed": [_PEFT_LEVELS.sub("", key) for key in saved["transposed"]]}


def _as_trained(source: Contents, saved: Mapping[str, Any], place: Location) -> Contents:
    """A layer with no tensor here is a tied head, or one that PEFT has replaced by a copy."""
    weights = {key: source.entries[source.tied.get(key, key)] for key in source.all_keys()}
    recipes = {
        name: recipe
        for name, recipe in saved["recipes"].items()
        if name in weights or weight_key(name) in weights
    }
    if not recipes:
        raise ValueError(
            f"{place}: none of the layers in {trainer_state.FILE} is among the weights; export a "
            "checkpoint's own folder, with the base that it was trained from"
        )
    trained = training_state.as_converted(place, weights, {**saved, "recipes": recipes})
    return dataclasses.replace(trained, format="trainer", files=source.files)
