"""Recognising an optimizer that steps copies of a model's weights, and writes them back later.

Such copies are separate tensors, as in a hand-written mixed-precision loop or Megatron, or this
rank's share of one flat buffer, as under DeepSpeed's ZeRO.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fp8train.dtensors import local_part, world_size
from fp8train.scaling.parameter_index import ParameterIndex, Place, trainable

_SAMPLE = 32  # leading elements, by which a copy is matched to its original
_TOLERANCE = 2**-6  # relative; twice the distance of two neighbours in bf16
_PARALLEL = 0.9999  # gradients with this cosine were copied, not computed separately


def originals(parameters: Iterable[Tensor], index: ParameterIndex) -> list[Place]:
    """The matrices of which `parameters` are copies, before the optimizer's step moves them.

    It reads values on the host, but only where shapes match. A parameter of a model with FP8
    modules counts as a copy only if it is wider than the original.
    """
    alike = defaultdict(list)
    for parameter in parameters:
        known = bool(index.find(parameter))
        for dtype in index.matrices.get(parameter.shape, ()):
            if not known or dtype.itemsize < parameter.dtype.itemsize:
                alike[parameter.shape, dtype].append(parameter)
    found, zeros = [], []
    for (shape, dtype), copies in alike.items():
        pairs = [
            (place, one) for place in index.matrices[shape][dtype] for one in trainable([place])
        ]
        if not pairs:
            continue
        ours, theirs = _samples(copies), _samples([one for _, one in pairs])
        distances = torch.cdist(ours, theirs, compute_mode="donot_use_mm_for_euclid_dist")
        for row, column in (distances <= _TOLERANCE * theirs.norm(dim=1)).nonzero().tolist():
            place, original = pairs[column]
            if not theirs[column].any():
                zeros.append(place)
            elif not _is_twin(copies[row], original):
                found.append(place)
    # Zeros match any zeros, so they count only beside another match in their model.
    models = {place.model for place in found}
    return found + [place for place in dict.fromkeys(zeros) if place.model in models]


def _is_twin(parameter: Tensor, original: Tensor) -> bool:
    """A second model that starts from the same weights computes gradients of its own."""
    alike = (parameter.dtype, parameter.device) == (original.dtype, original.device)
    if not alike or parameter.grad is None or original.grad is None:
        return False
    one, other = (local_part(tensor).float() for tensor in (parameter.grad, original.grad))
    return bool((one * other).sum() < _PARALLEL * one.norm() * other.norm())


def _samples(tensors: Sequence[Tensor]) -> Tensor:
    """A row of leading elements for each tensor; zeros where there are none to read."""
    rows = torch.zeros(len(tensors), _SAMPLE, dtype=torch.float32, device="cpu")
    for row, part in zip(rows, (local_part(tensor.detach()) for tensor in tensors), strict=True):
        if type(part) is Tensor and not part.is_meta and part.layout == torch.strided:
            row[: part.numel()] = part.flatten()[:_SAMPLE].real
    return rows


def flat_size(parameters: Sequence[Tensor]) -> int:
    """How many elements all ranks hold together, if these are flat buffers; otherwise 0."""
    if any(parameter.dim() != 1 for parameter in parameters):
        return 0
    return world_size() * sum(parameter.numel() for parameter in parameters)
