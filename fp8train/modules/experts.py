"""The routed experts of transformers' models, run through its experts interface.

The interface calls the function that `module.config` names. Going through it, and not replacing
`forward`, also serves expert parallelism, which keeps the bound `forward` that it found.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fp8train.dtensors import is_dtensor
from fp8train.kernels import routing
from fp8train.modules.base import Fp8Module, Weight
from fp8train.modules.gates import apply_gate, is_plain_swiglu
from fp8train.modules.grouped_base import GroupedModule
from fp8train.modules.inputs import check_integers, refuse_transforms
from fp8train.pickling import pickled_as
from fp8train.recipes import Recipe

IMPLEMENTATION = "fp8train"


class _Config:
    """The model's own config, but for the implementation of experts. All layers share that one."""

    _experts_implementation = IMPLEMENTATION

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_config":
            object.__setattr__(self, name, value)
        else:
            setattr(self._config, name, value)


class RoutedExperts(nn.Module):
    """Goes in front of a class with the experts interface. A subclass gives it `_project`."""

    @property
    def config(self) -> _Config:
        return _Config(self._own_config)

    @config.setter
    def config(self, config: Any) -> None:
        own = config._config if isinstance(config, _Config) else config
        self._own_config = self.__dict__["config"] = own

    def _register(self) -> None:
        """Call this on getting the class, and on being unpickled."""
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(IMPLEMENTATION, run_experts)
        # The plain class finds its config in the same place. torch 2.11 cannot trace reading it.
        self._own_config = self.__dict__["config"]

    def _stacked(self, parameter: str, x: Tensor) -> tuple[Any, Tensor | None]:
        """This rank's `[groups, out, in]` of a weight, and its bias."""
        weight = getattr(self, parameter)
        bias = getattr(self, f"{parameter}_bias") if self.has_bias else None
        if is_dtensor(weight) or is_dtensor(x):
            weight, bias = Fp8Module._sharding.local_groups(self, x, weight, bias)
        return weight.mT if self.is_transposed else weight, bias


@pickled_as("Fp8Experts")
class Fp8Experts(RoutedExperts, GroupedModule):
    """The experts of one layer, called with `(hidden_states, top_k_index, top_k_weights)`."""

    _weighted = ("down_proj",)

    @staticmethod
    def _weights_of(module: Any) -> list[Weight]:
        """Sharding hides the shapes, so those that conversion found are kept."""
        if "_weight_shapes" not in vars(module) and not _has_usual_weights(module):
            return []
        shapes = vars(module).get("_weight_shapes") or {
            name: _shape(module, name) for name in parameter_names(module)
        }
        weights = zip(shapes, shapes.values(), [("input",), ("input", "grad")], strict=True)
        return [
            Weight(module, name, shape, module.is_transposed, roles)
            for name, shape, roles in weights
        ]

    def _configure(self, recipe: Recipe, backend: str, name: str = "") -> None:
        self._weight_shapes = {weight.parameter: weight.shape for weight in self._weights()}
        super()._configure(recipe, backend, name)

    def _start(self) -> None:
        self._register()
        super()._start()

    def _unconfigure(self) -> None:
        super()._unconfigure()
        del self._weight_shapes, self._own_config

    def _label(self) -> str:
        return f"FP8 experts {self._name!r}" if self._name else "FP8 experts"

    def extra_repr(self) -> str:
        return f"recipe={self._recipe.name}"


def parameter_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _has_usual_weights(experts: Any) -> bool:
    return hasattr(experts, "has_gate") and all(
        isinstance(getattr(experts, name, None), Tensor) for name in parameter_names(experts)
    )


def _shape(experts: Any, parameter: str) -> tuple[int, int, int]:
    """`[groups, out, in]`; zeros if it cannot be told, as FSDP1 leaves a parameter."""
    tensor = getattr(experts, parameter)
    shape = getattr(tensor, "ds_shape", tensor.shape)  # DeepSpeed ZeRO-3 empties it
    number, rows, cols = shape if len(shape) == 3 else (0, 0, 0)
    return (number, cols, rows) if experts.is_transposed else (number, rows, cols)


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each token's weighted sum over its experts. An id that names no expert adds nothing."""
    _check_routing(experts, hidden_states, top_k_index, top_k_weights)
    first, second = parameter_names(experts)
    up, down = experts._stacked(first, hidden_states), experts._stacked(second, hidden_states)
    (number, *_), (tokens, choices) = up[0].shape, top_k_index.shape
    pairs = routing.from_ids(top_k_index, number)
    by_token, padded = routing.by_token(pairs, tokens, choices), routing.in_place(pairs)

    x, kind = hidden_states, hidden_states.device.type
    if x.is_floating_point() and (kind == "meta" or not torch.is_autocast_enabled(kind)):
        x = x.to(up[0].dtype)  # as transformers does
    h = experts._project(first, *up, x, by_token, padded)
    gated = is_plain_swiglu(experts)
    h = h if gated else apply_gate(experts, h)

    if getattr(experts, "has_post_expert_norm", False):
        y = experts._project(second, *down, h, padded, pairs, gated)
        if hasattr(experts, "_apply_post_expert_norm"):
            y = experts._apply_post_expert_norm(y, top_k_index.flatten().clamp(0, number - 1))
        else:  # transformers 5.21 has one norm for all experts, and calls it itself
            y = experts.post_expert_norm(y)
        absent = ((top_k_index < 0) | (top_k_index >= number))[..., None]
        terms = y.view(tokens, choices, y.shape[1]).masked_fill(absent, 0)
        out = (terms * top_k_weights[..., None].masked_fill(absent, 0)).sum(1)
    else:
        factors = routing.spread(top_k_weights, pairs)
        out = experts._project(second, *down, h, padded, by_token, gated, factors)
    return out.to(hidden_states.dtype)


def _check_routing(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> None:
    refuse_transforms(x, weights)
    check_integers(experts, "top_k_index", ids, x)
    if x.dim() != 2 or ids.dim() != 2 or ids.shape != weights.shape or ids.shape[0] != x.shape[0]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, ids, weights))
        raise ValueError(
            f"{experts._label()} take [tokens, hidden] states with [tokens, k] ids and weights, "
            f"got shapes {shapes}"
        )
