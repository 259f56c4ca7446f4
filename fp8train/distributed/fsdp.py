"""FSDP2's all-gather in FP8: each rank quantizes its shard, and the codes travel.

FSDP2 looks for its two extension methods on a parameter's local tensor. It is shown a
`ShardedWeight` in that place, so the parameter stays a plain DTensor, and optimizers, state dicts
and checkpoints never meet a tensor subclass.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8train.distributed.fsdp_internals import ShardedParameter, is_managed, sharded_parameters
from fp8train.distributed.gathered_weight import GatheredWeight
from fp8train.dtensors import local_part
from fp8train.formats import QuantizedTensor
from fp8train.formats.scheme import ceil_div
from fp8train.kernels import layout
from fp8train.kernels.interface import allocate
from fp8train.modules.base import Fp8Module, Weight

# In bytes. CUDA's `_assert_async` refuses a longer message even when the condition holds.
_LONGEST_ASSERT_MESSAGE = 254


class ShardedWeight:
    """One layer's shard, quantized on its way into the all-gather and wrapped on its way out.

    A tensor-wide gain needs the amax of all shards. `attach` supplies it after each step; if the
    weight has been loaded or swapped since, the next gather refreshes it for all of `cohort`.
    """

    def __init__(self, weight: Weight, param: ShardedParameter) -> None:
        self.layer, self.caster, self.param = weight.module, weight.caster("weight"), param
        self.scheme = self.caster.rowwise
        self.needs_amax = self.scheme.kind != "block"
        # The ranks to reduce over; None for all of them.
        spans_world = param.parameter.device_mesh.size() == dist.get_world_size()
        self.group = None if spans_world else param.group
        self.cohort = [self]
        self.amax: Tensor | None = None
        self._stamp: tuple[int, int, bool] | None = None
        self._gathered_in_eval = False  # since the amax was set
        self.cast_for_training = True  # the mode of the latest gather
        self._disagreement = _disagreement_message(self.layer._label())

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ()  # a copy of the layer is not managed by FSDP

    @property
    def shard(self) -> Tensor:
        return local_part(self.param.parameter).detach()

    def to(self, *_: Any, **__: Any) -> "ShardedWeight":
        """FSDP2 calls this to fetch an offloaded shard; `fsdp_pre_all_gather` does the copy."""
        return self

    def set_amax(self, amax: Tensor | None) -> None:
        self.amax, self._stamp, self._gathered_in_eval = amax, self._version(), False

    def is_stale(self) -> bool:
        """A unit may stay gathered from validation into training, which uses other scales."""
        return self.needs_amax and self.cast_for_training != self.layer.training

    def _version(self) -> tuple[int, int, bool]:
        """The mode counts, since averaged weights are swapped in for validation through `.data`."""
        parameter = self.param.parameter
        return id(parameter), parameter._version, self.layer.training

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], None]:
        cache, training = self.caster.cache, self.layer.training
        parts = self._quantized() if cache is None else cache.once((training,), self._quantized)
        if self.needs_amax:
            self._gathered_in_eval, self.cast_for_training = not training, training
        return parts, None

    def _quantized(self) -> tuple[Tensor, ...]:
        """This rank's codes and scales, as they travel."""
        param, scheme, training = self.param, self.scheme, self.layer.training
        rows, cols = param.padded_shard_shape
        # A further block holds the global amax, so that every rank's cast picks the gain, and
        # records the amax, that a cast of the whole weight would.
        extra = scheme.block_rows if self.needs_amax else 0
        dtype, shard = param.compute_dtype, self.shard
        staged = torch.empty((rows + extra, cols), dtype=dtype, device=param.compute_device)
        if len(shard):
            staged[: len(shard)].copy_(shard, non_blocking=True)
        if len(shard) < rows:
            staged[len(shard) : rows].zero_()
        if self.needs_amax:
            # In eval mode the weights may change without a step, so each pass takes a new amax.
            if self.amax is None or self._stamp != self._version() or self._gathered_in_eval:
                refresh([weight for weight in self.cohort if weight.group is self.group])
            assert self.amax is not None
            staged[rows:].copy_(self.amax)
        self.caster.move(staged.device)
        q = self.caster.cast(staged, True, False, training, fresh=True).rowwise
        assert q is not None

        parts = [q.data[:rows].view(torch.uint8)]
        if scheme.kind == "block":
            parts.append(q.scales.clone(memory_format=torch.contiguous_format))
        elif q.global_gain is None:
            parts.append(q.scales)
        else:
            squares = q.compact_scales().view(torch.uint8)[: rows : scheme.block_rows]
            parts += [squares.contiguous(), q.global_gain]
        return tuple(parts)

    def fsdp_post_all_gather(
        self, parts: Sequence[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        scheme, (rows, cols) = self.scheme, self.param.shape
        if self.needs_amax:
            factors = parts[-1]
            torch._assert_async((factors == factors[0]).all(), self._disagreement)
        if out is None:
            q = allocate(scheme, rows, cols, parts[0])
            q.data = parts[0].view(scheme.dtype)[:rows]
        else:
            whole: Any = local_part(out)
            q = QuantizedTensor(whole.codes, whole.scales, scheme, (rows, cols), whole.global_gain)

        # Write through `.data`, or autograd would refuse the tensors that forward saved.
        scales = parts[1][: ceil_div(rows, scheme.block_rows) if scheme.block_cols else 1]
        if q.global_gain is not None:
            q.global_gain.data.copy_(parts[2][:1])
            scales = scales.repeat_interleave(scheme.block_rows, dim=0)[:rows]
            scales = layout.swizzle_scales(scales, backend=self.layer.backend).view(q.scales.dtype)
        q.scales.data.copy_(scales)
        if out is not None:
            return None
        # FSDP2 frees these with the codes. The other kinds of scales are too small to matter.
        return GatheredWeight(q, dtype), [q.scales] if scheme.swizzled else []


def _disagreement_message(label: str) -> str:
    """A label that is too long loses its middle: its ends name the block and the layer."""
    advice = (
        ": the ranks disagree on the weight's scale. It is not finite, or changed through .data; "
        "call update_scales(model) after that"
    )
    encoded, room = label.encode(), _LONGEST_ASSERT_MESSAGE - len(advice)
    if len(encoded) > room:
        head = room // 3
        tail = room - head - len("...")
        label = (encoded[:head] + b"..." + encoded[-tail:]).decode(errors="ignore")
    return label + advice


def local_amaxes(weights: Sequence[ShardedWeight], device: torch.device) -> Tensor:
    """The amax of each weight's shard on this rank, in fp32; 0 for an empty or non-finite one."""
    shards = [weight.shard for weight in weights]
    shards = [shard if shard.numel() else shard.new_zeros(1) for shard in shards]
    amaxes = torch._foreach_norm(shards, torch.inf)
    if len({amax.device for amax in amaxes}) > 1:  # only some units are offloaded
        amaxes = tuple(amax.to(device) for amax in amaxes)
    return torch.stack(amaxes).to(device, torch.float32).nan_to_num_(0.0, 0.0)


def refresh(weights: Sequence[ShardedWeight]) -> None:
    """Take the weights' global amaxes, with one all-reduce."""
    amaxes = local_amaxes(weights, weights[0].param.compute_device)
    dist.all_reduce(amaxes, dist.ReduceOp.MAX, weights[0].group)
    for weight, amax in zip(weights, amaxes.unbind(), strict=True):
        weight.set_amax(amax)


def status(weight: Weight) -> ShardedWeight | str:
    """What gathers the weight in FP8, or why nothing does, or "" if nobody has looked yet."""
    return weight.module._shards.get(weight.parameter, "")


def sharing_an_amax(layers: Iterable[Fp8Module]) -> list[ShardedWeight]:
    """The layers' gathered weights whose scale needs the amax of all shards."""
    found = (shard for layer in layers for shard in layer._shards.values())
    return [shard for shard in found if isinstance(shard, ShardedWeight) and shard.needs_amax]


def enable(model: nn.Module, layers: Sequence[Fp8Module]) -> None:
    """Gather in FP8 wherever the recipe asks for it and the sharding allows it."""
    wanted = [layer for layer in layers if layer.recipe.fp8_all_gather and is_managed(layer)]
    sharded = sharded_parameters(model) if wanted else ()
    found = {place: param for param in sharded for place in param.places}
    for weight in (weight for layer in wanted for weight in layer._weights()):
        if isinstance(status(weight), ShardedWeight):
            continue
        param = found.get((weight.module, weight.parameter))
        if obstacle := recipe_obstacle(weight) or _sharding_obstacle(weight, param):
            weight.module._shards[weight.parameter] = obstacle
        elif param is not None:
            shard = weight.module._shards[weight.parameter] = ShardedWeight(weight, param)
            param.extend(shard)
    cohort = sharing_an_amax(wanted)
    for shard in cohort:
        shard.cohort = cohort


def disable(layer: Fp8Module) -> None:
    shards, layer._shards = vars(layer).get("_shards", {}), {}
    for shard in shards.values():
        if isinstance(shard, ShardedWeight):
            shard.param.remove_extension()
            shard.cohort[:] = [other for other in shard.cohort if other is not shard]


def after_local_step(layers: Sequence[Fp8Module]) -> None:
    """Nothing has reduced the new amaxes, so the next gather must."""
    layers = [layer for layer in layers if layer.recipe.fp8_all_gather and is_managed(layer)]
    for shard in sharing_an_amax(layers):
        shard.set_amax(None)
    found = (status(weight) for layer in layers for weight in layer._weights())
    if any(isinstance(one, ShardedWeight) or not one for one in found):
        warnings.warn(
            "fp8_all_gather needs attach(model, optimizer), after sharding. Without it FSDP "
            "gathers in high precision, or pays for an all-reduce in each forward pass.",
            stacklevel=5,
        )


def recipe_obstacle(weight: Weight) -> str:
    """Why the weight is gathered in high precision however it is sharded, or ""."""
    layer = weight.module
    if not weight.caster("weight").rowwise.transposable:
        return f"{layer.recipe.name} quantizes the weight differently for forward and backward"
    if not (layer._gemms.forward.quantized and layer._gemms.grad_input.quantized):
        return "a high-precision GEMM reads the weight"
    if "parametrizations" in layer._modules:
        return "the weight is parametrized"
    if weight.split:
        return "cross-attention may cast the packed weight in parts"
    if weight.transposed:
        return "the weight is stored transposed"
    return "the weight is a group of matrices" if len(weight.shape) > 2 else ""


def _sharding_obstacle(weight: Weight, param: ShardedParameter | None) -> str:
    if param is None:
        return "no FSDP2 unit within the model holds the weight"
    if len(param.places) > 1:
        return "the weight is tied"
    if obstacle := param.why_not_in_rows():
        return obstacle
    rows, block = param.padded_shard_shape[0], weight.caster("weight").rowwise.block_rows
    return f"shards of {rows} rows split blocks of {block}" if rows % block else ""
