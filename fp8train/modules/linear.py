"""`Fp8Linear`: decides what a call must quantize and keep, then hands over to the GEMMs."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8train.formats.elements import FLOAT_DTYPES
from fp8train.kernels import backends
from fp8train.kernels.interface import Producer, as_matrix
from fp8train.modules import all_gather, gathered, ownership, parallel, state_device, stepping
from fp8train.modules.caster import Caster
from fp8train.modules.function import Call, Gemm, Gemms, LinearFunction
from fp8train.modules.operands import Operand, Recast, Unquantized, stored
from fp8train.recipes import Recipe, RecipeLike, resolve
from fp8train.recipes.base import ROLES


class Fp8Linear(nn.Linear):
    """An `nn.Linear` whose three GEMMs run on quantized operands.

    Parameters and `state_dict()` are those of `nn.Linear`. Scale state lies outside them; see
    `fp8_state_dict`. It advances after each step of the optimizer that holds the parameters or,
    if they are frozen, of an optimizer of the same model.
    """

    # Set once FSDP2 has sharded a layer whose recipe has `fp8_all_gather`: the one or the other.
    _gather: all_gather.ShardedWeight | None = None
    _gather_obstacle: str | None = None
    _has_run = False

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

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @property
    def backend(self) -> str:
        return self._backend

    def _configure(self, recipe: Recipe, backend: str, name: str = "") -> None:
        """Start from no history. `name` appears in errors and keys stochastic rounding."""
        all_gather.disable(self)
        self._recipe, self._backend, self._name = recipe, backend, name
        device, stream = self._device(), self._random_stream()
        self._casters = {role: Caster(recipe, role, backend, device, stream) for role in ROLES}
        self._gemms = Gemms.of(recipe, backend)
        stepping.track(self)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            # nn.TransformerEncoder passes these in eval mode.
            rows = input.unbind()
            outputs = self._linear(torch.cat(rows)).split([len(row) for row in rows])
            return torch.nested.as_nested_tensor(list(outputs), layout=input.layout)
        return self._linear(input)

    def _weight_matrix(self) -> Tensor:
        """The weight as `[out_features, in_features]`."""
        return self._parameter("weight")

    def _parameter(self, name: str) -> Any:
        """`getattr`, which for a registered parameter costs as much as a launch."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _linear(self, input: Tensor, produced: tuple[Tensor, Producer] | None = None) -> Tensor:
        """With `produced`, the values come from there and `input` only carries the gradient."""
        weight, bias = self._weight_matrix(), self._parameter("bias")
        if (type(input) is not Tensor or type(weight) is not nn.Parameter) and (
            parallel.is_dtensor(input) or parallel.is_dtensor(weight)
        ):
            return parallel.linear(self, input, weight, bias)
        return self._multiply(input, weight, bias, produced, input)

    def _multiply(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        produced: tuple[Tensor, Producer] | None,
        source: Tensor,
    ) -> Tensor:
        """The product on this rank. `source` is what siblings know a shared input by."""
        casters = self._casters
        dtype = self._output_dtype(input, weight, bias)
        if torch.compiler.is_compiling():
            stepping.note_compilation()
            state_device.move_before_tracing(input.device)
            if casters["grad"].device != input.device and not input.is_meta:
                state_device.move_scale_state_outside_the_graph(self, input.device)
        else:
            if casters["grad"].device != input.device:
                self._move_state(input.device)
            if not self._has_run:
                self._has_run = True
                ownership.note_calling_model()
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
        call = Call(self._gemms, casters["grad"], training, dtype)
        return LinearFunction.apply(input, weight, bias, qx, qw, call)

    def _input_operand(self, source: Tensor, x: Tensor, needed: bool) -> Operand:
        caster = self._casters["input"]
        cast: Callable[..., Any] = caster.cast
        if caster.members > 1:
            cast = functools.partial(caster.cast_once, source, member=self)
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
        """An empty batch is not `training`: it must leave the weight's history alone too."""
        caster, gemms = self._casters["weight"], self._gemms
        if type(weight) is gathered.GatheredWeight:
            return gathered.operand(weight, caster.rowwise, self._backend, needed)
        cast: Callable[..., Any] = caster.cast
        if self._recipe.cache_weight and training and "weight" in self._parameters:
            cast = functools.partial(caster.cast_once, self.weight)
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

    def _recomputes_weight(self) -> bool:
        """A saved FP8 weight would be a whole one on every rank, which defeats sharding."""
        chosen = self._recipe.recompute_weight
        return "_is_fsdp_managed_module" in self.__dict__ if chosen is None else chosen

    def _output_dtype(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
        """The dtype that `nn.Linear` would return, once the operands are known to fit."""
        if input.dim() == 0 or input.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"{self._label()} takes inputs whose last dimension is {weight.shape[1]}, "
                f"got shape {list(input.shape)}"
            )
        device, dtype = input.device, input.dtype
        kind = device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        for name, tensor in (("input", input), ("weight", weight), ("bias", bias)):
            if tensor is None:
                continue
            if tensor.dtype not in FLOAT_DTYPES:
                raise TypeError(
                    f"{self._label()} takes float32, bfloat16 or float16, "
                    f"but its {name} is {tensor.dtype}"
                )
            if tensor.device != device:
                raise ValueError(
                    f"{self._label()} has its input on {device} but its {name} on {tensor.device}"
                )
            if tensor.dtype != dtype and not autocast:
                raise TypeError(
                    f"{self._label()} got a {input.dtype} input, but its {name} is {tensor.dtype}; "
                    "cast one of them or use autocast"
                )
        return torch.get_autocast_dtype(kind) if autocast else dtype

    def _label(self) -> str:
        return f"Fp8Linear {self._name!r}" if self._name else "Fp8Linear"

    def _random_stream(self) -> int:
        return zlib.crc32(self._name.encode())

    def _device(self) -> torch.device:
        """Where the layer computes, as far as its parameters tell."""
        # FSDP1 replaces parameters by plain attributes; a parametrized weight is costly to read.
        parameter = next(self.parameters(), None)
        return state_device.compute_device(self.weight if parameter is None else parameter)

    def _move_state(self, device: torch.device) -> None:
        for caster in self._casters.values():
            caster.move(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Fp8Linear":
        super()._apply(fn, recurse)
        self._move_state(self._device())
        return self

    def train(self, mode: bool = True) -> "Fp8Linear":
        if mode != self.training:
            self._casters["weight"].forget()
        return super().train(mode)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for caster in self.__dict__.get("_casters", {}).values():
            caster.reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._gemms = Gemms.of(self._recipe, self._backend)  # older pickles describe them otherwise
        self._has_run = False  # a copy has yet to learn which model calls it
        for caster in self._casters.values():
            caster.__dict__.setdefault("stream", self._random_stream())  # older pickles lack it
            if caster.device.type == "meta":
                caster.move(torch.device("cpu"))
        stepping.track(self)

    def _replicate_for_data_parallel(self) -> "Fp8Linear":
        raise RuntimeError(
            "nn.DataParallel's replicas cannot share FP8 scale state; use DistributedDataParallel"
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._recipe.name}"


def fp8_layers(model: nn.Module) -> dict[str, Fp8Linear]:
    """The model's FP8 layers in a fixed order, by the names that its plain state dict uses."""
    return {
        plain_name(name): module
        for name, module in model.named_modules()
        if isinstance(module, Fp8Linear)
    }


_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def plain_name(name: str) -> str:
    """A qualified name without the levels that compile, checkpoint and FSDP wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
