"""Reading YAML or JSON settings, with errors that name the file and the key."""

import contextlib
import difflib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fp8train.text_files import read_text

_HINTS = {"alias": "a pattern that starts with * needs quotes", r"'\t'": "indent with spaces"}
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
# YAML reads 0100 in base 8 and 1:30 in base 60. Up to 07, bases 8 and 10 agree.
_OTHER_BASE = re.compile(r"[-+]?0[0_]*[1-7]_*[0-7][0-7_]*$|.*:")
_THOUSANDS = re.compile(r"(?<![\d._])(?!0)\d{1,3}\.000(?![\d.eE])")


def read_config(
    source: str | os.PathLike[str] | Mapping[str, Any], counts: Collection[str] = ()
) -> dict[str, Any]:
    """A file's or a mapping's settings as plain containers, with `${...}` references resolved.

    `counts` names the keys that the caller rounds to integers; see `check_count`.
    """
    if not isinstance(source, str | os.PathLike | Mapping):
        raise TypeError(f"a config is a path or a mapping, got {type(source).__name__}")
    label = "config" if isinstance(source, Mapping) else f"config {os.fspath(source)!r}"
    content = source if isinstance(source, Mapping) else read_text(source, "config")
    try:
        return _plain(_parse(content, counts) if isinstance(content, str) else content)
    except yaml.YAMLError as error:
        raise ValueError(f"{label} is not valid YAML: {_yaml_fault(error)}") from None
    except OmegaConfBaseException as error:
        raise ValueError(f"{label}, key {error.full_key!r}: {_first_line(error)}") from None
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None


def to_yaml(values: Mapping[str, Any]) -> str:
    """Text that `read_config` reads back as `values`."""

    def escaped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [escaped(item) for item in value]
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(escaped(values))


def parse_value(key: str, text: str, counts: Collection[str] = ()) -> Any:
    """The value of `key=text` on a command line, read as it would be in a file."""
    # The shell has taken the quotes off a pattern, whose leading * YAML would read as an alias.
    quoted = re.sub(r"(^|[\[{,]\s*)(\*[^\s,:'\]}]*)(?=\s*(?:[,:\]}]|$))", r"\1'\2'", text)
    try:
        value = _plain(OmegaConf.from_dotlist([f"value={quoted}"]))["value"]
        _check_numbers(yaml.compose(quoted, yaml.SafeLoader), key, counts)
    except (yaml.YAMLError, OmegaConfBaseException):
        raise ValueError(f"cannot read {key}={text} as YAML; put text in quotes") from None
    return value


def check_count(key: str, text: str) -> None:
    """Refuse a count like 10.000, which is ten thousand in much of the world and ten elsewhere."""
    if found := _THOUSANDS.search(text):
        low = found[0].partition(".")[0]
        raise ValueError(f"{found[0]} is ambiguous for {key!r}; write {low} or {low}000")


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


def _parse(text: str, counts: Collection[str]) -> Any:
    def check_object(pairs: list[tuple[str, Any]]) -> None:
        seen = set()
        for key, value in pairs:
            if key in seen:
                raise ValueError(f"found duplicate key {key}")
            seen.add(key)
            if key.rpartition(".")[2] in counts:
                check_count(key, str(value))

    with contextlib.suppress(json.JSONDecodeError):
        json.loads(text, parse_float=str, object_pairs_hook=check_object)  # numbers as typed
        if isinstance(values := json.loads(text), dict):
            return OmegaConf.create(values)
    # Settings that were copied from a web page are indented with no-break spaces.
    text = re.sub(r"(?m)^[ \xa0]*([\w.]+:\xa0+)?", lambda m: m[0].replace("\xa0", " "), text)
    # YAML refuses the control characters that Latin-1 makes of stray bytes, even in a comment.
    text = re.sub("#.*", lambda comment: re.sub("[\x80-\x9f]", "\ufffd", comment[0]), text)
    if not isinstance(root := yaml.compose(text, yaml.SafeLoader), yaml.MappingNode | None):
        raise ValueError("the file must hold lines of the form 'key: value'")
    config = OmegaConf.create(text)  # first, since it refuses aliases that expand without end
    _check_numbers(root, "", counts)
    return config


def _check_numbers(node: yaml.Node | None, key: str, counts: Collection[str]) -> None:
    """Refuse a number that YAML reads otherwise than its writer may have meant."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            _check_numbers(value, name.value, counts)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_numbers(item, key, counts)
    elif node is not None:
        if node.tag in _NUMBER_TAGS and _OTHER_BASE.match(node.value):
            raise ValueError(
                f"YAML would read {node.value} for {key!r} in base 8 or 60; write a decimal "
                "number with no leading zero, or put text in quotes"
            )
        if key.rpartition(".")[2] in counts:
            check_count(key, node.value)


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
