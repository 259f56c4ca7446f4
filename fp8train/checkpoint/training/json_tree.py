"""Nested Python values as JSON plus named tensors, in place of a pickle.

A value that JSON lacks becomes `{"$": tag, "value": ...}`. Decoding imports no module and calls
nothing that the file names.
"""

import argparse
import base64
import collections
import datetime
import enum
import math
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fp8train.checkpoint.storage.safetensors_io import why_unstorable
from fp8train.recipes.names import RECIPES, portable, resolve

# The classes that a file may refer to by name, with their subclasses.
_CLASSES = (nn.Module, Optimizer, LRScheduler, DictConfig, ListConfig)
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}


def _attribute_dict(pairs: Any) -> Any:
    from lightning.fabric.utilities.data import AttributeDict

    return AttributeDict(pairs)


def _ordered(value: Any) -> Any:
    ordered = collections.OrderedDict(value["items"])
    if value["metadata"] is not None:
        ordered._metadata = value["metadata"]  # type: ignore[attr-defined]
    return ordered


# For each tag: the exact type, a simpler value that stands for it, and the way back.
_SIMPLER: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "size": (torch.Size, list, torch.Size),
    "range": (range, lambda v: [v.start, v.stop, v.step], lambda v: range(*v)),
    "complex": (complex, lambda v: [v.real, v.imag], lambda v: complex(*v)),
    "bytes": (bytes, lambda v: base64.b64encode(v).decode(), base64.b64decode),
    "counter": (collections.Counter, dict, collections.Counter),
    "deque": (collections.deque, lambda v: [list(v), v.maxlen], lambda v: collections.deque(*v)),
    "namespace": (argparse.Namespace, vars, lambda v: argparse.Namespace(**v)),
    "path": (type(pathlib.Path()), str, pathlib.Path),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, lambda v: str(v).removeprefix("torch."), lambda v: _dtype(v)),
    "dict_config": (DictConfig, OmegaConf.to_container, OmegaConf.create),
    "list_config": (ListConfig, OmegaConf.to_container, OmegaConf.create),
    "timedelta": (
        datetime.timedelta,
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda v: datetime.timedelta(*v),
    ),
}
_TAGS = {kind: tag for tag, (kind, _, _) in _SIMPLER.items()}
_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{tag: back for tag, (_, _, back) in _SIMPLER.items()},
    "float": float,
    "dict": dict,
    "ordered_dict": _ordered,
    "attribute_dict": _attribute_dict,
    "default_dict": lambda v: collections.defaultdict(_FACTORIES[v[0]], v[1]),
    "array": lambda v: v.numpy(),
    "scalar": lambda v: v.numpy()[()],
    "sparse": lambda v: torch.sparse_coo_tensor(*v, check_invariants=True),
    "class": lambda v: _find(v, _CLASSES),
    "recipe": resolve,
    "enum": lambda v: _find(v[0], (enum.Enum,))[v[1]],
}


def encode(value: Any) -> tuple[Any, dict[str, Tensor]]:
    """A JSON value and the tensors that it names. A `TypeError` names what cannot be encoded."""
    encoder = _Encoder()
    return encoder.encode(value, ()), encoder.tensors


