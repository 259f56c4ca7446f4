"""The settings of `fp8train train`: their defaults, how they merge, and what is refused."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fp8train.config_files import check_count, check_keys, parse_value, read_config, to_yaml
from fp8train.demo.model import ByteModel
from fp8train.kernels import backends
from fp8train.recipes import resolve
from fp8train.recipes.names import RECIPES

SAVED_CONFIG = "config.yaml"


def _one_of(*choices: str) -> Any:
    """A field whose default is its first choice."""
    return field(default=choices[0], metadata={"choices": choices})


def _zero_or_more() -> Any:
    return field(default=0, metadata={"least": 0})


@dataclass
class ModelConfig:
    width: int = 128
    depth: int = 2
    heads: int = 4
    hidden: int = 384
    context: int = 64
    experts: int = _zero_or_more()
    top_k: int = 2

    def build(self) -> ByteModel:
        return ByteModel(self.width, self.depth, self.heads, self.hidden, self.experts, self.top_k)


@dataclass
class DataConfig:
    path: str | None = None


@dataclass
class Config:
    recipe: Any = "delayed"
    backend: str = _one_of(*backends.NAMES)
    steps: int = 400
    out: str | None = None
    resume: bool = False
    seed: int = _zero_or_more()
    batch_size: int = 16
    lr: float = 2e-3
    optimizer: str = _one_of("adamw", "fp8")
    val_every: int = 100
    val_batches: int = 8
    sample_bytes: int = field(default=200, metadata={"least": 0})
    health_every: int = _zero_or_more()
    include: Any = None
    exclude: Any = None
    overrides: Any = None
    fuse: bool = False
    compile: bool = False
    precision: str = _one_of("auto", "32-true", "bf16-mixed")
    accelerator: str = _one_of("auto", "cpu", "cuda")
    devices: int = 1
    nodes: int = 1
    strategy: str = _one_of("auto", "ddp", "fsdp2")
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    def to_yaml(self) -> str:
        """Text that `load` reads back as this config."""
        values = {**dataclasses.asdict(self), "recipe": self.recipe or "none"}
        return to_yaml(values)


_COUNTS = {
    spec.name
    for section in (Config, ModelConfig)
    for spec in dataclasses.fields(section)
    if spec.type is int
}


def load(path: str | None, overrides: Sequence[str] = ()) -> Config:
    """The defaults, then the file, then each `key=value`. The baseline's `recipe` is None.

    A run that is resumed with no file starts from its own saved one.
    """
    values: dict[str, Any] = {}
    for key, value in ({} if path is None else read_config(path, _COUNTS)).items():
        _set(values, str(key), value)
    pairs = [word.partition("=")[::2] for word in overrides]
    # `recipe=` replaces the file's recipe whole, so `recipe.margin=` must come after it.
    for key, text in sorted(pairs, key=lambda pair: "." in pair[0]):
        _set(values, key.strip(), _parse(key.strip(), text))
    if path is None and values.get("resume") is True and isinstance(values.get("out"), str):
        saved = Path(values["out"], SAVED_CONFIG).expanduser()
        if saved.is_file():
            return load(str(saved), overrides)
    config = _build(Config, values)
    config.recipe = _recipe(config.recipe)
    _check_together(config)
    return config


def _parse(key: str, text: str) -> Any:
    """Paths and single patterns are taken as typed, so that out=1e3 names the directory "1e3"."""
    pattern = key in ("include", "exclude") and not text.startswith(("[", "'", '"'))
    return text if pattern or key in ("out", "data.path") else parse_value(key, text, _COUNTS)


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    """Only the first dot nests: the keys of `overrides` are patterns with dots of their own."""
    section, dot, rest = key.partition(".")
    if dot:
        value = {rest: value}
    before = values.get(section)
    if section == "recipe" and dot and isinstance(before, str):
        before = {"name": before}
    merges = dot or section in ("model", "data")
    if merges and isinstance(before, Mapping) and isinstance(value, Mapping):
        value = {**before, **value}
    values[section] = value


def _build(kind: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    fields = {spec.name: spec for spec in dataclasses.fields(kind)}
    check_keys(values, fields, prefix)
    return kind(**{key: _checked(fields[key], prefix + key, values[key]) for key in values})


def _checked(spec: dataclasses.Field[Any], key: str, value: Any) -> Any:
    if spec.type in (int, float) and isinstance(value, str):  # as `${oc.env:NAME}` gives them
        if spec.type is int:
            check_count(key, value)
        with contextlib.suppress(ValueError):
            value = float(value)
    number = type(value) in (int, float) and abs(value) <= sys.float_info.max
    if spec.type is Any:
        return value
    if dataclasses.is_dataclass(spec.type):
        if isinstance(value, Mapping | None):
            return _build(spec.type, value or {}, f"{key}.")
        names = (f"{key}.{inner.name}" for inner in dataclasses.fields(spec.type))
        expected = f"a section with the keys {', '.join(names)}"
    elif choices := spec.metadata.get("choices"):
        if isinstance(value, str) and value.strip().lower() in choices:
            return value.strip().lower()
        expected = f"one of {', '.join(choices)}"
    elif spec.type is bool:
        if isinstance(value, bool):
            return value
        expected = "true or false"
    elif spec.type is int:
        least = spec.metadata.get("least", 1)
        if number and value == int(value) and least <= value < 2**32:
            return int(value)
        expected = f"a whole number from {least} to {2**32 - 1}"
    elif spec.type is float:
        if number and value > 0:
            return float(value)
        expected = "a number above 0"
    else:
        if value is None or (isinstance(value, str) and value):
            return value
        expected = "a path (in quotes, if it looks like a number)"
    raise ValueError(f"config key {key!r} must be {expected}, got {value!r}")


def _recipe(value: Any) -> dict[str, Any] | None:
    fields = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = fields.pop("name", "delayed")
    canonical = name.strip().lower() if isinstance(name, str) else None
    if canonical != "none" and canonical not in RECIPES:
        raise ValueError(f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}, none")
    if canonical != "none":
        return resolve({"name": canonical, **fields}).to_dict()
    if fields:
        raise ValueError(f"recipe 'none' is the baseline and has no field {next(iter(fields))!r}")
    return None


def _check_together(config: Config) -> None:
    width, heads = config.model.width, config.model.heads
    if width % (2 * heads):
        raise ValueError(
            f"model.width must be a multiple of 2 * model.heads = {2 * heads}, got {width}"
        )
    if 0 < (experts := config.model.experts) < config.model.top_k:
        raise ValueError(
            f"model.top_k must be at most model.experts = {experts}, got {config.model.top_k}"
        )
    if config.batch_size % config.ranks:
        raise ValueError(
            f"batch_size is shared between all ranks, so it must be a multiple of "
            f"devices * nodes = {config.ranks}, got {config.batch_size}"
        )
    if config.resume and config.out is None:
        raise ValueError("resume=true needs out=, the directory of the run to continue")
