"""Each layer's error under each recipe, from one batch, before any training."""

import contextlib
import copy
import glob
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8train.conversion.architectures import output_projections
from fp8train.conversion.convert import convert, revert
from fp8train.conversion.options import Patterns, listed
from fp8train.dtensors import is_dtensor
from fp8train.health.attention_replay import replay_attention
from fp8train.health.diagnosis import describe
from fp8train.health.grouped_replay import GroupedReplay, replay_groups
from fp8train.health.replay import LayerErrors, Replay
from fp8train.modules.base import fp8_layers
from fp8train.modules.grouped_base import GroupedModule
from fp8train.recipes import Recipe, RecipeLike, resolve
from fp8train.recipes.names import RECIPES


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare_recipes` found. It prints as a table of layers by recipes.

    Attributes:
        errors: `errors[layer][recipe]` has the relative L2 errors `output`, `grad_input` and
            `grad_weight`, each None if the batch did not need that product, and their `worst`. A
            layer that the batch never reached is missing.
        experts: For a weight of experts, `experts[layer][recipe]` is the number of the worst
            expert, whose errors those are.

    Example:
        >>> import torch
        >>> from fp8train import convert, health
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64))
        >>> comparison = health.compare_recipes(model, torch.randn(64, 64), recipes=["rowwise"])
        >>> options = comparison.propose(0.1)
        >>> options
        {'recipe': 'rowwise', 'overrides': {}, 'exclude': []}
        >>> report = convert(model, **options)
    """

    errors: dict[str, dict[str, LayerErrors]]
    _recipes: dict[str, RecipeLike]
    _unreached: list[str]
    _selection: dict[str, Any]
    _notes: list[str]
    experts: dict[str, dict[str, int]] = field(default_factory=dict)
    # For a weight of experts or attention, all weights of its module, which have one recipe.
    _siblings: dict[str, list[str]] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"experts": {}, "_siblings": {}} | state)  # version 1 has neither

    def propose(self, budget: float, recipe: RecipeLike | None = None) -> dict[str, Any]:
        """Choose a recipe for each layer that keeps its errors within `budget`.

        A layer keeps `recipe` if that is good enough. Otherwise it takes the first compared recipe
        that is, and is excluded if none is.

        Args:
            budget: The largest relative error, between 0 and 1, such as 0.05.
            recipe: The preferred one of the compared recipes. By default, the first.

        Returns:
            Keyword arguments for `convert` or `FP8Callback`: `recipe`, `overrides` and `exclude`,
            with `include` and `min_features` if `compare_recipes` was given them.

        Raises:
            ValueError: `budget` is out of range, no layer meets it, or `recipe` was not compared.
        """
        if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 < budget < 1:
            raise ValueError(
                f"budget must be a relative error between 0 and 1, such as 0.05, got {budget!r}"
            )
        base = next(iter(self._recipes)) if recipe is None else _label(resolve(recipe))
        if base not in self._recipes:
            raise ValueError(
                f"recipe {base} was not compared; choose from {', '.join(self._recipes)}"
            )
        worst = {layer: self._worst_errors(layer) for layer in self.errors}
        chosen = {
            glob.escape(layer): next(
                (label for label in (base, *own) if own[label] <= budget), None
            )
            for layer, own in worst.items()
        }
        if not any(chosen.values()):
            least = min(error for own in worst.values() for error in own.values())
            raise ValueError(
                f"no layer stays within a budget of {budget:g} under any recipe; "
                f"the least error is {least:.3g}"
            )
        overrides = {k: self._recipes[v] for k, v in chosen.items() if v and v != base}
        excluded = [pattern for pattern, label in chosen.items() if label is None]
        options = {"recipe": self._recipes[base], "overrides": overrides, **self._selection}
        options["exclude"] = [*options["exclude"], *excluded]
        if "include" in options:
            # By name, since a pattern might take an excluded layer back in.
            kept = [pattern for pattern, label in chosen.items() if label]
            options["include"] = [*kept, *map(glob.escape, self._unreached)]
        return options

    def _worst_errors(self, layer: str) -> dict[str, float]:
        """By recipe, over the weights that share the layer's."""
        group = [self.errors[name] for name in self._siblings.get(layer, [layer])]
        return {label: max(errors[label].worst for errors in group) for label in self._recipes}

    def __repr__(self) -> str:
        rows = [["layer", *self._recipes]]
        for layer, errors in self.errors.items():
            cells = [" ".join(_percent(value) for value in each) for each in errors.values()]
            if layer in self.experts:
                worst = self.experts[layer].values()
                cells = [f"#{number} {cell}" for number, cell in zip(worst, cells, strict=True)]
            rows.append([layer or "(the model)", *cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = (
            " | ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        )
        title = "Relative error in %, of each layer's output, input gradient and weight gradient"
        return "\n".join([title, *table, *self._notes])


def _percent(error: float | None) -> str:
    return "   -" if error is None else f"{100 * error:4.1f}"


def compare_recipes(
    model: nn.Module,
    batch: Any,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    recipes: Sequence[RecipeLike] = tuple(RECIPES),
    include: Patterns = None,
    exclude: Patterns = None,
    min_features: int = 0,
) -> Comparison:
    """Run one batch in high precision, and repeat each layer's three products under each recipe.

    The model, its gradients and torch's random streams are left as they were.

    Args:
        model: A model with whole, loaded weights: not sharded, on the meta device or within DDP.
        batch: The model's input. A tuple or list is passed as positional arguments, and a mapping
            as keywords.
        loss: `loss(model, batch)` runs the model and gives the scalar to differentiate. By default
            the model's own loss is used; if it returns none, its outputs get a Gaussian gradient.
        recipes: The recipes to compare, in order of preference.
        include: As for `convert`: the layers compared are those that it would take.
        exclude: As for `convert`.
        min_features: As for `convert`.

    Returns:
        A `Comparison`, which holds the errors and can propose options for `convert`.

    Raises:
        TypeError: `model` is not a module, or `loss` is not a function that returns one element.
        ValueError: The weights are not whole, a recipe or a pattern is invalid, or the batch
            reaches no layer.

    Example:
        >>> import torch
        >>> from fp8train import health
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64))
        >>> errors = health.compare_recipes(model, torch.randn(64, 64)).errors["0"]
        >>> errors["mxfp8"].output < errors["nvfp4"].output
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of (model, batch), got {type(loss).__name__}")
    chosen = [recipes] if isinstance(recipes, str | Recipe | Mapping) else list(recipes)
    given = {_label(resolve(recipe)): recipe for recipe in chosen}
    if not given:
        raise ValueError(f"recipes is empty; choose from {', '.join(RECIPES)}")
    selection: dict[str, Any] = {"exclude": listed("exclude", exclude)}
    selection |= {"include": listed("include", include)} if include is not None else {}
    selection |= {"min_features": min_features} if min_features != 0 else {}

    resolved = {label: resolve(recipe) for label, recipe in given.items()}
    with torch.inference_mode(False), torch.enable_grad(), _eagerly():
        twin = _twin(model)
        convert(twin, **selection)
        layers = fp8_layers(twin)
        grouped = {name for name, layer in layers.items() if isinstance(layer, GroupedModule)}
        revert(twin)
        replays: dict[str, Replay | GroupedReplay] = {}
        siblings: dict[str, list[str]] = {}
        for name, layer in layers.items():
            if name in grouped:
                replays |= (own := replay_groups(name, layer, resolved))
                siblings |= {key: list(own) for key in own}
            elif isinstance(layer, nn.MultiheadAttention):
                replays |= (inner := replay_attention(name, layer, resolved))
                unit = [*inner, output_projections({name: layer})[name]]
                siblings |= dict.fromkeys(unit, unit)
            else:
                replays[name] = Replay(name, layer, resolved)
        devices = {p.device.index for p in twin.parameters() if p.device.type == "cuda"}
        with torch.random.fork_rng(devices=sorted(devices)):
            notes = _differentiate(twin, batch, loss)

    errors = {name: replay.errors() for name, replay in replays.items() if replay.called}
    unreached = [name for name in replays if name not in errors]
    if not errors:
        raise ValueError("the batch reached none of the layers; is it empty?")
    if unreached:
        notes.append(f"The batch never reached {', '.join(unreached)}.")
    experts = {
        name: replay.worst_experts()
        for name, replay in replays.items()
        if isinstance(replay, GroupedReplay) and replay.called
    }
    if experts:
        notes.append("Of experts, the errors are those of the worst, whose number follows the #.")
    return Comparison(errors, given, unreached, selection, notes, experts, siblings)


def _label(recipe: Recipe) -> str:
    fields = describe(recipe)
    name = fields.pop("name")
    return f"{name}({', '.join(f'{k}={v}' for k, v in fields.items())})" if fields else name


def _twin(model: nn.Module) -> nn.Module:
    """A copy with buffers and gradients of its own, whose parameters share the model's memory."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("compare recipes on the model itself, before wrapping it in DDP")
    memo = {}
    for name, parameter in model.named_parameters():
        if parameter.is_meta or is_dtensor(parameter):
            state = "on the meta device" if parameter.is_meta else "sharded"
            raise ValueError(f"{name} is {state}; compare recipes on whole, loaded weights")
        memo[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
    return copy.deepcopy(model, memo)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Turn `torch.compile` off, unless it was never imported: importing it takes seconds."""
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _differentiate(
    model: nn.Module, batch: Any, loss: Callable[[Any, Any], Tensor] | None
) -> list[str]:
    """Run forward and backward. Returns notes for the user on how the gradient was made."""
    # Detached, so that no gradient reaches the caller's tensors.
    batch = _detached(batch)
    notes = []
    if loss is not None:
        value = loss(model, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TypeError(f"loss must return a tensor with one element, got {got}")
    else:
        args = (
            ()
            if isinstance(batch, Mapping)
            else batch
            if isinstance(batch, tuple | list)
            else (batch,)
        )
        output = model(*args, **(batch if isinstance(batch, Mapping) else {}))
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if isinstance(own, Tensor) and own.numel() == 1:
            value = own
        else:
            value = _random_projection(output)
            notes.append("The model gave no loss, so its outputs got a Gaussian gradient.")
    if not value.requires_grad:
        return ["Nothing needs a gradient, so only outputs were compared."]
    value.backward()
    return notes


def _detached(batch: Any) -> Any:
    def detach(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_() if tensor.requires_grad else tensor

    return tree_map_only(Tensor, detach, batch)


def _random_projection(output: Any) -> Tensor:
    total = torch.zeros((), dtype=torch.float32, device="cpu")
    generator = torch.Generator().manual_seed(0)
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            noise = torch.randn(leaf.shape, generator=generator, dtype=torch.float32, device="cpu")
            total = total + (leaf * noise.to(leaf.device)).sum()
    return total
