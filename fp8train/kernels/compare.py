"""Comparisons that name their first bad element, and memory that cannot be right by chance."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fp8train.formats import QuantizedTensor


class Mismatch(AssertionError):
    """A kernel's result is not what it must be."""


def _fail_where(what: str, bad: Tensor, got: Tensor, expected: Tensor) -> None:
    if bad.any():
        at = tuple(bad.nonzero()[0].tolist())
        raise Mismatch(
            f"{what}: {int(bad.sum())} of {bad.numel()} elements differ; the first, at {list(at)}, "
            f"is {got[at].double().item()!r} and should be {expected[at].double().item()!r}"
        )


def _alike(what: str, got: Tensor, expected: Tensor) -> None:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        raise Mismatch(
            f"{what}: got {got.dtype} {list(got.shape)}, "
            f"not {expected.dtype} {list(expected.shape)}"
        )


def same_bits(what: str, got: Tensor | None, expected: Tensor | None) -> None:
    """Wide NaNs may differ in payload. One-byte values, which files keep, may not."""
    if got is None or expected is None:
        if got is not expected:
            raise Mismatch(f"{what}: one result lacks it")
        return
    _alike(what, got, expected)
    got, expected = got.cpu(), expected.cpu()
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.element_size()]
    bad = got.view(integer) != expected.view(integer)
    if got.element_size() > 1:
        bad &= ~(got.isnan() & expected.isnan())
    _fail_where(what, bad, got, expected)


def same_quantized(
    what: str, got: QuantizedTensor | None, expected: QuantizedTensor | None
) -> None:
    for part in ("global_gain", "scales", "data"):
        same_bits(f"{what} {part}", getattr(got, part, None), getattr(expected, part, None))


def within(what: str, got: Tensor, expected: Tensor, allowed: Tensor | float) -> None:
    if got.shape != expected.shape:
        raise Mismatch(f"{what}: got shape {list(got.shape)}, not {list(expected.shape)}")
    got, expected = got.to(expected.device).double(), expected.double()
    alike = (got == expected) | (got.isnan() & expected.isnan())
    _fail_where(what, ~(alike | ((got - expected).abs() <= allowed)), got, expected)


class Poisoned(TorchFunctionMode):
    """Fills new buffers with junk, so that a byte that a kernel forgets is seen to be wrong."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.new_empty, Tensor.new_empty_strided, torch.empty_like):
            result.untyped_storage().fill_(0x7B)
        return result
