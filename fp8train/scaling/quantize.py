"""Quantizing one matrix outside a layer."""

import torch
from torch import Tensor

from fp8train.formats import QuantizedTensor
from fp8train.formats.elements import FLOAT_DTYPES
from fp8train.kernels import backends, dispatch
from fp8train.recipes import RecipeLike, resolve
from fp8train.recipes.base import ROLES
from fp8train.scaling.slots import new_counter


def quantize(
    matrix: Tensor,
    recipe: RecipeLike,
    *,
    role: str = "weight",
    backend: str = "auto",
    columnwise: bool = False,
) -> QuantizedTensor:
    """Quantize a matrix as a layer in eval mode would.

    Args:
        matrix: `[rows, cols]`, in float32, bfloat16 or float16. Blocks run along `cols`.
        recipe: A name, a recipe, or a mapping of `name` and fields.
        role: The operand to treat it as: "weight", "input" or "grad".
        backend: "auto", "reference", "triton" or "cublas".
        columnwise: Also quantize the transpose, as backward reads it, into `.columnwise`.

    Raises:
        TypeError: `matrix` is not a tensor of those dtypes.
        ValueError: It is not a matrix, or a name is unknown.

    Example:
        >>> q = fp8train.quantize(torch.ones(4, 64), "mxfp8")
        >>> q.data.dtype, q.compact_scales().shape
        (torch.float8_e4m3fn, torch.Size([4, 2]))
    """
    if not isinstance(matrix, Tensor) or matrix.dtype not in FLOAT_DTYPES:
        got = matrix.dtype if isinstance(matrix, Tensor) else type(matrix).__name__
        raise TypeError(f"matrix must be a float32, bfloat16 or float16 tensor, got {got}")
    if matrix.dim() != 2:
        raise ValueError(f"matrix must have 2 dimensions, got shape {list(matrix.shape)}")
    if role not in ROLES:
        raise ValueError(f"unknown role {role!r}; choose from {', '.join(ROLES)}")
    chosen = resolve(recipe)
    with torch.no_grad():
        cast = dispatch.cast(
            matrix.detach(),
            chosen.scheme(role),
            chosen.columnwise_scheme(role) if columnwise else None,
            backends.check_name(backend),
            counter=new_counter(chosen, role, 0, matrix.device),
        )
    assert cast.rowwise is not None
    cast.rowwise.columnwise = cast.columnwise
    return cast.rowwise
