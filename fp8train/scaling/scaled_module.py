"""A module as its scale state sees it, and the names by which a model's FP8 modules are known."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn

from fp8train.scaling.caster import Caster


class Sharding(Protocol):
    """What a module asks of the code that shards it, which `fp8train.distributed` plugs in."""

    def is_sharded(self, module: nn.Module) -> bool:
        """Whether the module's parameters are whole only while it runs."""

    def shards(self, model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """Each module, name and sharded parameter, even while the module shows a gathered one."""

    def sharded_parameters(self, model: nn.Module) -> Iterator[Any]:
        """FSDP2's records. Each has its `places` and its current sharded `parameter`."""

    def linear(self, layer: Any, input: Any, weight: Any, bias: Any) -> Tensor:
        """The module's product on DTensors."""

    def local_groups(self, layer: Any, input: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
        """This rank's groups of a stacked weight and its bias, which are DTensors."""

    def after_local_step(self, layers: Sequence[Any]) -> None:
        """These modules have advanced without a collective."""

    def release(self, layer: Any) -> None:
        """The module's casters are about to go."""


class ScaledModule(nn.Module):
    """The half of `Fp8Module` that keeps scale state."""

    _sharding: ClassVar[Sharding]
    _casters: dict[str, Caster]
    _name: str  # within the converted model; "" for a module that was built by hand
    _has_run = False  # in eager mode

    def _label(self) -> str:
        """What messages call the module."""
        raise NotImplementedError

    def _device(self) -> torch.device:
        """Where the module computes, as far as its parameters tell."""
        raise NotImplementedError

    def _forget_casts(self) -> None:
        for caster in self._casters.values():
            caster.forget()

    def _move_state(self, device: torch.device) -> None:
        for caster in self._casters.values():
            caster.move(device)


def casters_of(modules: Iterable[ScaledModule]) -> list[Caster]:
    """Each caster once, in the modules' order."""
    return list(dict.fromkeys(caster for module in modules for caster in module._casters.values()))


def share_input(modules: Sequence[ScaledModule]) -> None:
    """Give the modules one input caster. A member that is fed another tensor casts that one."""
    caster = modules[0]._casters["input"]
    caster.members = len(modules)
    for module in modules:
        module._casters["input"] = caster


Found = TypeVar("Found", bound=nn.Module)
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def named_modules(model: nn.Module, kind: type[Found]) -> dict[str, Found]:
    """The modules of one kind, in a fixed order, by the names that a plain state dict uses.

    A wrapper yields its name to the module that it wraps.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    return {plain_name(name): one for name, one in model.named_modules() if isinstance(one, kind)}


def plain_name(name: str) -> str:
    """A qualified name without the levels that compile, checkpoint and FSDP wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))
