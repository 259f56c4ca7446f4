"""Modules whose norm or activation emits FP8 straight into a linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8train.dtensors import is_dtensor
from fp8train.modules.hooks import all_are_hooked, is_hooked
from fp8train.modules.linear import Fp8Linear
from fp8train.modules.producers import norm_into, swiglu_into
from fp8train.pickling import pickled_as
from fp8train.recipes import RecipeLike
from fp8train.scaling import shared_casts
from fp8train.scaling.scaled_module import share_input

_NORMS = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}


def why_unfused(consumer: nn.Module) -> str | None:
    """Why `consumer` must be given its input in high precision, or None if it need not be.

    Fused modules ask on every call, since adapters and sharding may be applied after `convert`.
    """
    if type(consumer) is not Fp8Linear:
        return "its linear layer is not a plain Fp8Linear"
    if consumer._casters["input"].rowwise.kind != "tensor":
        return "only per-tensor recipes fuse"
    if not (consumer._gemms.forward.quantized and consumer._gemms.grad_weight.quantized):
        return "a high-precision GEMM needs the intermediate"
    if is_hooked(consumer):
        return "its linear layer has hooks"
    return None


def fuses_now(consumer: nn.Module) -> bool:
    """Eval mode runs the parts one by one, and so gives the bits that a saved file will."""
    return consumer.training and not all_are_hooked() and why_unfused(consumer) is None


def gated(down_proj: Any, gate: Tensor, up: Tensor) -> Tensor:
    """`down_proj(silu(gate) * up)`, fused if the layer and the tensors allow it."""
    plain = type(gate) is Tensor and type(up) is Tensor and not (gate.is_nested or up.is_nested)
    if plain and (gate.shape, gate.dtype) == (up.shape, up.dtype) and fuses_now(down_proj):
        return swiglu_into(down_proj, gate, up)
    return down_proj(nn.functional.silu(gate) * up)


@pickled_as("NormLinearForward")
class NormLinearForward(nn.Module):
    """The forward of a module whose two children are a norm and a linear layer."""

    def forward(self, input: Tensor) -> Tensor:
        """The linear layer's output on the normalized input."""
        children: list[Any] = list(self._modules.values())
        if len(children) == 2 and is_norm(children[0]) and not input.is_nested:
            norm, linear = children
            # The norm itself reports an input that does not fit it.
            fits = input.shape[-1:] == norm.normalized_shape and not is_dtensor(input)
            if fits and fuses_now(linear) and not is_hooked(norm):
                return norm_into(linear, norm, input)
        for child in children:
            input = child(input)
        return input


def is_norm(module: Any) -> bool:
    return type(module) in (nn.RMSNorm, nn.LayerNorm) and len(module.normalized_shape) == 1


@pickled_as("Fp8NormLinear")
class Fp8NormLinear(NormLinearForward):
    """`self.linear(self.norm(x))`, from `[..., in_features]` to `[..., out_features]`.

    In training, under a per-tensor recipe, the normalized tensor is neither written nor saved.

    Args:
        in_features, out_features, bias, device, dtype, recipe, backend: As for `Fp8Linear`.
        norm: "rms" for `nn.RMSNorm`, or "layer" for `nn.LayerNorm`.
        eps: The norm's epsilon.

    Example:
        >>> fp8train.Fp8NormLinear(64, 32, norm="layer")(torch.randn(8, 64)).shape
        torch.Size([8, 32])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        norm: str = "rms",
        eps: float = 1e-5,
        recipe: RecipeLike = "delayed",
        backend: str = "auto",
    ) -> None:
        if norm not in _NORMS:
            raise ValueError(f"unknown norm {norm!r}; choose from {', '.join(_NORMS)}")
        super().__init__()
        self.norm = _NORMS[norm](in_features, eps=eps, device=device, dtype=dtype)
        self.linear = Fp8Linear(
            in_features, out_features, bias, device, dtype, recipe=recipe, backend=backend
        )


@pickled_as("Fp8SwiGLU")
class Fp8SwiGLU(nn.Module):
    """The gated MLP `down_proj(silu(gate_proj(x)) * up_proj(x))`, whose output has `x`'s shape.

    `x` is cast once. In training, under a per-tensor recipe, the product is neither written nor
    saved.

    Args:
        in_features: The last dimension of the input and of the output.
        hidden_features: That of the gate and of the product.
        bias, device, dtype, recipe, backend: As for `Fp8Linear`, for all three layers.

    Example:
        >>> fp8train.Fp8SwiGLU(64, 256, bias=False)(torch.randn(8, 64)).shape
        torch.Size([8, 64])
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: RecipeLike = "delayed",
        backend: str = "auto",
    ) -> None:
        super().__init__()

        def linear(inputs: int, outputs: int) -> Fp8Linear:
            return Fp8Linear(inputs, outputs, bias, device, dtype, recipe=recipe, backend=backend)

        self.gate_proj = linear(in_features, hidden_features)
        self.up_proj = linear(in_features, hidden_features)
        self.down_proj = linear(hidden_features, in_features)
        share_input([self.gate_proj, self.up_proj])

    def forward(self, x: Tensor) -> Tensor:
        """The MLP's output."""
        shared_casts.begin_call(self)
        try:
            gate, up = self.gate_proj(x), self.up_proj(x)
        finally:
            shared_casts.end_call(self)
        return gated(self.down_proj, gate, up)