def same_memory(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two views of the same elements, as the tied weights of a state dict are."""
    where = tensor.data_ptr() if tensor.numel() else id(tensor)
    return tensor.device, where, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: tuple[Any, ...], is_parent: bool = False) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [self.encode(item, (*path, index)) for index, item in enumerate(value)]
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return {key: self.encode(item, (*path, key)) for key, item in value.items()}
        tag, inner = self._tagged(value, path)
        tagged = {"$": tag, "value": inner}
        if kind in (DictConfig, ListConfig) and (is_parent or _refers_to_a_parent(value)):
            tagged["parent"] = self.encode(value._get_parent_container(), (*path, ".."), True)
        return tagged

    def _tagged(self, value: Any, path: tuple[Any, ...]) -> tuple[str, Any]:
        kind = type(value)
        if kind is float:
            return "float", repr(value)
        if kind is dict:
            pairs = value.items()
            return "dict", [[self.encode(k, path), self.encode(v, (*path, k))] for k, v in pairs]
        if kind in _TAGS:
            return _TAGS[kind], self.encode(_SIMPLER[_TAGS[kind]][1](value), path)
        if kind in RECIPES.values():
            return "recipe", self.encode(portable(value), path)
        if kind is collections.OrderedDict:
            metadata = self.encode(getattr(value, "_metadata", None), (*path, "_metadata"))
            return "ordered_dict", {"items": self.encode(dict(value), path), "metadata": metadata}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return "default_dict", [value.default_factory.__name__, self.encode(dict(value), path)]
        if kind.__name__ == "AttributeDict" and kind.__module__.startswith("lightning"):
            return "attribute_dict", self.encode(dict(value), path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return tag, self.encode(torch.from_numpy(np.array(value)), path)
        if kind in (Tensor, nn.Parameter):
            return self._tensor(value, path)
        if isinstance(value, enum.Enum) and value.name in kind.__members__ and _is_findable(kind):
            return "enum", [_address(kind), value.name]
        if isinstance(value, type) and issubclass(value, _CLASSES) and _is_findable(value):
            return "class", _address(value)
        what = f"the class {value.__name__}" if kind is type else f"a {kind.__qualname__}"
        raise _refusal(path, f"is {what}")

    def _tensor(self, value: Tensor, path: tuple[Any, ...]) -> tuple[str, Any]:
        if value.layout == torch.sparse_coo:
            return "sparse", self.encode([value._indices(), value._values(), value.shape], path)
        if reason := why_unstorable(value):
            raise _refusal(path, reason)
        memory = same_memory(value)
        if memory not in self._names:
            # The safetensors package refuses the surrogates of a path that is not UTF-8.
            name = "/".join(map(str, path)).encode(errors="backslashreplace").decode()
            while name in self.tensors or name == "__metadata__":
                name += "'"
            self._names[memory], self.tensors[name] = name, value
        return "tensor", self._names[memory]


def _refusal(path: tuple[Any, ...], problem: str) -> TypeError:
    where = "".join(f"[{key!r}]" for key in path)
    return TypeError(
        f"checkpoint{where} {problem}, which cannot be saved without pickle; store tensors and "
        "plain values there, or leave it out, as save_hyperparameters(ignore=...) does"
    )


def decode(value: Any, tensor: Callable[[str], Any]) -> Any:
    """Undo `encode`. `tensor` gives the tensor of a name."""
    if isinstance(value, list):
        return [decode(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(item, tensor) for key, item in value.items()}
    if value["$"] == "tensor":
        return tensor(value["value"])
    if value["$"] not in _DECODERS:
        raise ValueError(f"a value has the unknown type {value['$']!r}; upgrade fp8train")
    if value.get("parent") is not None:
        return OmegaConf.create(decode(value["value"], tensor), decode(value["parent"], tensor))
    return _DECODERS[value["$"]](decode(value["value"], tensor))


def _refers_to_a_parent(config: DictConfig | ListConfig) -> bool:
    alone = OmegaConf.create(OmegaConf.to_container(config), flags={"allow_objects": True})
    try:
        resolved = [OmegaConf.to_container(one, resolve=True) for one in (alone, config)]
    except OmegaConfBaseException:
        return True
    return repr(resolved[0]) != repr(resolved[1])  # NaN equals itself here


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"this torch has no dtype {name!r}")
    return dtype


def _address(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _lookup(address: list[str]) -> Any:
    found: Any = sys.modules.get(address[0])
    for name in address[1].split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def _is_findable(kind: type) -> bool:
    return _lookup(_address(kind)) is kind


def _find(address: list[str], bases: tuple[type, ...]) -> Any:
    found = _lookup(address)
    if not isinstance(found, type) or not issubclass(found, bases):
        raise ValueError(
            f"it names the class {'.'.join(address)}, which is not imported or is not a module, "
            "an optimizer, a scheduler or an enum; import it before loading"
        )
    return found
