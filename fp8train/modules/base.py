"""The contract of FP8 modules. State, ranks, health, files and the report see only this."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fp8train.dtensors import compute_device
from fp8train.modules.function import Gemms
from fp8train.recipes import Recipe, resolve
from fp8train.recipes.base import ROLES
from fp8train.recipes.names import portable
from fp8train.scaling import registry, stepping, tracing
from fp8train.scaling.caster import Caster, clock
from fp8train.scaling.scaled_module import ScaledModule, join, named_modules

_SAVED = ("_recipe", "_backend", "_name", "_casters", "_plain_class")
# These belong to one process. The last two are found only in the first release's pickles.
_UNSAVED = ("_gemms", "_has_run", "_shards", "_ticket", "_gather", "_gather_obstacle")


class Weight(NamedTuple):
    """A parameter that a module multiplies by, in FP8 or, before conversion, not yet."""

    module: Any
    parameter: str
    shape: tuple[int, ...]  # [out_features, in_features], after an optional number of groups
    transposed: bool = False  # the parameter has those two dimensions the other way round
    # The roles whose cast also gathers or gates, which takes plain code a pass of its own.
    absorbs: tuple[str, ...] = ()
    split: bool = False  # a call may cast runs of its rows apart

    @property
    def name(self) -> str:
        """What follows the module's name in state keys and reports; nothing for `weight`."""
        return "" if self.parameter == "weight" else self.parameter

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape

    def caster(self, role: str) -> Caster:
        return self.module._casters[join(self.name, role)]


class Fp8Module(ScaledModule):
    """A module whose weights run on quantized GEMMs.

    A subclass says what its weights are, in `_weights_of`. Each gets three casters in `_casters`,
    from `_configure` until `_unconfigure`. Its forward starts with `_begin_call`, and gives each
    weight's caster the parameter or a view of it, which is all that `cached_weights` needs.
    """

    _plain_class: type  # what `revert` makes of it; an instance has its own if it was converted
    _shards: dict[str, Any]  # for `_sharding` to keep what it needs, by parameter name

    @property
    def recipe(self) -> Recipe:
        """How the operands are scaled. `convert` changes it."""
        return self._recipe

    @property
    def backend(self) -> str:
        """The name of what runs the casts and GEMMs."""
        return self._backend

    @staticmethod
    def _weights_of(module: Any) -> list[Weight]:
        """The weights of a module of this class, or of the plain class that converts to it."""
        raise NotImplementedError

    def _weights(self) -> list[Weight]:
        return self._weights_of(self)

    def _configure(self, recipe: Recipe, backend: str, name: str = "") -> None:
        """Start from no history. `name` appears in errors and keys stochastic rounding."""
        self._sharding.release(self)
        self._recipe, self._backend, self._name = recipe, backend, name
        device = self._device()
        self._casters = {
            join(weight.name, role): self._new_caster(weight, role, device)
            for weight in self._weights()
            for role in ROLES
        }
        self._start()

    def _new_caster(self, weight: Weight, role: str, device: torch.device) -> Caster:
        return Caster(self._recipe, role, self._backend, device, self._stream(weight))

    def _start(self) -> None:
        self._gemms, self._shards = Gemms.of(self._recipe, self._backend), {}
        stepping.install_hooks()
        registry.track(self)

    def _unconfigure(self) -> None:
        registry.untrack(self)
        tracing.stop_watching(self)
        self._sharding.release(self)
        for name in (*_SAVED, *_UNSAVED):
            vars(self).pop(name, None)

    def _drop_history(self) -> None:
        """A constructor initialises its parameters before there are casters."""
        for caster in self.__dict__.get("_casters", {}).values():
            caster.reset()

    def _begin_call(self, input: Tensor, caster: Caster) -> None:
        """Bring the state to the input's device. `caster` is one that no sibling shares."""
        device = input.device
        if torch.compiler.is_compiling():
            tracing.before_tracing(device)
            if caster.device != device and not input.is_meta:
                tracing.move_state_outside_the_graph(self, device)
            return
        clock.calls += 1
        if caster.device != device:
            self._move_state(device)
        if not self._has_run:
            self._has_run = True
            registry.note_calling_model()

    def _recomputes_weight(self) -> bool:
        """A saved FP8 weight would be a whole one on every rank, which defeats sharding."""
        chosen = self._recipe.recompute_weight
        return self._sharding.is_sharded(self) if chosen is None else chosen

    def _stream(self, weight: Weight) -> int:
        return zlib.crc32(join(self._name, weight.name).encode())

    def _device(self) -> torch.device:
        # FSDP1 replaces parameters by plain attributes; a parametrized weight is costly to read.
        parameter = next(self.parameters(), None)
        if parameter is None:
            owner: nn.Module = self
            name = self._weights()[0].parameter
            if parametrize.is_parametrized(self, name):
                owner = self.get_submodule(f"parametrizations.{name}")
                name = "original" if owner.is_tensor else "original0"
            parameter = getattr(owner, name, None)
        if parameter is None:  # within FSDP1's own `to`; the state then moves in the next call
            return next(iter(self._casters.values())).device
        return compute_device(parameter)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Fp8Module":
        self._forget_casts()
        super()._apply(fn, recurse)
        self._move_state(self._device())
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._forget_casts()
        super()._load_from_state_dict(*args, **kwargs)

    def train(self, mode: bool = True) -> "Fp8Module":
        """As `nn.Module.train`. In eval mode each tensor scales from itself."""
        if mode != self.training:
            self._forget_casts()
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in super().__getstate__().items() if key not in _UNSAVED}
        return state | {"_recipe": portable(self._recipe)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key not in _UNSAVED})
        self._recipe = resolve(state["_recipe"])
        for weight in self._weights():
            for caster in map(weight.caster, ROLES):
                vars(caster).setdefault("stream", self._stream(weight))  # version 1 has none
                if caster.device.type == "meta":
                    caster.move(torch.device("cpu"))
        self._start()

    def _replicate_for_data_parallel(self) -> "Fp8Module":
        raise RuntimeError(
            "nn.DataParallel's replicas cannot share FP8 scale state; use DistributedDataParallel"
        )


def fp8_layers(model: nn.Module) -> dict[str, Fp8Module]:
    """The model's FP8 modules in a fixed order, by the names that its plain state dict uses."""
    return named_modules(model, Fp8Module)


def fp8_weights(model: nn.Module) -> dict[str, Weight]:
    """The weights of those modules, by the names that their scale state has."""
    layers = fp8_layers(model).items()
    return {
        join(name, weight.name): weight for name, layer in layers for weight in layer._weights()
    }
