"""The description of a quantized weight, which files and frozen layers share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fp8train.formats.scheme import Scheme
from fp8train.pickling import pickled_as


@pickled_as("Record")
@dataclass(frozen=True)
class Record:
    """All that a file says of a quantized weight, short of its data and scales."""

    scheme: Scheme
    shape: tuple[int, int]  # [out_features, in_features]
    recipe: Mapping[str, Any]
    transposed: bool = False  # the module keeps its weight as [in_features, out_features]
    static_input: float | None = None  # `input_scale`, or NVFP4's `input_global_scale`
    # The exact multiplying factors of an imported NVFP4 layer, by the name of their reciprocal.
    reciprocals: Mapping[str, float] = field(default_factory=dict)
    tied_to: str | None = None  # an unquantized tensor that is this weight's master
