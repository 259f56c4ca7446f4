"""Making a parameter's state, from nothing or from a saved one, and reading its moments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8train.dtensors import gathered, is_dtensor, local_part
from fp8train.kernels.reference import moments
from fp8train.kernels.reference.optimizer import pieces, read_weight
from fp8train.optim.layout import (
    CODES,
    MOMENTS,
    WEIGHT_PARTS,
    Layout,
    Part,
    is_worth_coding,
    parts_of,
    row_dims,
)

State = dict[str, Tensor]

_ALL_PARTS = (*MOMENTS, *CODES, *WEIGHT_PARTS)


def state_bytes(shape: Sequence[int], dtype: torch.dtype, correction: bool = True) -> int:
    """Of one parameter's state, without its step count."""
    parts = parts_of(shape, shape, dtype, is_worth_coding(shape, dtype), correction)
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in parts.values())


def fits(state: State, parameter: Tensor, layout: Layout) -> bool:
    """Whether a kernel, which has only their addresses, may be given these tensors."""
    device, step = local_part(parameter).device, state.get("step")
    if not isinstance(step, Tensor) or (step.dtype, step.device) != (torch.int64, device):
        return False
    for name, (dtype, _, shape) in layout.parts.items():
        if (tensor := local_part(state.get(name))) is None or not tensor.is_contiguous():
            return False
        if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, device):
            return False
    return all(name in layout.parts or name not in state for name in _ALL_PARTS)


def fitted(saved: Mapping[str, Any], parameter: Tensor, layout: Layout, salt: int) -> State:
    """`saved`, which is ours, AdamW's or empty, in `layout`. What already fits is not copied."""
    like = local_part(parameter)
    own, other = (CODES, MOMENTS) if layout.coded else (MOMENTS, CODES)
    # Torch lays a full state dict over the optimizer's present state. So where there are moments
    # of both kinds, those of the other kind are the ones to load.
    given = other if saved.keys() & other else own
    if saved and not {"step", *given} <= saved.keys():
        raise ValueError(f"it holds {', '.join(saved)}, and is neither Fp8AdamW's nor AdamW's")
    step = torch.as_tensor(local_part(saved.get("step", 0))).to(torch.int64).reshape(())
    # A new count is made on the device, since a copy from the host would wait for it.
    step = step.to(like.device) if saved else like.new_zeros((), dtype=torch.int64)
    sources = {name: saved[name] for name in (*given, *WEIGHT_PARTS) if name in saved}
    if given == CODES and not layout.coded:
        shape, whole = parameter.shape, {name: gathered(saved[name]) for name in CODES}
        for name, part in parts_of(shape, shape, torch.float32, True, False).items():
            _check(name, whole[name], part)
        sources |= decoded(whole)
    local = {
        name: _shard(name, sources[name], part, parameter)
        if name in sources
        else like.new_zeros(part.local_shape, dtype=part.dtype)
        for name, part in layout.parts.items()
    }
    if given == MOMENTS and layout.coded:
        part = layout.parts[CODES[0]]._replace(dtype=torch.float32)
        first, second = (_shard(name, saved[name], part, parameter) for name in MOMENTS)
        _encode(first, second, local, layout, step, salt)
    wrapped = {
        name: _like(parameter, local[name], part.shape) for name, part in layout.parts.items()
    }
    return {"step": step, **wrapped}


def decoded(state: State) -> State:
    """The moments, as new tensors under AdamW's names."""
    if CODES[0] not in state:
        return {name: state[name].clone() for name in MOMENTS}
    like = state[CODES[0]]
    first, second, exponents, spans = (local_part(state[name]).contiguous() for name in CODES)
    values = [first.new_empty(first.shape, dtype=torch.float32) for _ in MOMENTS]
    for piece in pieces(first, math.prod(first.shape[row_dims(like.shape) :])):
        both = moments.spread_nan(
            moments.decode_first(piece.read(first), piece.of_groups(exponents)),
            moments.decode_second(piece.read(second), piece.of_groups(spans)),
        )
        for tensor, part in zip(values, both, strict=True):
            piece.write(tensor, part)
    return {name: _like(like, own, like.shape) for name, own in zip(MOMENTS, values, strict=True)}


def master_weight(state: State, parameter: Tensor, layout: Layout) -> Tensor:
    """The weight that the next step would start from, as a new tensor. `state` fits or is empty."""
    weight = local_part(parameter).contiguous()
    extras: list[Any] = [local_part(state.get(name)) for name in WEIGHT_PARTS]
    exact = torch.empty_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
    for piece in pieces(weight, layout.cols):
        piece.write(exact, read_weight(piece, weight, *extras)[0])
    return _like(parameter, exact, parameter.shape)


def _encode(
    first: Tensor, second: Tensor, out: State, layout: Layout, step: Tensor, salt: int
) -> None:
    for piece in pieces(first, layout.cols):
        values = moments.spread_nan(piece.read(first), piece.read(second).abs())
        noise = piece.noise(step, salt, layout.positions)
        for index, encode in enumerate((moments.encode_first, moments.encode_second)):
            codes, scales = encode(values[index], noise)
            piece.write(out[CODES[index]], codes)
            piece.of_groups(out[CODES[index + 2]]).copy_(scales)


def _check(name: str, tensor: Tensor, part: Part) -> None:
    if tensor.shape != part.shape:
        raise ValueError(f"its {name} has shape {list(tensor.shape)}, not {list(part.shape)}")
    if tensor.dtype != part.dtype and not (
        tensor.is_floating_point() and part.dtype.is_floating_point
    ):
        raise ValueError(f"its {name} is {tensor.dtype}, not {part.dtype}: something has cast it")


def _sharding(tensor: Any) -> tuple[Any, ...] | None:
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def _shard(name: str, tensor: Tensor, part: Part, parameter: Tensor) -> Tensor:
    """This rank's part of `tensor`, when that is sharded as `parameter` is."""
    _check(name, tensor, part)
    if (sharding := _sharding(parameter)) != _sharding(tensor):
        tensor = gathered(tensor)
        if sharding is not None:
            from torch.distributed.tensor import distribute_tensor

            # The copy lets go of the other ranks' parts.
            tensor = local_part(distribute_tensor(tensor, *sharding, src_data_rank=None)).clone()
    return local_part(tensor).detach().to(local_part(parameter).device, part.dtype).contiguous()


def _like(parameter: Any, local: Tensor, shape: Sequence[int]) -> Tensor:
    """`local` as a shard of a tensor of `shape`, if `parameter` is sharded."""
    if not is_dtensor(parameter):
        return local
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # `from_local` would move a shard that is offloaded to the CPU back to the mesh's device.
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    meta = TensorMeta(torch.Size(shape), strides, local.dtype)
    spec = DTensorSpec(parameter.device_mesh, parameter.placements, tensor_meta=meta)
    return DTensor(local, spec, requires_grad=False)
