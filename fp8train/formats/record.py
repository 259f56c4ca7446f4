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
    groups: int = 0  # the number of matrices in a stacked weight, each of `shape`; 0 for one matrix
    static_inputs: tuple[float, ...] | None = None  # a stacked weight's `static_input`, by matrix

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The weight's shape in a state dict."""
        matrix = self.shape[:: -1 if self.transposed else 1]
        return (self.groups, *matrix) if self.groups else matrix
