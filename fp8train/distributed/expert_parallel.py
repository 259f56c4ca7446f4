"""Stacked weights whose groups lie on several ranks.

Every rank keeps the scale state of all groups and casts only its own run of them. The pending
amaxes of the others stay 0, so a maximum over all ranks is one over those that hold each group.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from fp8train.distributed import fsdp_internals
from fp8train.distributed.tensor_parallel import to_local
from fp8train.dtensors import is_dtensor
from fp8train.modules.base import Fp8Module
from fp8train.modules.experts import Fp8Experts, RoutedExperts, parameter_names
from fp8train.modules.grouped_base import GroupedModule


def local_groups(layer: Any, input: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor | None]:
    """This rank's groups of a weight and a bias that are `Shard(0)`, for its own plain rows."""
    _check_operands(layer, input, weight, bias)
    first, held = _own_run(layer, weight.shape[0], weight.device_mesh, weight.placements)
    if isinstance(layer, RoutedExperts):
        _check_experts(layer, held)
    if isinstance(layer, GroupedModule):
        layer._place(first, held)
    local = to_local(weight, weight.placements, weight.placements)
    return local, None if bias is None else to_local(bias, bias.placements, bias.placements)


def place(model: nn.Module, layers: Sequence[Fp8Module]) -> None:
    """Tell the grouped layers which groups this rank holds while they run.

    A call cannot always tell, since transformers hands a module its local tensors.
    """
    grouped = [layer for layer in layers if isinstance(layer, GroupedModule)]
    if not grouped:
        return
    sharded = {at: one for one in fsdp_internals.sharded_parameters(model) for at in one.places}
    plans = {vars(module).get("_hf_tp_plan") for module in model.modules()}
    for layer in grouped:
        weight = layer._weights()[0]
        holder, name = _holder(layer, weight.parameter)
        tensor, layout = getattr(holder, name, None), None
        if (holder, name) in sharded:
            layout = sharded[holder, name].gathered_layout
        elif is_dtensor(tensor) and not fsdp_internals.is_managed(layer):
            layout = tensor.device_mesh, tensor.placements  # type: ignore[union-attr]
        elif "ep_router" in plans and isinstance(layer, Fp8Experts) and tensor is not None:
            _place_plain_shard(layer, len(tensor))
        if layout is not None:
            layer._place(*_own_run(layer, weight.shape[0], *layout))


def _holder(layer: Any, parameter: str) -> tuple[nn.Module, str]:
    """The module that stores a parameter, and its name there."""
    if parametrize.is_parametrized(layer, parameter):
        return layer.parametrizations[parameter], "original"
    return layer, parameter


def _place_plain_shard(layer: Fp8Experts, held: int) -> None:
    """transformers 5.15 gives each rank plain tensors, and leaves the mesh on their module."""
    if (mesh := vars(layer).get("_hf_device_mesh")) is None:
        return
    number, shapes = held * mesh.size(), layer._weight_shapes
    if layer._weights()[0].shape[0] != number:  # conversion saw only this rank's experts
        layer._weight_shapes = {name: (number, *shape[1:]) for name, shape in shapes.items()}
        layer._configure(layer.recipe, layer.backend, layer._name)
    layer._place(held * mesh.get_local_rank(), held)


def _own_run(layer: Any, number: int, mesh: Any, placements: Sequence[Any]) -> tuple[int, int]:
    """The first group of this rank, and how many it holds. All ranks raise, or none."""
    from torch.distributed.tensor import Shard

    own, sizes = (0, number), [number]
    for dim, placement in enumerate(placements):
        ranks = mesh.size(dim)
        if ranks == 1 or getattr(placement, "dim", None) != 0:
            continue
        if type(placement) is not Shard:
            raise ValueError(
                f"{layer._label()} needs each rank's groups in one run, as Shard(0) leaves them, "
                f"got {placement!r}"
            )
        start, held = _chunk(own[1], ranks, mesh.get_local_rank(dim))
        own = own[0] + start, held
        sizes = [_chunk(size, ranks, rank)[1] for size in sizes for rank in range(ranks)]
    if 0 in sizes:
        raise ValueError(
            f"{layer._label()} has {number} groups, which Shard(0) splits into {sizes}. "
            "Every rank needs at least one; shard them over fewer ranks"
        )
    return own


def _chunk(size: int, ranks: int, rank: int) -> tuple[int, int]:
    """The start and the length of a rank's piece, as `torch.chunk` cuts it."""
    most = -(-size // ranks)
    start = min(rank * most, size)
    return start, min(most, size - start)


def _check_operands(layer: Any, input: Any, weight: Any, bias: Any) -> None:
    if is_dtensor(input):
        raise TypeError(
            f"{layer._label()} takes this rank's rows as a plain tensor, got a DTensor; "
            "pass its to_local()"
        )
    mesh, placements = weight.device_mesh, weight.placements
    for dim, placement in enumerate(placements):
        if mesh.size(dim) > 1 and getattr(placement, "dim", None) != 0:
            raise ValueError(
                f"{layer._label()} takes weights that are Shard(0) along every mesh dimension, got "
                f"{placements}. Plain rows do not say whether results and gradients are to be "
                "summed across ranks. For data parallelism, apply fully_shard on top"
            )
    if bias is not None and not (
        is_dtensor(bias) and bias.device_mesh == mesh and bias.placements == placements
    ):
        raise ValueError(f"{layer._label()} needs its bias sharded as its weight is, {placements}")


def _check_experts(experts: Any, held: int) -> None:
    """Ids past this rank's experts add nothing, so global ids would give a wrong sum unnoticed."""
    if not all(is_dtensor(getattr(experts, name)) for name in parameter_names(experts)):
        raise ValueError(f"{experts._label()} need all their weights sharded alike")
    if (number := getattr(experts, "num_experts", held)) != held:
        raise ValueError(
            f"{experts._label()} hold {held} experts on this rank, but num_experts is {number}. "
            "Under expert parallelism, lower it and pass local ids; under FSDP, call them through "
            "their sharded module"
        )
