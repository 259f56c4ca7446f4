"""Reading YAML or JSON settings, with errors that name the file and the key."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fp8train.text_files import read_text

_HINTS = {"alias": "a pattern that starts with * needs quotes", r"'\t'": "indent with spaces"}


def read_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """A file's or a mapping's settings as plain containers, with `${...}` references resolved."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise TypeError(f"a config is a path or a mapping, got {type(source).__name__}")
    label = "config" if isinstance(source, Mapping) else f"config {os.fspath(source)!r}"
    try:
        if isinstance(source, Mapping):
            return _plain(source)
        text = _as_yaml(read_text(source, "config"))
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{label} must hold lines of the form 'key: value'")
        return _plain(OmegaConf.create(text))
    except yaml.YAMLError as error:
        raise ValueError(f"{label} is not valid YAML: {_yaml_fault(error)}") from None
    except OmegaConfBaseException as error:
        raise ValueError(f"{label}, key {error.full_key!r}: {_first_line(error)}") from None


def to_yaml(values: Mapping[str, Any]) -> str:
    """Text that `read_config` reads back as `values`."""

    def escaped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: escaped(item) for key, item in value.items()}
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(escaped(values))


def parse_value(key: str, text: str) -> Any:
    """The value of `key=text` on a command line, read as it would be in a file."""
    # The shell has taken the quotes off a pattern, whose leading * YAML would read as an alias.
    quoted = re.sub(r"(^|[\[{,]\s*)(\*[^\s,:'\]}]*)(?=\s*(?:[,:\]}]|$))", r"\1'\2'", text)
    try:
        return _plain(OmegaConf.from_dotlist([f"value={quoted}"]))["value"]
    except (yaml.YAMLError, OmegaConfBaseException):
        raise ValueError(f"cannot read {key}={text} as YAML; put text in quotes") from None


def check_keys(given: Iterable[Any], known: Iterable[str], prefix: str = "") -> None:
    choices = list(known)
    for key in given:
        if key not in choices:
            near = difflib.get_close_matches(str(key).lower(), choices, n=1)
            hint = f" (did you mean {prefix + near[0]!r}?)" if near else ""
            raise ValueError(
                f"unknown config key {prefix + str(key)!r}{hint}; "
                f"choose from {', '.join(prefix + choice for choice in choices)}"
            )


def _as_yaml(text: str) -> str:
    """Mend what YAML refuses in sound JSON, and in settings that were copied from a web page."""
    try:
        json.loads(text)
    except ValueError:
        return re.sub(r"(?m)^[ \xa0]*([\w.]+:\xa0+)?", lambda m: m[0].replace("\xa0", " "), text)
    # Valid JSON has tabs only between tokens, and may escape an emoji as a surrogate pair.
    return re.sub(
        r'"(?:[^"\\]|\\.)*"',
        lambda string: json.dumps(json.loads(string[0]), ensure_ascii=False),
        text.replace("\t", " "),
    )


def _plain(value: Any) -> Any:
    if isinstance(value, DictConfig | ListConfig):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value


def _yaml_fault(error: yaml.YAMLError) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return _first_line(error)
    said = f"{error.context} {error.problem}"
    hint = "".join(f"; {advice}" for sign, advice in _HINTS.items() if sign in said)
    return f"line {error.problem_mark.line + 1}: {error.problem}{hint}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
