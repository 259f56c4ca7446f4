"""Which layers an export's config lists as quantized, and which as not.

transformers looks a layer up by its name in memory, and a server mostly by that on disk, so both
are listed. A server takes whatever is not listed to be quantized, and casts it without a word.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import Contents, Layer
from fp8train.checkpoint.huggingface.rearranging import Made
from fp8train.checkpoint.layouts import compressed_tensors, deepseek
from fp8train.conversion.architectures import output_heads
from fp8train.formats.record import Record


def config_for(
    format: str, disk: Contents, made: Mapping[str, Made], model: nn.Module
) -> dict[str, Any]:
    """`made` says of which of the model's tensors each one on disk is made."""
    state, modules = model.state_dict(), saving.modules_by_weight(model)
    stored: dict[str, list[str]] = {key: [] for key in state}  # a tied weight is not on disk
    for key, one in made.items():
        for source in one.sources:
            stored[source].append(key)
    layers: dict[str, Record] = {}
    experts: dict[str, Record] = {}
    rest: list[str] = []
    named: list[str] = []
    heads = heads_of(model)
    dense = [
        name for key in disk.layers if made[key].only_renamed for name in (key, *made[key].sources)
    ]
    for key, value in state.items():
        module, parameter = saving.holder(modules, key)
        is_weight = parameter == "weight" and not isinstance(module, nn.Conv1d | nn.ConvTranspose1d)
        if value.dim() == 3 and ("expert" in key or is_weight):
            blocks = dict.fromkeys(map(_block_of, (key, *stored[key])))
            if any(name.startswith(tuple(f"{n}." for n in blocks)) for name in dense):
                blocks = {key.removesuffix(".weight"): None}  # the block has quantized layers too
            exact = format == deepseek.NAME
            listed, table = [n if exact else rf"re:{re.escape(n)}\..*" for n in blocks], experts
        elif value.dim() == 2 and parameter == "weight" and not isinstance(module, nn.Embedding):
            listed, table = [name.rpartition(".")[0] for name in (key, *stored[key])], layers
        else:
            continue
        if stored[key] and isinstance(entry := disk.entries[stored[key][0]], Layer):
            table |= dict.fromkeys(listed, entry.record)
            named += listed if key in heads else ()  # in vLLM a head is no `Linear`
        else:
            rest += listed
    rest = list(dict.fromkeys(rest))
    if format == deepseek.NAME:
        return deepseek.config_for(rest)
    return compressed_tensors.config_for(layers, experts, rest, list(dict.fromkeys(named)))


def heads_of(model: nn.Module) -> set[str]:
    """The keys of the output heads' weights."""
    modules = dict(model.named_modules())
    widths = {n: m.out_features for n, m in modules.items() if isinstance(m, nn.Linear)}
    return set(map(saving.weight_key, output_heads(modules, widths)))


def _block_of(key: str) -> str:
    """The module that holds all the experts, for the key of one expert's weight or of a stack."""
    return re.sub(r"(\.\d+)?\.[^.]+$", "", key.removesuffix(".weight"))
