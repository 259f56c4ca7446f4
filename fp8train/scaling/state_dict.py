"""Saving and restoring the scale state, which a model's own `state_dict()` leaves out."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fp8train.scaling import changed_defaults
from fp8train.scaling.scaled_module import ScaledModule, casters_of, join, named_modules
from fp8train.scaling.state_keys import match_keys

VERSION = 1


def _live_state(model: nn.Module) -> dict[str, Tensor]:
    return {
        join(name, role, field): tensor
        for name, layer in named_modules(model, ScaledModule).items()
        for role, caster in layer._casters.items()
        for field, tensor in caster.state().items()
    }


def fp8_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """A flat copy of every FP8 layer's amax histories, gains and rounding counters.

    Save it beside `model.state_dict()` to resume a run exactly.

    Returns:
        Tensors by keys such as `"mlp.up.input.e4m3.history"`, and the format's `"version"`.

    Example:
        >>> state = fp8train.fp8_state_dict(fp8train.Fp8Linear(16, 16))
        >>> state["weight.e4m3.history"].shape
        torch.Size([1, 16])
    """
    state = {key: tensor.clone() for key, tensor in _live_state(model).items()}
    return {"version": torch.tensor(VERSION, dtype=torch.int64, device="cpu"), **state}


@torch.no_grad()
def load_fp8_state_dict(
    model: nn.Module, state: Mapping[str, Tensor], *, strict: bool = True
) -> list[str]:
    """Restore what `fp8_state_dict` returned. A layer that is not in `state` has no history.

    Args:
        model: A model that was converted as the saved one was. Either may be within the wrappers
            of Fabric, PEFT or DDP.
        state: The saved state.
        strict: If false, drop each entry that fits no layer, with the rest of its operand's state.

    Returns:
        The keys that were dropped.

    Raises:
        ValueError: With `strict`, an entry fits no layer. The model is left as it was.

    Example:
        >>> saved, fresh = fp8train.Fp8Linear(16, 16), fp8train.Fp8Linear(16, 16)
        >>> fp8train.load_fp8_state_dict(fresh, fp8train.fp8_state_dict(saved))
        []
    """
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"FP8 state {key!r} must be a tensor, got {type(value).__name__}")
    if "version" in state and int(state["version"]) > VERSION:
        raise ValueError(
            f"this FP8 state has version {int(state['version'])}, but this fp8train reads up to "
            f"{VERSION}; upgrade fp8train"
        )
    live = _live_state(model)
    given = {key: value for key, value in state.items() if key != "version"}
    matches = match_keys(given, live)
    places = {key: [live[one] for one in found] for key, found in matches.items()}
    faults = {
        key: fault for key, value in given.items() if (fault := _fault(value, places.get(key)))
    }
    excused = changed_defaults.excused_keys(model, faults)
    if strict and len(faults) > len(excused):
        key, fault = next(one for one in faults.items() if one[0] not in excused)
        raise ValueError(
            f"FP8 state {key!r} {fault} ({len(faults)} entries do not fit); convert the model "
            "with the recipe that saved the state, or pass strict=False to drop them"
        )
    if strict:
        changed_defaults.warn(model, excused, [key for keys in matches.values() for key in keys])
    unfit = {key.rpartition(".")[0] for key in faults}
    dropped = [key for key in given if key.rpartition(".")[0] in unfit]
    for caster in casters_of(named_modules(model, ScaledModule).values()):
        caster.reset()
    for key in given:
        if key.rpartition(".")[0] not in unfit:
            for place in places[key]:
                place.copy_(given[key])
    return dropped


def _fault(value: Tensor, places: list[Tensor] | None) -> str | None:
    if places is None:
        return "belongs to no FP8 layer of this model"
    for live in places:
        if value.shape != live.shape or value.dtype != live.dtype:
            return f"must be {live.dtype} {list(live.shape)}, got {value.dtype} {list(value.shape)}"
    if not (value.isfinite() & (value >= 0)).all():
        return "holds a negative or non-finite value"
    return None
