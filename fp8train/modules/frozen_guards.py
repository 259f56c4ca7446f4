"""Checks on the methods of other libraries that would lose a frozen weight without a word.

They wrap the methods of the libraries' base classes, since a frozen module does not know which
models hold it. A model with no frozen module is not affected.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from fp8train.scaling.scaled_module import plain_name

Method = Callable[..., Any]


def _frozen_keys(model: nn.Module) -> list[str]:
    """The keys that the model's frozen weights had as parameters."""
    return [
        f"{plain_name(name)}.{parameter}"
        for name, module in model.named_modules()
        if getattr(type(module), "_is_frozen", False)
        for parameter in module._records  # type: ignore[union-attr]
    ]


def _refusing(save_pretrained: Method) -> Method:
    @functools.wraps(save_pretrained)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        # With adapters, transformers saves only them. diffusers has the flag too, and saves all.
        adapted = getattr(model, "_hf_peft_config_loaded", False)
        if not (adapted and hasattr(model, "get_adapter_state_dict")):
            frozen = _frozen_keys(model)
            if frozen:
                call = inspect.signature(save_pretrained).bind_partial(model, *args, **kwargs)
                state = call.arguments.get("state_dict")
                frozen = [key for key in frozen if state is None or key not in state]
            if frozen:
                raise RuntimeError(
                    f"save_pretrained cannot write frozen weights such as {frozen[0]!r}: the "
                    "folder would load with random ones. Use fp8train.checkpoint.export(model, "
                    'folder), with format="bf16" for plain weights, or fp8train.checkpoint.save'
                )
        return save_pretrained(model, *args, **kwargs)

    return checked


def _warning(inject_adapter: Method) -> Method:
    @functools.wraps(inject_adapter)
    def checked(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return inject_adapter(tuner, model, adapter_name, *args, **kwargs)
        finally:
            # Only now has PEFT turned names such as `gate_proj` into `target_parameters`.
            _warn_of_missed_targets(model, tuner.peft_config.get(adapter_name), adapter_name)

    return checked


def _warn_of_missed_targets(model: nn.Module, config: Any, adapter: str) -> None:
    targets = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    missed = [
        key
        for key in _frozen_keys(model)
        if f".{key}".endswith(targets) or f".modules_to_save.{adapter}." in key
    ]
    if missed:
        warnings.warn(
            f"adapter {adapter!r} leaves {missed[0]!r} as it is ({len(missed)} in all): PEFT's "
            "target_parameters, which adapt experts, and modules_to_save need parameters, and "
            "these weights are frozen. To adapt them too, load the checkpoint without frozen=True "
            "and call fp8train.convert",
            stacklevel=3,
        )


_GUARDS = {
    "transformers.modeling_utils": ("PreTrainedModel", "save_pretrained", _refusing),
    "diffusers.models.modeling_utils": ("ModelMixin", "save_pretrained", _refusing),
    "huggingface_hub.hub_mixin": ("PyTorchModelHubMixin", "save_pretrained", _refusing),
    "peft.tuners.tuners_utils": ("BaseTuner", "inject_adapter", _warning),
}
_pending = set(_GUARDS)


def _guard_imported(*_: Any) -> None:
    for path in list(_pending):
        name, method, wrap = _GUARDS[path]
        if (cls := getattr(sys.modules.get(path), name, None)) is not None:
            _pending.discard(path)
            setattr(cls, method, wrap(getattr(cls, method)))


@functools.cache
def install_guards() -> None:
    """This imports nothing. A library that is imported later is guarded when it builds a model."""
    _guard_imported()
    nn.modules.module.register_module_module_registration_hook(_guard_imported)
