"""Repeating the grouped products of experts under each recipe, as the model runs."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8train.conversion.converters import to_fp8_class
from fp8train.formats.grouped import GROUP_ROWS, Groups
from fp8train.health.grouped_measure import add_by_group, rows_by_group
from fp8train.health.replay import (
    LayerErrors,
    check_finite,
    on_gradient,
    quantized_products,
    relative_error,
)
from fp8train.health.worst_expert import has_enough
from fp8train.kernels import routing
from fp8train.kernels.routing import Rows
from fp8train.modules.grouped import Fp8GroupedLinear
from fp8train.modules.grouped_operands import activation, padded_rows
from fp8train.recipes import CurrentScaling, Recipe
from fp8train.recipes.base import GEMMS
from fp8train.scaling import registry
from fp8train.scaling.scaled_module import join

_UNQUANTIZED = CurrentScaling(high_precision=GEMMS)


def replay_groups(
    name: str, module: Any, recipes: Mapping[str, Recipe]
) -> dict[str, "GroupedReplay"]:
    """Hook a plain module with stacked weights. Returns a replay for each weight, by its name.

    Only its FP8 class shows what passes between the weights, so it gets that, unquantized.
    """
    to_fp8_class(module)
    module._configure(_UNQUANTIZED, "reference", name)
    registry.untrack(module)
    replays = {
        weight.parameter: GroupedReplay(
            join(name, weight.name), weight.parameter in module._weighted, recipes
        )
        for weight in module._weights()
    }
    project = module._project

    def watched(parameter: str, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        output = project(parameter, weight, bias, *rest)
        return replays[parameter].after_projection(output, weight, *rest)

    module._project = watched
    return {replay.name: replay for replay in replays.values()}


class _WeightedLinear(Fp8GroupedLinear):
    _weighted = ("weight",)


class GroupedReplay:
    """`Replay` for one stack of weights. Energies are summed for each expert."""

    def __init__(self, name: str, weighted: bool, recipes: Mapping[str, Recipe]) -> None:
        self.name, self._recipes = name, recipes
        self._layer_class = _WeightedLinear if weighted else Fp8GroupedLinear
        self._rows: Tensor | None = None  # each expert's most in one call
        self._signal: dict[str, Tensor] = {}
        self._noise: dict[tuple[str, str], Tensor] = {}

    @property
    def called(self) -> bool:
        return self._rows is not None

    def worst_experts(self) -> dict[str, int]:
        """By recipe, the expert with the largest error in any product."""
        assert self._rows is not None
        judged = has_enough(self._rows)

        def worst(label: str) -> int:
            ratios = [self._noise[label, gemm] / signal for gemm, signal in self._signal.items()]
            return int(torch.stack(ratios).nan_to_num(0.0).amax(0).where(judged, -1.0).argmax())

        return {label: worst(label) for label in self._recipes}

    def errors(self) -> dict[str, LayerErrors]:
        def error(label: str, gemm: str, expert: int) -> float | None:
            if gemm not in self._signal:
                return None
            signal, noise = self._signal[gemm][expert], self._noise[label, gemm][expert]
            return relative_error(float(signal), float(noise))

        return {
            label: LayerErrors(*(error(label, gemm, expert) for gemm in GEMMS))
            for label, expert in self.worst_experts().items()
        }

    def after_projection(
        self,
        output: Tensor,
        weight: Tensor,
        x: Tensor,
        source: Rows,
        result: Rows,
        gated: bool = False,
        factors: Tensor | None = None,
    ) -> Tensor:
        """The arguments after `output` are those of `GroupedModule._project`."""
        rows = rows_by_group(source.groups)
        if not rows.any():
            return output
        self._rows = rows if self._rows is None else self._rows.maximum(rows)
        needs = (x.requires_grad, weight.requires_grad)
        values, producer = activation(x, gated, None)
        compare = functools.partial(
            self._compare,
            padded_rows(values, source.groups, producer),
            weight.detach(),
            None if factors is None else factors.detach(),
            result,
        )
        compare(None, ["forward"])
        return on_gradient(output, needs, compare)

    def _compare(
        self,
        x: Tensor,
        weight: Tensor,
        factors: Tensor | None,
        result: Rows,
        grad: Tensor | None,
        gemms: list[str],
    ) -> None:
        """All rows stay padded, so that no product adds up those of several experts."""
        x, weight = x.float(), weight.float()
        grad = None if grad is None else padded_rows(grad.detach(), result.groups).float()
        check_finite(self.name, x, weight, grad)
        padded = routing.in_place(result)
        # Factors are applied as rows are summed, so each row becomes a sum of itself alone.
        summed = padded if factors is None else Rows(padded.groups, padded.groups.sources[:, None])

        def run(recipe: Recipe) -> dict[str, Tensor]:
            number, outputs, inputs = weight.shape
            layer = self._layer_class(number, inputs, outputs, device="meta", recipe=recipe)

            def linear(x: Tensor, weight: Tensor) -> Tensor:
                return layer._project("weight", weight, None, x, padded, summed, False, factors)

            return quantized_products(layer, linear, x, weight, grad)

        with torch.autocast(x.device.type, enabled=False), torch.enable_grad():
            exact = run(_UNQUANTIZED)
            for gemm in gemms:
                energy = _energies(exact[gemm], padded.groups)
                self._signal[gemm] = self._signal.get(gemm, 0) + energy
            for label, recipe in self._recipes.items():
                got = run(recipe)
                for gemm in gemms:
                    energy = _energies(got[gemm] - exact[gemm], padded.groups)
                    self._noise[label, gemm] = self._noise.get((label, gemm), 0) + energy


def _energies(product: Tensor, groups: Groups) -> Tensor:
    """Each group's sum of squares in fp64, of a stack of matrices or of padded rows."""
    stacked = product.dim() == 3
    parts = product if stacked else product.unflatten(0, (-1, GROUP_ROWS))
    # In units of each part's amax, since squares of small gradients would underflow.
    amax = parts.abs().amax((1, 2)).clamp(min=torch.finfo(torch.float32).tiny)
    energies = (parts / amax[:, None, None]).square_().sum((1, 2)) * amax.double().square()
    return energies if stacked else add_by_group(energies, groups)
