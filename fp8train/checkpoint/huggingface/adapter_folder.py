"""A saved LoRA adapter, merged into a base that is read one tensor at a time."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import Contents
from fp8train.checkpoint.huggingface import adapters
from fp8train.checkpoint.storage import paths
from fp8train.checkpoint.storage.paths import Location

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# The values of `init_lora_weights` that leave the base as it is.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def merged(folder: Location, skeleton: Any, base: Contents) -> Contents:
    """`base`, whose tensors have the skeleton's names, with the adapter in `folder`."""
    try:
        import peft
    except ImportError:
        raise ImportError(f"{folder} holds an adapter; to merge it, pip install peft") from None
    from safetensors import SafetensorError
    from safetensors.torch import load

    model = copy.deepcopy(skeleton)
    placeholders = _leave_meta(model)
    held = {
        number: base.entries[base.owner(key)]
        for key, number in saving.identities(model).items()
        if key in base.entries or key in base.tied
    }
    with paths.local_path(folder / CONFIG) as path:
        config = peft.PeftConfig.from_peft_type(**peft.PeftConfig.from_json_file(path))
    config.init_lora_weights, config.base_model_name_or_path = True, None
    try:
        weights = load((folder / WEIGHTS).read())
    except SafetensorError as error:
        raise ValueError(f"{folder / WEIGHTS} is truncated or damaged: {error}") from None
    with torch.random.fork_rng(devices=[]):
        adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
    result: Any = peft.set_peft_model_state_dict(adapted, weights, low_cpu_mem_usage=True)
    unfilled = [key for key, value in adapted.named_parameters() if value.is_meta]
    if misfits := [*result.unexpected_keys, *unfilled]:
        raise ValueError(f"{folder / WEIGHTS} does not fit its {CONFIG}, at {misfits[0]!r}")

    contents, identity = saving.contents_on_every_rank(adapted), saving.identities(adapted)
    # What the adapter's file did not replace is the base's.
    for key in list(contents.entries):
        if identity.get(key) in held:
            contents.entries[key] = held[identity[key]]
        elif identity.get(key) in placeholders:
            del contents.entries[key]
    return adapters.merged(adapted, contents)


def _leave_meta(model: nn.Module) -> dict[int, Tensor]:
    """Give each tensor one fp32 element on the CPU: PEFT moves adapters to their base's device.

    Returns the new tensors by their identity, and keeps ties.
    """
    tables: list[dict[str, Any]] = [t for m in model.modules() for t in (m._parameters, m._buffers)]
    slots = [(table, name, old) for table in tables for name, old in table.items()]
    new: dict[int, Tensor] = {}
    for table, name, old in slots:
        if old is not None:
            value = torch.zeros((), dtype=torch.float32, device="cpu").expand(old.shape)
            value = nn.Parameter(value) if isinstance(old, nn.Parameter) else value
            table[name] = new.setdefault(id(old), value)
    return {id(value): value for value in new.values()}
