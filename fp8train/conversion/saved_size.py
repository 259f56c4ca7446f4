"""What FP8 layers save for backward, against what the plain layers would. An estimate."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fp8train.conversion import architectures, fusion
from fp8train.distributed import fsdp
from fp8train.modules.base import Fp8Module, Weight
from fp8train.scaling.scaled_module import named_modules


def kept_weight_bytes(weight: Weight) -> int:
    """Of the quantized copy that forward leaves for backward."""
    layer = weight.module
    recast = layer._recomputes_weight() or not isinstance(fsdp.status(weight), str)
    if recast or not layer._gemms.grad_input.quantized:
        return 0
    return math.prod(weight.shape[:-1]) * _row_bytes(weight, "weight")


def break_even(model: nn.Module) -> float:
    """The tokens of one forward pass, below which backward is left more bytes than without FP8.

    It is 0 if the quantized weights cost nothing more, and infinite if no activations make up for
    them. A model with fp32 weights is taken to run under autocast.
    """
    modules = named_modules(model, nn.Module)
    fused, checkpointed = fusion.fused_inputs(modules), architectures.checkpointed(model)
    added, spared = 0, 0.0
    for name, layer in modules.items():
        if not isinstance(layer, Fp8Module) or layer in checkpointed:
            continue
        for weight in layer._weights():
            added += kept_weight_bytes(weight) - _autocast_copy_bytes(weight)
            groups = weight.shape[:-2]
            rows = math.prod(groups) * architectures.token_share(name, modules, *groups)
            spared += rows * _spared_per_row(name, weight, fused.get(layer))
    if added <= 0:
        return 0.0
    return added / spared if spared > 0 else math.inf


def _spared_per_row(name: str, weight: Weight, producer: str | None) -> float:
    outputs, inputs = weight.shape[-2:]
    # Autocast does not reach transformers' grouped GEMMs.
    size = 4 if len(weight.shape) > 2 and _is_fp32(weight) else 2
    # Only the weight's gradient needs the input. A plain SwiGLU saves the SiLU's result besides.
    plain = size * inputs * _is_trained(weight)
    if "grad" in weight.absorbs:  # an expert's output is saved too, for its routing weight
        return plain + size * (inputs + outputs)
    if producer is not None:
        return plain + size * inputs * (producer == "swiglu")
    if not (plain and weight.module._gemms.grad_weight.quantized):
        return 0.0
    if architectures.follows_attention(name):  # which saves its own result in any case
        plain = 0
    return (plain - _row_bytes(weight, "input")) / weight.caster("input").members


def _autocast_copy_bytes(weight: Weight) -> int:
    """Sharding is taken to gather in bf16, which leaves autocast nothing to copy."""
    layer = weight.module
    copied = len(weight.shape) == 2 and _is_fp32(weight) and not layer._sharding.is_sharded(layer)
    return 2 * math.prod(weight.shape) * copied


def _row_bytes(weight: Weight, role: str) -> int:
    return weight.caster(role).rowwise.row_bytes(weight.shape[-1])


def _is_fp32(weight: Weight) -> bool:
    return any(tensor.dtype == torch.float32 for tensor in _sources(weight))


def _is_trained(weight: Weight) -> bool:
    return any(tensor.requires_grad for tensor in _sources(weight))


def _sources(weight: Weight) -> list[Tensor]:
    """The parameter, or those that it is computed from. FSDP1 may have taken them away."""
    layer, name = weight.module, weight.parameter
    if parametrize.is_parametrized(layer, name):
        return list(layer.parametrizations[name].parameters())
    tensor = getattr(layer, name, None)
    return [] if tensor is None else [tensor]
