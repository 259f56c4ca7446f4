"""Real launches of the grouped casts, for `compiled` to judge."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp8train.formats.grouped import Groups, even_groups
from fp8train.kernels import triton as backend
from fp8train.kernels.interface import Delayed, Producer
from fp8train.recipes import NVFP4, resolve
from fp8train.scaling.slots import new_counter

_ROWS, _COLS, _GROUPS = 2048, 2048, 8
_CPU = torch.device("cpu")


def _matrix(cols: int = _COLS, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty((_ROWS, cols), dtype=dtype, device=_CPU)


def _groups() -> Groups:
    return even_groups(_GROUPS, _ROWS // _GROUPS, _CPU)


def _factors() -> Tensor:
    return _matrix(1, torch.float32)[:, 0]


def cast(
    recipe: Any,
    role: str,
    dtype: torch.dtype = torch.bfloat16,
    gated: bool = False,
    weighted: bool = False,
    both: bool = True,
) -> None:
    chosen, (x, up) = resolve(recipe), _matrix(2 * _COLS, dtype).chunk(2, dim=1)
    delay, delayed = chosen.delay, None
    if delay is not None:
        gain = x.new_empty((2, _GROUPS), dtype=torch.float32)
        delayed = Delayed(gain, None, delay.guard_window * delay.guard)
    producer = Producer("expert", (up if gated else None, _factors() if weighted else None))
    schemes = chosen.scheme(role), chosen.columnwise_scheme(role) if both else None
    backend.grouped_cast(
        x, _groups(), *schemes, delayed, new_counter(chosen, role, 0, _CPU), producer
    )


def grouped_casts(
    arch: int,
) -> Iterator[tuple[str, tuple[Callable[[], object], dict[str, list[str]]]]]:
    """Compiling is slow, so only sm_90 gets more than one launch of each kernel."""
    wide = ["16-byte loads"]
    tensor, block = [*wide, "inf check"], [*wide, "wide shared stores"]
    launch, swiglu = functools.partial, functools.partial(cast, gated=True, weighted=True)
    yield "grouped delayed SwiGLU", (launch(swiglu, "delayed", "input"), {"": tensor})
    yield "grouped rowwise", (launch(cast, "rowwise", "grad"), {"": wide})
    yield "grouped blockwise SwiGLU", (launch(swiglu, "blockwise", "input"), {"": block})
    yield "grouped nvfp4 one copy", (launch(cast, "nvfp4", "input", both=False), {"": block})
    x, factors = _matrix(), _factors()
    backward = launch(backend.expert_backward, x, _matrix(2 * _COLS), True, factors)
    yield "grouped expert backward", (backward, {"": wide})
    yield "grouped sums", (launch(backend.sum_groups, x, _groups(), factors, x.dtype), {"": wide})
    if arch != 90:
        return
    yield "grouped delayed", (launch(cast, "delayed", "grad"), {"": tensor})
    yield "grouped delayed fp32", (launch(cast, "delayed", "weight", torch.float32), {"": tensor})
    yield "grouped current", (launch(cast, "current", "grad", weighted=True), {"": tensor})
    yield "grouped rowwise SwiGLU", (launch(swiglu, "rowwise", "input"), {"": wide})
    yield (
        "grouped blockwise fp32",
        (launch(cast, "blockwise", "weight", torch.float32), {"": block}),
    )
    measured = launch(cast, NVFP4(global_scaling="current"), "input", both=False)
    yield "grouped nvfp4 current", (measured, {"": block})
    yield "grouped mxfp8", (launch(cast, "mxfp8", "grad"), {"": block})
    yield "grouped nvfp4", (launch(cast, "nvfp4", "grad", weighted=True), {"": block})
