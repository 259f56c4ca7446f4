"""Turning a module into one that keeps only its quantized weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from fp8train.conversion.architectures import unwrapped
from fp8train.conversion.class_swap import own_class, set_own_class
from fp8train.formats import QuantizedTensor, Scheme
from fp8train.formats.record import Record
from fp8train.modules.attention_base import projection_shapes
from fp8train.modules.frozen import FrozenLinear
from fp8train.modules.frozen_attention import FrozenAttention
from fp8train.modules.frozen_base import FrozenModule, buffer_names
from fp8train.modules.frozen_grouped import FrozenExperts, FrozenGroupedLinear, input_gain_name
from fp8train.modules.frozen_guards import install_guards
from fp8train.modules.frozen_merging import as_bits
from fp8train.modules.grouped import GroupedLinear
from fp8train.pickling import derive
from fp8train.recipes import Recipe
from fp8train.scaling.caster import Caster
from fp8train.scaling.grouped_caster import GroupedCaster

_CPU = torch.device("cpu")


class FrozenWeight(NamedTuple):
    values: QuantizedTensor  # a `GroupedTensor`, if the weight is stacked
    record: Record
    input_gain: Tensor | None  # a static one for each matrix, or None to scale inputs as they come


def freeze(layer: Any, weight: FrozenWeight, recipe: Recipe, backend: str) -> None:
    """Give a plain or frozen linear layer this weight, in place."""
    _replace(layer, FrozenLinear, {"weight": weight}, recipe, backend)
    layer.register_buffer("_input_gain_bits", _bits(weight.input_gain), persistent=False)
    layer._record, layer._merges = weight.record, ()
    layer._scheme, layer._shape = weight.values.scheme, weight.values.shape


def freeze_stacks(
    module: Any, weights: Mapping[str, FrozenWeight], recipe: Recipe, backend: str
) -> None:
    """`freeze`, for a grouped layer or for experts. `weights` has all of theirs, by name."""
    kind = FrozenGroupedLinear if isinstance(module, GroupedLinear) else FrozenExperts
    _replace(module, kind, weights, recipe, backend)
    for name, weight in weights.items():
        module.register_buffer(input_gain_name(name), _bits(weight.input_gain), persistent=False)
    module._stack_records = {name: weight.record for name, weight in weights.items()}
    module._grad_caster = None
    if module._grad_scheme is not None:
        caster = module._grad_caster = GroupedCaster(recipe, "grad", backend, _CPU, 0, 1)
        caster.rowwise, caster.slot, caster.counter = module._grad_scheme, None, None
    if kind is FrozenExperts:
        module._register()


def freeze_attention(module: Any) -> None:
    """Let plain or frozen attention follow its `out_proj`, which is frozen."""
    last: Any = unwrapped(module.out_proj)
    set_own_class(module, FrozenAttention)
    module.recipe, module.backend = last.recipe, last.backend
    caster = module._grad_caster = Caster(last.recipe, "grad", last.backend, _CPU)
    caster.slot = caster.counter = None
    for name in projection_shapes(module).keys() & module._parameters.keys():
        module._parameters[name].requires_grad_(False)


def _replace(
    module: Any, kind: type, weights: Mapping[str, FrozenWeight], recipe: Recipe, backend: str
) -> None:
    """Swap the module's class for `kind`, and its weights for buffers."""
    install_guards()
    name, first = next(iter(weights.items()))
    dtype = getattr(module, name).dtype
    if not isinstance(module, FrozenModule):
        for name in weights:
            if parametrize.is_parametrized(module, name):
                parametrize.remove_parametrizations(module, name)
            delattr(module, name)
        set_own_class(module, derive(kind, own_class(module)))
    for name, (q, record, _) in weights.items():
        number = record.groups
        data = q.data.unflatten(0, (number, len(q.data) // number)) if number else q.data
        for buffer, tensor in zip(buffer_names(name), (data, q.scales, q.global_gain), strict=True):
            module.register_buffer(buffer, _bits(tensor))
    module.register_buffer("_like", first.values.data.new_empty(0, dtype=dtype), persistent=False)
    module.recipe, module.backend = recipe, backend
    module._input_scheme, grad = recipe.scheme("input"), recipe.scheme("grad")
    static = any(weight.input_gain is not None for weight in weights.values())
    if static and module._input_scheme.kind == "row":
        module._input_scheme = Scheme("tensor")  # a static scale is one for all tokens
    quantized = first.values.scheme.transposable and "grad_input" not in recipe.high_precision
    # Rounding to nearest needs no state, which a frozen layer has none of.
    module._grad_scheme = dataclasses.replace(grad, stochastic=False) if quantized else None


def _bits(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_bits(tensor)
