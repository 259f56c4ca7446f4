"""Grouped operands for tests, and each group as the dense matrix that it should equal."""

import torch

from fp8train.formats.grouped import even_groups
from fp8train.kernels import reference, routing

# An empty group first, in the middle and last; one row; whole runs of 128; ragged ones.
COUNTS = [0, 130, 1, 0, 128, 37, 0]


def sorted_rows(counts, spare=0):
    return routing.from_counts(torch.tensor(counts), sum(counts) + spare)


def cast_weights(weights, scheme, backend=reference):
    """`[groups, rows, cols]`, quantized both ways."""
    groups = even_groups(*weights.shape[:2], weights.device)
    return backend.grouped_cast(weights.flatten(0, 1), groups, scheme, scheme, None, None, None)


def dequantized_groups(q, sizes):
    """Each group's values without its padding, in the orientation that `q` has."""
    values, starts = q.dequantize(), q.groups.starts.tolist()
    return [
        values.narrow(int(q.across), start, size)
        for start, size in zip(starts, sizes, strict=False)
    ]
