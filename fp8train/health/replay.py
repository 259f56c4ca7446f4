"""Repeating one high-precision layer's products under each recipe, as the model runs."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8train.conversion.converters import weights_of
from fp8train.modules.base import Fp8Module
from fp8train.modules.linear import Fp8Linear
from fp8train.recipes import Recipe
from fp8train.recipes.base import GEMMS
from fp8train.scaling import registry, stepping

Linear = Callable[[Tensor, Tensor], Tensor]  # of an input and a weight


class LayerErrors(NamedTuple):
    """Relative L2 errors against fp32, in the order of `GEMMS`. The bias takes no part."""

    output: float | None
    grad_input: float | None
    grad_weight: float | None

    @property
    def worst(self) -> float:
        return max(error or 0.0 for error in self)


class Replay:
    """Hooks a plain layer. Every recipe sees the exact input and gradient, so errors are local."""

    def __init__(self, name: str, layer: nn.Module | None, recipes: Mapping[str, Recipe]) -> None:
        """Without a `layer`, the caller shows each product to `watch`."""
        self._name, self._recipes = name, recipes
        self._signal: dict[str, float] = defaultdict(float)
        self._noise: dict[tuple[str, str], float] = defaultdict(float)
        if layer is not None:
            layer.register_forward_hook(self._after_forward, with_kwargs=True, prepend=True)

    @property
    def called(self) -> bool:
        return bool(self._signal)

    def errors(self) -> dict[str, LayerErrors]:
        def error(label: str, gemm: str) -> float | None:
            if gemm not in self._signal:
                return None
            return relative_error(self._signal[gemm], self._noise[label, gemm])

        return {label: LayerErrors(*(error(label, g) for g in GEMMS)) for label in self._recipes}

    def _after_forward(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> Tensor:
        input = args[0] if args else next(iter(kwargs.values()))
        weight = layer.weight.t() if weights_of(layer)[0].transposed else layer.weight
        return self.watch(input, weight, output)

    def watch(self, input: Tensor, weight: Tensor, output: Tensor) -> Tensor:
        """Returns what the model must go on with, in place of `output`."""
        if input.numel() == 0:
            return output
        needs = (input.requires_grad, weight.requires_grad)
        x, weight = input.detach().reshape(-1, input.shape[-1]), weight.detach()
        self._compare(x, weight, None, ["forward"])
        return on_gradient(output, needs, functools.partial(self._compare, x, weight))

    def _compare(self, x: Tensor, weight: Tensor, grad: Tensor | None, gemms: list[str]) -> None:
        x, weight = x.float(), weight.float()
        grad = None if grad is None else grad.detach().reshape(len(x), -1).float()
        check_finite(self._name, x, weight, grad)
        with torch.autocast(x.device.type, enabled=False), torch.enable_grad():
            exact = products(nn.functional.linear, x, weight, grad)
            for gemm in gemms:
                self._signal[gemm] += _energy(exact[gemm])
            for label, recipe in self._recipes.items():
                layer = Fp8Linear(weight.shape[1], weight.shape[0], False, "meta", recipe=recipe)
                got = quantized_products(layer, functools.partial(_call, layer), x, weight, grad)
                for gemm in gemms:
                    self._noise[label, gemm] += _energy(got[gemm] - exact[gemm])


def _call(layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
    return torch.func.functional_call(layer, {"weight": weight}, (x,))


def on_gradient(output: Tensor, needs: tuple[bool, bool], compare: Callable[..., None]) -> Tensor:
    """`output`, whose gradient will go to `compare(grad, gemms)`.

    `needs` says whether the input and the weight need a gradient.
    """
    gemms = [gemm for gemm, needed in zip(GEMMS[1:], needs, strict=True) if needed]
    if output.requires_grad and gemms:
        # The output may be a view, whose hooks an in-place activation would drop.
        output = output.clone()
        output.register_hook(functools.partial(compare, gemms=gemms))
    return output


def check_finite(name: str, x: Tensor, weight: Tensor, grad: Tensor | None) -> None:
    for role, tensor in (("input", x), ("weight", weight), ("gradient", grad)):
        if tensor is not None and not tensor.isfinite().all():
            raise ValueError(
                f"the {role} of layer {name!r} is not finite even in high precision, "
                "so no error can be measured; mend that first"
            )


def relative_error(signal: float, noise: float) -> float:
    return math.sqrt(noise / signal) if signal else math.inf if noise else 0.0


def _energy(tensor: Tensor) -> float:
    """The sum of squares, which in fp32 would underflow for small gradients."""
    amax = float(tensor.abs().amax())
    return amax**2 * float((tensor / amax).square_().sum()) if amax else 0.0


def products(linear: Linear, x: Tensor, weight: Tensor, grad: Tensor | None) -> dict[str, Tensor]:
    if grad is None:
        return {"forward": linear(x, weight)}
    operands = (x.detach().requires_grad_(), weight.detach().requires_grad_())
    return dict(zip(GEMMS[1:], torch.autograd.grad(linear(*operands), operands, grad), strict=True))


def quantized_products(
    layer: Fp8Module, linear: Linear, x: Tensor, weight: Tensor, grad: Tensor | None
) -> dict[str, Tensor]:
    """`linear` runs on the casters of `layer`, which was made for this alone."""
    registry.untrack(layer)
    if layer.recipe.delay is not None:  # measure with a history, as all steps but the first have
        products(linear, x, weight, grad)
        stepping.advance(layer._casters.values())
    return products(linear, x, weight, grad)
