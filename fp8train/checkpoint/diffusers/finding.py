"""Finding the diffusers model in a source, and that model's tensors."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.sources import CONFIG
from fp8train.checkpoint.storage import paths
from fp8train.checkpoint.storage.paths import Location, PathLike
from fp8train.checkpoint.storage.safetensors_io import parse_json
from fp8train.modules.base import Fp8Module
from fp8train.modules.frozen_base import FrozenModule
from fp8train.scaling.scaled_module import named_modules

WEIGHTS = "diffusion_pytorch_model.safetensors"

_PIPELINE_INDEX = "model_index.json"
_DENOISERS = ("transformer", "unet")
_STALE_SETTINGS = (
    "quantization_config",
    "_pre_quantization_dtype",
    "_name_or_path",
    # `from_config` would reset the settings that this lists, even those changed since.
    "_use_default_values",
)


@dataclass
class Found:
    """A diffusers model, short of its weights."""

    name: str  # of its class
    config: dict[str, Any]
    folder: Location | None = None  # where the config came from
    prefix: str | None = None  # of its keys in a live source

    def skeleton(self) -> Any:
        """The model on the meta device: it says which tensors and linear layers a loader has."""
        try:
            import diffusers
        except ImportError:
            raise ImportError(f"exporting a {self.name} needs: pip install diffusers") from None
        kind: Any = getattr(diffusers, self.name, None)
        if not isinstance(kind, type) or _diffusers_class(kind) is None:
            raise ValueError(
                f"{self.folder or 'the source'} holds a {self.name}, which is not a model that "
                f"diffusers {diffusers.__version__} knows"
            )
        config = {key: value for key, value in self.config.items() if key not in _STALE_SETTINGS}
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return kind.from_config(config)  # type: ignore[attr-defined]


def find(source: nn.Module | PathLike, base: PathLike | None, only_diffusers: bool) -> Found | None:
    """The diffusers model that an export is about, or None if it is about something else.

    Unless `only_diffusers`, a transformers model in the same module comes first.
    """
    given = _in_folder(Location.of(base)) if base else None
    if not isinstance(source, nn.Module):
        path = Location.of(source)
        return given if base else _in_folder(path if path.is_dir() else path.parent)
    models = _outermost_models(source)
    classes = {name: _diffusers_class(type(one)) for name, one in models.items()}
    if given is not None:
        names = [name for name in models if classes[name] == given.name]
    else:
        names = [name for name in models if classes[name] or not only_diffusers]
    if not names or not all(classes[name] for name in names):
        return given
    names = [name for name in names if _is_quantized(models[name])] or names
    if base and given is None:
        raise ValueError(f"base {str(base)!r} is not the local folder of a diffusers model")
    if len(names) > 1:
        raise ValueError(
            f"the module holds several diffusers models ({', '.join(names)}); "
            "pass the one to export"
        )
    (name,) = names
    folder = None if given is None else given.folder
    return Found(str(classes[name]), dict(models[name].config), folder, name and f"{name}.")


def _in_folder(folder: Location) -> Found | None:
    """The model of a folder. In a pipeline's folder, that is the denoiser."""
    if (folder / _PIPELINE_INDEX).is_file():
        folder = next((folder / name for name in _DENOISERS if (folder / name).is_dir()), folder)
    if not (folder / CONFIG).is_file():
        return None
    config = parse_json((folder / CONFIG).read(), folder / CONFIG)
    if not {"_class_name", "_diffusers_version"} <= config.keys():
        return None
    # `save_pretrained` of a sharded model writes the name of FSDP's subclass.
    return Found(str(config["_class_name"]).removeprefix("FSDP"), config, folder)


def weights_of(path: PathLike) -> PathLike:
    """What to open for a path. A folder may also hold variants, such as `.fp16.safetensors`."""
    own = _in_folder(Location.of(path))
    if own is None or own.folder is None:
        return path
    return own.folder / WEIGHTS if paths.parts(own.folder / WEIGHTS) else own.folder


def _outermost_models(module: nn.Module) -> dict[str, Any]:
    """The diffusers and transformers models within a module, by name."""
    models: dict[str, Any] = {}
    for name, one in named_modules(saving.unwrap(module), nn.Module).items():
        bases = (kind.__name__ for kind in type(one).__mro__)
        is_model = _diffusers_class(type(one)) or "PreTrainedModel" in bases
        if is_model and not any(one in outer.modules() for outer in models.values()):
            models[name] = one
    return models


def _diffusers_class(kind: type) -> str | None:
    """The model class in diffusers that `kind` is, or derives from."""
    for one in kind.__mro__:
        bases = {parent.__name__ for parent in one.__mro__}
        if one.__module__.startswith("diffusers.") and {"ModelMixin", "ConfigMixin"} <= bases:
            return one.__name__
    return None


def _is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, Fp8Module | FrozenModule) for module in model.modules())


def tensors_of(source: Contents, model: Any, prefix: str | None) -> tuple[Contents, list[str]]:
    """Each tensor of `model` from the source, and the keys of others that lie beside them."""
    state, name = model.state_dict(), type(model).__name__
    own = source.beneath(_prefix_for(source, list(state)) if prefix is None else prefix)
    present = set(own.all_keys())
    if missing := [key for key in state if key not in present]:
        adapted = any(".base_layer." in key for key in present)
        advice = "merge and unload its adapters first" if adapted else "pass the base that it fits"
        raise ValueError(
            f"{source.origin}: tensor {missing[0]!r} of {name} is missing "
            f"({len(missing)} in all); {advice}"
        )
    unused = model._keys_to_ignore_on_load_unexpected or ()
    extra = [
        k for k in own.all_keys() if k not in state and not any(re.search(p, k) for p in unused)
    ]
    for key in extra:
        if hasattr(model, key.partition(".")[0]):
            # Training with fused projections leaves the separate ones stale.
            fused = re.search(r"\.to_(added_)?q?kv\.", key)
            advice = "train without fuse_qkv_projections" if fused else "pass the base that it fits"
            raise ValueError(f"{source.origin}: tensor {key!r} has no place in {name}; {advice}")
    entries = {key: own.entries[own.tied.get(key, key)] for key in state}
    for key, entry in entries.items():
        if entry.shape != state[key].shape:
            raise source.misfit(key, entry.shape, state[key].shape)
    return Contents(source.origin, source.format, entries), extra


def _prefix_for(source: Contents, wanted: list[str]) -> str:
    """Adapted layers count as well, or a plain copy such as a teacher would always fit best."""
    entries = {
        key.replace(".base_layer.", "."): source.entries[source.owner(key)]
        for key in source.all_keys()
    }
    return Contents(source.origin, source.format, entries).prefix_for(wanted)
