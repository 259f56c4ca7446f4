"""FSDP2's all-gather in FP8: each rank quantizes its shard, and the codes travel.

FSDP2 looks for its two extension methods on a parameter's local tensor. It is shown a
`ShardedWeight` in that place, so the parameter stays a plain DTensor, and optimizers, state dicts
and checkpoints never meet a tensor subclass.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8train.formats import QuantizedTensor
from fp8train.formats.scheme import ceil_div
from fp8train.kernels import layout
from fp8train.kernels.interface import allocate
from fp8train.modules.gathered import GatheredWeight

if TYPE_CHECKING:
    from fp8train.modules.linear import Fp8Linear

# In bytes. CUDA's `_assert_async` refuses a longer message even when the condition holds.
_LONGEST_ASSERT_MESSAGE = 254


class ShardedWeight:
    """One layer's shard, quantized on its way into the all-gather and wrapped on its way out.

    A tensor-wide gain needs the amax of all shards. `ranks` supplies it after each step; if the
    weight has been loaded or swapped since, the next gather refreshes it for all of `cohort`.
    """

    def __init__(self, layer: "Fp8Linear", unit: Any, param: Any) -> None:
        self.layer, self.unit, self.param = layer, unit, param
        self.scheme = layer._casters["weight"].rowwise
        self.needs_amax = self.scheme.kind != "block"
        # The ranks to reduce over; None for all of them.
        spans_world = param.sharded_param.device_mesh.size() == dist.get_world_size()
        self.group = None if spans_world else param.mesh_info.shard_process_group
        self.cohort = [self]
        self.amax: Tensor | None = None
        self._stamp: tuple[int, int, bool] | None = None
        self._gathered_in_eval = False  # since the amax was set
        self.cast_for_training = True  # the mode of the latest gather
        self._disagreement = _disagreement_message(layer._label())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the layer is not managed by FSDP

    @property
    def shard(self) -> Tensor:
        return self.param.sharded_param._local_tensor.detach()

    def to(self, *_: Any, **__: Any) -> "ShardedWeight":
        """FSDP2 calls this to fetch an offloaded shard; `fsdp_pre_all_gather` does the copy."""
        return self

    def set_amax(self, amax: Tensor | None) -> None:
        self.amax, self._stamp, self._gathered_in_eval = amax, self._version(), False

    def _version(self) -> tuple[int, int, bool]:
        """The mode counts, since averaged weights are swapped in for validation through `.data`."""
        parameter = self.param.sharded_param
        return id(parameter), parameter._version, self.layer.training

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], None]:
        param, scheme, training = self.param, self.scheme, self.layer.training
        rows, cols = param.padded_sharded_param_size
        # A further block holds the global amax, so that every rank's cast picks the gain, and
        # records the amax, that a cast of the whole weight would.
        extra = scheme.block_rows if self.needs_amax else 0
        dtype, shard = param.param_dtype or param.orig_dtype, self.shard
        staged = torch.empty((rows + extra, cols), dtype=dtype, device=param.device)
        if len(shard):
            staged[: len(shard)].copy_(shard, non_blocking=True)
        if len(shard) < rows:
            staged[len(shard) : rows].zero_()
        if self.needs_amax:
            # No step vouches for the weights between two passes in eval mode.
            if self.amax is None or self._stamp != self._version() or self._gathered_in_eval:
                refresh([weight for weight in self.cohort if weight.group is self.group])
            assert self.amax is not None
            staged[rows:].copy_(self.amax)
            self._gathered_in_eval, self.cast_for_training = not training, training
        caster = self.layer._casters["weight"]
        caster.move(staged.device)
        q = caster.cast(staged, True, False, training).rowwise
        assert q is not None

        parts = [q.data[:rows].view(torch.uint8)]
        if scheme.kind == "block":
            parts.append(q.scales.clone(memory_format=torch.contiguous_format))
        elif q.global_gain is None:
            parts.append(q.scales)
        else:
            squares = q.compact_scales().view(torch.uint8)[: rows : scheme.block_rows]
            parts += [squares.contiguous(), q.global_gain]
        return tuple(parts), None

    def fsdp_post_all_gather(
        self, parts: Sequence[Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        scheme, (rows, cols) = self.scheme, self.param._orig_size
        if self.needs_amax:
            factors = parts[-1]
            torch._assert_async((factors == factors[0]).all(), self._disagreement)
        if out is None:
            q = allocate(scheme, rows, cols, parts[0])
            q.data = parts[0].view(scheme.dtype)[:rows]
        else:
            whole = getattr(out, "_local_tensor", out)
            q = QuantizedTensor(whole.codes, whole.scales, scheme, (rows, cols), whole.global_gain)

        # Writing through `.data` keeps valid what forward saved for backward.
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
    amaxes = local_amaxes(weights, weights[0].param.device)
    dist.all_reduce(amaxes, dist.ReduceOp.MAX, weights[0].group)
    for weight, amax in zip(weights, amaxes.unbind(), strict=True):
        weight.set_amax(amax)


def fsdp_params(model: nn.Module) -> Iterator[tuple[Any, Any]]:
    """FSDP2's record of each parameter that it shards, with the unit that gathers it."""
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state"):
            state: Any = module._get_fsdp_state()  # type: ignore[operator]
            units = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for unit in filter(None, units):
                yield from ((unit, param) for param in unit.fsdp_params)


