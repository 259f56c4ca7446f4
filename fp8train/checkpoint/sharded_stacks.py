"""Moving a stacked DTensor to and from its ranks a matrix at a time, whatever its placements."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8train.checkpoint.contents import Plain
from fp8train.dtensors import compute_device, local_part


def gather_matrix(stack: Any, index: int) -> Tensor:
    """`stack[index]`, whole, on the mesh's device. Every rank must call this."""
    from torch.distributed.tensor import DTensor

    local, held, device = local_part(stack), _held(stack), compute_device(stack)
    piece = torch.zeros(1, *local.shape[1:], dtype=local.dtype, device=device)
    if index in held:
        piece[0].copy_(local[held.index(index)])
    for dim, placement in enumerate(stack.placements):
        if _splits_matrices_apart(placement) and piece.numel():
            # Only one rank's bytes are not zero. Adding floats would lose the sign of a zero.
            bits = piece.view(-1).view(torch.uint8)
            dist.all_reduce(bits, dist.ReduceOp.SUM, stack.device_mesh.get_group(dim))
    whole = torch.empty(1, *stack.shape[1:], device="meta")
    mesh, within = stack.device_mesh, _within_matrices(stack)
    matrix = DTensor.from_local(piece, mesh, within, shape=whole.shape, stride=whole.stride())
    return matrix.full_tensor()[0]


def own_shard(source: Plain, like: Any) -> Tensor:
    """`source`, sharded as `like` is. A rank reads only its own matrices, with no collective."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert source.part is not None
    mesh, within = like.device_mesh, _within_matrices(like)
    local = torch.empty_like(local_part(like))
    for place, index in enumerate(_held(like)):
        matrix = distribute_tensor(source.part(index)[None], mesh, within, src_data_rank=None)
        local[place].copy_(matrix.to_local()[0])
    return DTensor.from_local(local, mesh, like.placements, shape=like.shape, stride=like.stride())


def _splits_matrices_apart(placement: Any) -> bool:
    """`Shard(0)`, or FSDP2's strided form of it, which is no subclass."""
    return getattr(placement, "dim", None) in (0, -3)


def _within_matrices(stack: Any) -> list[Any]:
    """The placements of one matrix, as `[1, rows, cols]`, among the ranks that hold some of it."""
    from torch.distributed.tensor import Replicate

    return [Replicate() if _splits_matrices_apart(one) else one for one in stack.placements]


def _held(stack: Any) -> list[int]:
    """The index of each matrix in this rank's shard."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    apart = [one if _splits_matrices_apart(one) else Replicate() for one in stack.placements]
    indices = torch.arange(stack.shape[0], device="cpu").view(-1, 1, 1)
    own = distribute_tensor(indices, stack.device_mesh, apart, src_data_rank=None)
    return own.to_local().flatten().tolist()
