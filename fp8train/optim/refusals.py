"""What the optimizer does not take."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fp8train.dtensors import is_dtensor, local_part, world_size
from fp8train.optim.layout import CODES, MOMENTS

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NEEDED = ("lr", "betas", "eps", "weight_decay", "maximize")


def check_options(group: Mapping[str, Any]) -> None:
    if missing := [name for name in _NEEDED if name not in group]:
        raise ValueError(f"these are not AdamW's options: they lack {', '.join(missing)}")
    if group.get("amsgrad"):
        raise ValueError("Fp8AdamW has no AMSGrad, which needs a third moment; use AdamW")
    if group.get("differentiable"):
        raise ValueError("Fp8AdamW rounds its state, so it is not differentiable; use AdamW")
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise ValueError("these are Adam's options, whose weight decay is not AdamW's")
    if not isinstance(betas := group["betas"], Sequence) or len(betas) != 2:
        raise ValueError(f"betas must be two numbers, not {betas!r}")
    ranges = [(name, group[name], math.inf) for name in ("lr", "eps", "weight_decay")]
    for name, value, limit in [*ranges, *(("each of betas", beta, 1) for beta in betas)]:
        single = (
            value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)
        )
        if not single or not 0 <= value < limit:
            raise ValueError(f"{name} must be one number in [0, {limit}), not {value!r}")
    if not isinstance(group["correction"], bool):
        raise ValueError(f"correction must be True or False, not {group['correction']!r}")
    if not isinstance(group["seed"], numbers.Integral):
        raise ValueError(f"seed must be an integer, not {group['seed']!r}")


def check_parameters(parameters: Sequence[Tensor]) -> None:
    """A frozen one may be anything, since it is never updated."""
    if len(set(parameters)) < len(parameters):
        raise ValueError("a parameter is listed twice; list tied weights once")
    for parameter in (p for p in parameters if p.requires_grad or p.grad is not None):
        if parameter.is_complex():
            raise TypeError("Fp8AdamW takes no complex parameters; give those to AdamW")
        if parameter.dtype not in _DTYPES or parameter.layout != torch.strided:
            kind = parameter.layout if parameter.dtype in _DTYPES else parameter.dtype
            raise TypeError(f"Fp8AdamW takes dense floating-point parameters, not {kind}")
        _check_plain(local_part(parameter))


def _check_plain(tensor: Tensor) -> None:
    if is_traceable_wrapper_subclass(tensor) and not isinstance(tensor, FakeTensor):
        raise TypeError(f"Fp8AdamW cannot reach the values inside a {type(tensor).__name__}")


def check_sizes(saved: Sequence[Mapping[str, Any]], own: Sequence[Mapping[str, Any]]) -> None:
    theirs, ours = ([len(group["params"]) for group in groups] for groups in (saved, own))
    if theirs != ours:
        raise ValueError(f"the state has groups of {theirs} parameters, and the optimizer {ours}")


def check_delivery(saved: Mapping[str, Any]) -> None:
    """Torch's `broadcast_from_rank0` sends the other ranks only the keys that they already have.

    They then get the saved step count with their own moments. AdamW's count is a float, so its
    state shows that on those ranks. Ours shows only on rank 0, which cannot tell what they got.
    """
    if CODES[0] not in saved or world_size() == 1:
        return
    from_adamw = isinstance(step := saved.get("step"), Tensor) and step.is_floating_point()
    if from_adamw and MOMENTS[0] not in saved:
        raise ValueError(
            "this rank got AdamW's step counts without its moments, which torch does not broadcast "
            "to another kind of optimizer. Read the full state dict on every rank, or load it "
            "into AdamW and pass that one's state_dict() to load_state_dict"
        )
    if not from_adamw and MOMENTS[0] in saved:
        raise ValueError(
            "a parameter has one-byte moments under one of the two shardings and fp32 under the "
            "other, so torch may not have sent them to every rank. Keep the sharding, or pass the "
            "full state straight to load_state_dict on every rank"
        )


def local_gradient(parameter: Any) -> Tensor:
    """The gradient of the elements that this rank holds."""
    grad, weight = parameter.grad, local_part(parameter)
    if grad.layout != torch.strided:
        raise TypeError(
            "Fp8AdamW takes no sparse gradients; build the embedding with sparse=False, or give "
            "it to torch.optim.SparseAdam"
        )
    if is_dtensor(grad) and is_dtensor(parameter) and grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements).to_local()
    grad = local_part(grad)
    if type(grad) is not Tensor:
        # The result of a collective may not have arrived yet.
        _check_plain(grad := grad.wait() if hasattr(grad, "wait") else grad)
    if (grad.shape, grad.device) != (weight.shape, weight.device) or grad.dtype not in _DTYPES:
        raise ValueError(
            f"a gradient of {grad.dtype} {list(grad.shape)} on {grad.device} does not fit its "
            f"parameter, {list(weight.shape)} on {weight.device}"
        )
    return grad.float() if grad.dtype == torch.float64 != weight.dtype else grad
