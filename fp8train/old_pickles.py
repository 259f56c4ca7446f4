"""Where the names in the first release's pickles have gone. Later pickles use `pickling`."""

import functools
import pkgutil
import sys
import types
from typing import Any

import torch

from fp8train.conversion.convert import KeepCallingLinears
from fp8train.pickling import derive

_MOVED = {
    "callback.callback": {"FP8Callback": "callback.lightning.callback:FP8Callback"},
    "checkpoint.lightning_io": {
        "SafetensorsCheckpoint": "checkpoint.training.lightning_io:SafetensorsCheckpoint"
    },
    "modules.caster": {"Caster": "scaling.caster:Caster"},
    "modules.classes": {"_new": "old_pickles:_new_derived"},
    "modules.conversion": {"_keep_calling_linears": "old_pickles:_keep_calling_linears"},
    "modules.fused": {"SwiGLUForward": "conversion.fusion:SwiGLUForward"},
    "modules.report": {
        "ConversionReport": "conversion.report:ConversionReport",
        "Row": "conversion.report:Row",
    },
    "modules.stepping": {"_Ticket": "scaling.registry:_CopyTracker"},
}

_keep_calling_linears = KeepCallingLinears()


def _new_derived(mixin: type, base: type) -> Any:
    return object.__new__(derive(mixin, base))


def _find(module: str, name: str) -> Any:
    if name not in _MOVED[module]:
        raise AttributeError(f"module 'fp8train.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"fp8train.{_MOVED[module][name]}")


def install() -> None:
    for module in _MOVED:
        path = f"fp8train.{module}"
        found = sys.modules.setdefault(path, types.ModuleType(path))
        vars(found)["__getattr__"] = functools.partial(_find, module)
        # A `weights_only` load knows an allowed class by its present path, so allow the old one.
        for name in {"Caster", "_Ticket"} & _MOVED[module].keys():
            torch.serialization.add_safe_globals([(_find(module, name), f"{path}.{name}")])
