"""The Hugging Face side of a folder: its architecture, its config and its tokenizer's files."""

import copy
import fnmatch
import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.layouts import native, tensors
from fp8train.checkpoint.sources import CONFIG, MODELOPT_CONFIG, WEIGHTS, open_source, weights_file
from fp8train.checkpoint.storage import hub, paths
from fp8train.checkpoint.storage.paths import Location, PathLike
from fp8train.checkpoint.storage.safetensors_io import open_shard, parse_json

_GENERATION = "generation_config.json"
# Loaders prefer these to other files, so one of an earlier tokenizer would override the new one.
_OVERRIDING = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
_OVERRIDING |= {"special_tokens_map.json", "added_tokens.json"}


@dataclass
class Base:
    """What a folder holds beside its weights."""

    config: dict[str, Any]
    companions: dict[str, bytes] = field(default_factory=dict)
    folder: Location | None = None
    rules: list[Any] | None = None  # by which transformers renamed a live model's tensors

    @property
    def has_tokenizer(self) -> bool:
        return any(fnmatch.filter(self.companions, pattern) for pattern in hub.TOKENIZERS)


def open_with_base(path: PathLike) -> tuple[Contents, Base | None]:
    """A source, and the config and tokenizer that were written with those very weights."""

    def both() -> tuple[Contents, Base | None]:
        contents = open_source(path)
        return contents, None if contents.folder is None else base_in(contents.folder)

    return paths.between_saves(weights_file(path), both)


def base_in(folder: Location) -> Base:
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}, so it is not a Hugging Face folder")
    config = parse_json((folder / CONFIG).read(), folder / CONFIG)
    return Base(_unquantized(config), companions_in(folder), folder)


def companions_in(folder: Location) -> dict[str, bytes]:
    names = folder.names()
    found = sorted({name for pattern in hub.COMPANIONS for name in fnmatch.filter(names, pattern)})
    return {name: (folder / name).read() for name in found if (folder / name).is_file()}


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    gone = ("quantization_config", "compression_config")
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in gone
    }


def locate(base: PathLike) -> Location:
    """A folder, or the config and tokenizer of a model on the Hugging Face Hub."""
    folder = Location.of(base)
    if folder.is_dir():
        return folder
    if isinstance(base, str) and folder.is_local and not folder.is_file():
        return hub.download(base, weights=False)
    raise FileNotFoundError(f"base {str(base)!r} is not a folder")


def base_of(model: nn.Module, given: PathLike | None) -> Base | None:
    """The config of the transformers model within `model`, with the tokenizer it came with."""
    if (inner := pretrained_within(model)) is None:
        return None
    base = described(inner)
    try:
        if origin := given or inner.config.name_or_path:
            base.folder = locate(origin)
            base.companions = companions_in(base.folder)
    except FileNotFoundError:
        if given:
            raise
    if getattr(inner, "generation_config", None) is not None:
        base.companions[_GENERATION] = inner.generation_config.to_json_string().encode()
    return base


def pretrained_within(model: nn.Module) -> Any:
    """The transformers model that `model` is or holds, if there is exactly one."""
    found: list[Any] = []
    for module in model.modules():
        if _architecture(module) and not any(module in outer.modules() for outer in found):
            found.append(module)
    return found[0] if len(found) == 1 else None


def described(model: Any) -> Base:
    """What a transformers model itself knows, without a look at any folder."""
    config = _unquantized(json.loads(model.config.to_json_string()))
    dtype = str(model.dtype).removeprefix("torch.")
    config |= {"architectures": [_architecture(model)], "dtype": dtype}
    return Base(config, rules=getattr(model, "_weight_conversions", None))


def tensor_names_in(folder: Location) -> list[str]:
    """Those of a folder's weights, from their index or their one file, if either is there."""
    file = folder / WEIGHTS
    if file.index.is_file():
        return list(parse_json(file.index.read(), file.index).get("weight_map") or ())
    return list(open_shard(file).tensors) if file.is_file() and file.is_local else []


def _architecture(module: nn.Module) -> str | None:
    """The class in transformers that `module` is, or derives from."""
    names = [c.__name__ for c in type(module).__mro__ if c.__module__.startswith("transformers.")]
    return names[0] if "PreTrainedModel" in names[1:] else None


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("export needs transformers: pip install 'transformers>=5.15'") from None
    return transformers


def skeleton(base: Base) -> Any:
    """The model on the meta device: it says which tensors, ties and linear layers a loader has."""
    transformers, kind = _transformers(), base.config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{base.folder or 'the model'} has the model_type {kind!r}, which transformers "
            f"{transformers.__version__} does not know"
        )
    fields = transformers.PreTrainedConfig._decode_special_floats(copy.deepcopy(base.config))
    config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    guess = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return named[0](config) if named and named[0] else guess.from_config(config)


def skeleton_of(model: Any) -> Any:
    """`skeleton`, for a live model. None if it is not from transformers."""
    if (name := _architecture(model)) is None:
        return None
    original = next(cls for cls in type(model).__mro__ if _is_original(cls, name))
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return original(copy.deepcopy(model.config))


def _is_original(cls: type, name: str) -> bool:
    return cls.__name__ == name and cls.__module__.startswith("transformers.")


def check_output(out: Location, sources: list[Location | None], force: bool) -> None:
    for source in filter(None, sources):
        taken = [part.is_same(source) for part in paths.parts(out / WEIGHTS)]
        if out.is_same(source) or any(taken):
            raise ValueError(f"{out} is the source; write to another folder")
    if out.is_file():
        raise NotADirectoryError(f"{out} is a file; name a folder")
    if out.names() and not force:
        raise FileExistsError(f"{out} is not empty; pass --force (force=True) to replace its model")


def write_folder(
    contents: Contents,
    out: Location,
    base: Base | None,
    shard_size: int,
    naming: Any = tensors.tensor_names,
) -> None:
    """Nothing in `out` changes until all is written. Files of other names are left alone.

    The old weights go first and the new ones come last, so even a kill cannot leave weights beside
    another model's shards, config or tokenizer.
    """
    tokenizer = _OVERRIDING if base is not None and base.has_tokenizer else ()
    with paths.staged(out, [WEIGHTS, MODELOPT_CONFIG, *tokenizer], clear_first=True) as put:
        if base is not None:
            for name, data in base.companions.items():
                put(name, [data])
            put(CONFIG, [json.dumps(base.config, indent=2, sort_keys=True).encode() + b"\n"])
        native.write_shards(contents, out / WEIGHTS, shard_size, put, naming=naming)
