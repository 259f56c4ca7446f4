"""`cached_weights`: quantize each weight once for many calls, as generation needs."""

import contextlib
import warnings
from collections.abc import Iterator

from torch import nn

from fp8train.modules.base import Fp8Module, fp8_weights
from fp8train.modules.frozen_base import FrozenModule
from fp8train.scaling import registry
from fp8train.scaling.caster import Caster
from fp8train.scaling.weight_cache import WeightCache, open_caches


@contextlib.contextmanager
def cached_weights(model: nn.Module) -> Iterator[None]:
    """Within the block, calls under `no_grad` or `inference_mode` quantize each weight only once.

    Outputs and scale state have the bits that they would have without it. The casts take about one
    byte per weight until the block ends. An optimizer's step, `load_state_dict`, `.to()` and a
    change of mode renew them, and in eager mode so does an edit in place. Blocks may nest.

    Args:
        model: A model with FP8 modules. Under FSDP2 pass the sharded root, on every rank.

    Raises:
        ValueError: The model has no FP8 module.
        RuntimeError: On leaving, if a weight changed unseen after its cast: through `.data`, as
            merging an adapter does, or in place while compiled code used the cast.

    Example:
        >>> layer, x = fp8train.Fp8Linear(64, 32, recipe="rowwise").eval(), torch.randn(8, 64)
        >>> with torch.no_grad(), fp8train.cached_weights(layer):
        ...     outputs = [layer(token) for token in x]
    """
    with registry.lock:
        held = _hold(model)
    try:
        yield
    finally:
        with registry.lock:
            missed = _release(held)
    if missed:
        raise RuntimeError(
            f"cached_weights: {len(missed)} weights, first that of {missed[0]!r}, changed unseen "
            "within the block, so later outputs may have used their old values. Merge adapters, "
            "write through .data and edit a compiled model's weights outside the block"
        )


def _hold(model: nn.Module) -> dict[Caster, tuple[str, WeightCache]]:
    weights = fp8_weights(model)
    if not weights and not any(isinstance(module, FrozenModule) for module in model.modules()):
        raise ValueError("the model has no FP8 module; call convert(model) first")
    sharding = Fp8Module._sharding
    shards = {place: one for one in sharding.sharded_parameters(model) for place in one.places}
    held, left = {}, []
    for name, weight in weights.items():
        module, caster = weight.module, weight.caster("weight")
        shard = shards.get((module, weight.parameter))
        if weight.parameter not in module._parameters or (
            sharding.is_sharded(module) and not shard
        ):
            left.append(name)
        else:
            held[caster] = name, caster.cache or WeightCache(module, weight.parameter, shard)
    if left:
        warnings.warn(
            f"cached_weights: {len(left)} weights, first that of {left[0]!r}, are still quantized "
            "on every call. They are parametrized, or sharded by FSDP1 or by a module outside the "
            "given one.",
            stacklevel=4,
        )
    for caster, (_, one) in held.items():
        caster.cache = one
        one.blocks += 1
        open_caches.add(one)
    return held


def _release(held: dict[Caster, tuple[str, WeightCache]]) -> list[str]:
    """The names of the weights that changed unseen. An outer block keeps its casts."""
    for caster, (_, one) in held.items():
        one.blocks -= 1
        if not one.blocks:
            del caster.cache
            open_caches.remove(one)
    for _, one in held.values():
        if not one.blocks:
            one.drop()
    return [name for name, one in held.values() if one.missed_a_write]
