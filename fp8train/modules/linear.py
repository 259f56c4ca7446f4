"""`Fp8Linear`: decides what a call must quantize and keep, then hands over to the GEMMs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8train.dtensors import is_dtensor
from fp8train.kernels import backends
from fp8train.kernels.interface import Producer, as_matrix
from fp8train.modules.base import Fp8Module, Weight
from fp8train.modules.function import Call, Gemm, LinearFunction
from fp8train.modules.inputs import map_nested, output_dtype
from fp8train.modules.operands import (
    Operand,
    Prequantized,
    Recast,
    Unquantized,
    prequantized,
    stored,
)
from fp8train.pickling import pickled_as
from fp8train.recipes import RecipeLike, resolve


@pickled_as("Fp8Linear")
class Fp8Linear(Fp8Module, nn.Linear):
    """An `nn.Linear` whose three GEMMs run on quantized operands.

    It maps `[..., in_features]` to `[..., out_features]`, for any sizes, in float32, bfloat16 or
    float16. Parameters and `state_dict()` are those of `nn.Linear`. Scale state lies outside them
    (see `fp8_state_dict`) and advances by itself after each step of the layer's optimizer.

    Args:
        in_features, out_features, bias, device, dtype: As for `nn.Linear`.
        recipe: A name ("delayed", "current", "rowwise", "blockwise", "mxfp8" or "nvfp4"), a
            recipe from `fp8train.recipes`, or a mapping of `name` and fields.
        backend: "auto", "reference", "triton" or "cublas".

    Raises:
        ValueError: The recipe or backend is unknown; in a call, shapes or devices disagree.
        TypeError: In a call, a dtype is unsupported, or dtypes differ outside autocast.
        RuntimeError: A second derivative or a `torch.func` transform is asked for.

    Example:
        >>> layer = fp8train.Fp8Linear(64, 32, recipe="rowwise")
        >>> layer(torch.randn(8, 64)).shape
        torch.Size([8, 32])
    """

    _plain_class = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: RecipeLike = "delayed",
        backend: str = "auto",
    ) -> None:
        chosen, backend = resolve(recipe), backends.check_name(backend)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._configure(chosen, backend)

    @staticmethod
    def _weights_of(module: Any) -> list[Weight]:
        return [Weight(module, "weight", (module.out_features, module.in_features))]

    def forward(self, input: Tensor) -> Tensor:
        """`input @ weight.T + bias`."""
        if input.is_nested:
            return map_nested(input, lambda rows: self._linear(rows, None, input))
        return self._linear(input, None, input)

    def _weight_matrix(self) -> Tensor:
        """The weight as `[out_features, in_features]`."""
        return self._parameter("weight")

    def _parameter(self, name: str) -> Any:
        """A quick `getattr`: `nn.Module`'s own takes as long as a kernel launch."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _linear(
        self, input: Tensor, produced: tuple[Tensor, Producer] | None, source: Tensor
    ) -> Tensor:
        """With `produced`, the values come from there and `input` only carries the gradient.

        `source` is the input as the caller gave it; sibling layers compare it to reuse one cast.
        """
        weight, bias = self._weight_matrix(), self._parameter("bias")
        if (type(input) is not Tensor or type(weight) is not nn.Parameter) and (
            is_dtensor(input) or is_dtensor(weight)
        ):
            return self._sharding.linear(self, input, weight, bias)
        return self._multiply(input, weight, bias, produced, source)

    def _multiply(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        produced: tuple[Tensor, Producer] | None,
        source: Tensor,
    ) -> Tensor:
        """The product on this rank."""
        grad_caster = self._casters["grad"]
        dtype = output_dtype(self, input, weight, bias)
        self._begin_call(input, grad_caster)
        differentiable = torch.is_grad_enabled()
        need_x, need_w = (
            differentiable and input.requires_grad,
            differentiable and weight.requires_grad,
        )

        training = self.training
        if produced is None:
            qx = self._input_operand(source, input, need_w)
        else:
            qx = self._produced_operand(*produced, need_w)
        qw = self._weight_operand(weight, need_x, training and input.numel() != 0)
        call = Call(self._gemms, grad_caster, training, dtype)
        return LinearFunction.apply(input, weight, bias, qx, qw, call)

    def _input_operand(self, source: Tensor, x: Tensor, needed: bool) -> Operand:
        caster = self._casters["input"]
        cast: Callable[..., Any] = caster.cast
        if caster.members > 1:
            cast = functools.partial(caster.cast_shared, source)
        return self._operand(x, cast, self._gemms.grad_weight, needed, self.training)

    def _produced_operand(self, x: Tensor, producer: Producer, needed: bool) -> Operand:
        caster = self._casters["input"]
        matrix = caster.cast(x, True, False, self.training, producer=producer).rowwise
        assert matrix is not None
        if not needed:
            return Operand(matrix)
        restorer = Recast(caster, self.training, False, producer.kind)
        return Operand(matrix, (x, *producer.tensors), restorer)

    def _weight_operand(self, weight: Tensor, needed: bool, training: bool) -> Operand:
        """An empty batch passes `training=False`, so that it leaves the weight's history alone."""
        caster, gemms = self._casters["weight"], self._gemms
        if type(weight) is not nn.Parameter and isinstance(weight, Prequantized):
            return prequantized(weight, caster.rowwise, self._backend, needed)
        cast: Callable[..., Any] = caster.cast
        if self._recipe.cache_weight and training and "weight" in self._parameters:
            cast = functools.partial(caster.cast_cached, self.weight, cast)
        if needed and gemms.grad_input.quantized and self._recomputes_weight():
            matrix = self._operand(weight, cast, gemms.grad_input, False, training).matrix
            recast = Recast(caster, training, not gemms.forward.quantized)
            return Operand(matrix, (weight.detach(),), recast)
        return self._operand(weight, cast, gemms.grad_input, needed, training)

    def _operand(
        self, x: Tensor, cast: Callable[..., Any], backward: Gemm, needed: bool, training: bool
    ) -> Operand:
        """`x` for the forward GEMM and, if `needed`, for the `backward` one."""
        rowwise, columnwise = self._gemms.forward.quantized, needed and backward.quantized
        result = cast(x, rowwise, columnwise, training) if rowwise or columnwise else None
        matrix = result.rowwise if result is not None and rowwise else as_matrix(x)
        if result is not None and columnwise:
            return stored(matrix, result.columnwise)
        return Operand(matrix, (as_matrix(x),), Unquantized()) if needed else Operand(matrix)

    def _label(self) -> str:
        return f"Fp8Linear {self._name!r}" if self._name else "Fp8Linear"

    def reset_parameters(self) -> None:
        """Initialise the parameters as `nn.Linear` does, and drop the scale history."""
        super().reset_parameters()
        self._drop_history()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._recipe.name}"
