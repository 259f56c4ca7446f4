"""Counting how often a backend quantizes each weight, in eager or in compiled code."""

import collections
import contextlib
from unittest import mock

from fp8train.dtensors import local_part
from fp8train.kernels import reference
from fp8train.modules.base import fp8_weights


@contextlib.contextmanager
def counted_casts(model):
    """By the weight's name. A cast counts if it reads the memory of the module's parameter."""
    counts, weights = collections.Counter(), fp8_weights(model)

    def counting(cast):
        def count(x, *arguments):
            for name, weight in weights.items():
                if x.data_ptr() == local_part(getattr(weight.module, weight.parameter)).data_ptr():
                    counts[name] += 1
            return cast(x, *arguments)

        return count

    casts = {name: counting(getattr(reference, name)) for name in ("cast", "grouped_cast")}
    with mock.patch.multiple(reference, **casts):
        yield counts