def enable(model: nn.Module, layers: Sequence["Fp8Linear"]) -> None:
    """Gather in FP8 wherever the recipe asks for it and the sharding allows it.

    Each such layer's `_gather_obstacle` is then the reason why it cannot, or empty.
    """
    wanted = [layer for layer in layers if layer.recipe.fp8_all_gather]
    found = {
        module: (unit, param)
        for unit, param in (fsdp_params(model) if wanted else ())
        if param._module_info.param_name == "weight"
        for module in (param._module_info.module, *param._module_info.shared_modules)
    }
    for layer in wanted:
        if layer._gather is not None or "_is_fsdp_managed_module" not in layer.__dict__:
            continue
        unit, param = found.get(layer, (None, None))
        layer._gather_obstacle = recipe_obstacle(layer) or _sharding_obstacle(layer, param)
        if not layer._gather_obstacle:
            layer._gather = param.fp8_shard = ShardedWeight(layer, unit, param)
            plain: type = type(param)
            _rebuild(layer._gather, _extended(plain))
            unit.unshard = functools.partial(_unshard, unit)
    cohort = [layer._gather for layer in wanted if layer._gather and layer._gather.needs_amax]
    for weight in cohort:
        weight.cohort = cohort


def disable(layer: "Fp8Linear") -> None:
    layer.__dict__.pop("_gather_obstacle", None)
    if (weight := layer.__dict__.pop("_gather", None)) is not None:
        _rebuild(weight, type(weight.param).__bases__[0])
        weight.cohort[:] = [other for other in weight.cohort if other is not weight]
        del weight.param.fp8_shard


def recipe_obstacle(layer: "Fp8Linear") -> str:
    """Why the layer's weight is gathered in high precision however it is sharded, or ""."""
    if not layer._casters["weight"].rowwise.transposable:
        return f"{layer.recipe.name} quantizes the weight differently for forward and backward"
    if not (layer._gemms.forward.quantized and layer._gemms.grad_input.quantized):
        return "a high-precision GEMM reads the weight"
    if "parametrizations" in layer._modules:
        return "the weight is parametrized"
    if "in_features" not in layer.__dict__:
        return "the weight is stored transposed"
    return ""


def _sharding_obstacle(layer: "Fp8Linear", param: Any) -> str:
    if param is None:
        return "no FSDP2 unit within the model holds the weight"
    if param._module_info.shared_modules:
        return "the weight is tied"
    if getattr(param.mesh_info, "shard_mesh_size", 1) == 1:
        return "one rank holds the whole weight"
    if param.fsdp_placement.dim != 0:
        return "the weight is not sharded by rows"
    if param.post_forward_mesh_info not in (None, param.mesh_info):
        return "reshard_after_forward is a number"
    rows, block = param.padded_sharded_param_size[0], layer._casters["weight"].rowwise.block_rows
    if rows % block:
        return f"shards of {rows} rows split blocks of {block}"
    return ""


@functools.cache
def _extended(cls: type) -> type:
    shown = property(lambda param: param.fp8_shard)
    return type(cls.__name__, (cls,), {"_sharded_local_tensor": shown})


def _unshard(unit: Any, *args: Any, **kwargs: Any) -> None:
    """A unit may stay gathered from validation into training, whose scales are others."""
    if unit.is_unsharded and unit._training_state.name != "PRE_BACKWARD":
        weights = (getattr(param, "fp8_shard", None) for param in unit.fsdp_params)
        if any(w and w.needs_amax and w.cast_for_training != w.layer.training for w in weights):
            unit._to_sharded()
    type(unit).unshard(unit, *args, **kwargs)


def _rebuild(weight: ShardedWeight, cls: type) -> None:
    """Change how FSDP2 gathers the parameter, dropping the buffers of earlier gathers."""
    param = weight.param
    weight.unit.reshard()
    param.__class__ = cls
    param.all_gather_outputs = []
    param.__dict__.pop("_unsharded_param", None)
    param._init_extensions()
