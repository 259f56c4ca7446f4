"""What modules that keep only their quantized weights share."""

from typing import Any

from torch import Tensor, nn

from fp8train.formats import Scheme
from fp8train.formats.record import Record
from fp8train.modules.frozen_guards import install_guards
from fp8train.modules.frozen_weight import AbsentWeight
from fp8train.modules.function import Gemm
from fp8train.recipes import Recipe
from fp8train.recipes.names import portable, resolve


def buffer_names(parameter: str) -> tuple[str, str, str]:
    """For the data, the scales and the global gain. All hold integers, which no cast rounds."""
    return f"{parameter}_codes", f"{parameter}_scale_bits", f"{parameter}_gain_bits"


class FrozenModule(nn.Module):
    """Computes what an FP8 module does in eval mode. `checkpoint.load` builds it."""

    _is_frozen = True  # for `frozen_guards`, which cannot import this class
    _like: Tensor  # empty; follows the model's dtype
    _input_scheme: Scheme
    _grad_scheme: Scheme | None  # None: backward multiplies by the dequantized weight
    recipe: Recipe
    backend: str

    @property
    def _records(self) -> dict[str, Record]:
        """The weights, by the names of the parameters that they replace."""
        raise NotImplementedError

    def _absent(self, parameter: str) -> Tensor:
        shape = self._records[parameter].stored_shape
        return self._like.new_empty(()).expand(shape).as_subclass(AbsentWeight)

    def _gemm(self, name: str) -> Gemm:
        return Gemm(True, self.recipe.promotion_interval(name), self.backend)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"recipe": portable(self.recipe)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"recipe": resolve(state["recipe"])})
        install_guards()

    def reset_parameters(self) -> None:
        raise RuntimeError("a frozen FP8 layer cannot be initialised again")
