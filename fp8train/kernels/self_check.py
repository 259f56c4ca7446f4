"""Comparing a backend's function with the reference, on samples of its real arguments."""

import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8train.kernels import reference, trust
from fp8train.kernels.compare import Mismatch, Poisoned, within
from fp8train.kernels.samples import Samples

Result = TypeVar("Result")
Function = Callable[..., Any]

# These sum in their own order, or use the GPU's approximate exponential.
_INEXACT = ("row_moments", "norm_backward", "swiglu_backward", "expert_backward")


def check_kernel(kernel: trust.Kernel, name: str, function: Function, args: tuple) -> None:
    """Tell `trust` whether `kernel` is right. `function`, the backend's `name`, launches it."""

    def run() -> None:
        for small in (True, False):
            with trust.trial() as launched:
                mismatch = _first_mismatch(name, function, args, small)
            if mismatch is None:
                trust.record_passes(launched)
            else:
                # A cast's two kernels give one result, so either may be at fault.
                names = " or ".join(dict.fromkeys(suspect.name for suspect in launched or [kernel]))
                trust.failures.update(dict.fromkeys([*launched, kernel], f"{names}: {mismatch}"))
            # Another rank or thread may have passed it meanwhile, and then it was not listed.
            if mismatch is not None or kernel in launched or trust.has_passed(kernel):
                return
        trust.failures[kernel] = f"{kernel.name}: no sample reaches it"

    _isolated(run, _device(args))


def why_wrong(name: str, function: Function, args: tuple) -> str | None:
    """How `function` fails as the backend's `name`; None if it passes."""

    def run() -> str | None:
        with trust.trial():
            return _first_mismatch(name, function, args, True)

    try:
        return _isolated(run, _device(args))
    except (RuntimeError, ValueError) as error:
        return str(error)


def _isolated(job: Callable[[], Result], device: torch.device) -> Result:
    """Run `job` in a thread of its own.

    Autocast, a default device, torch's modes, tracers and a graph's memory pool all belong to the
    caller's thread, so none of them sees the job or changes it.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    # Reading the results is a host sync, which the user may have forbidden for the step itself.
    sync_mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if sync_mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        threading.Thread(target=run, name="fp8train self-check").start()
        return outcome.result()
    finally:
        if sync_mode:
            torch.cuda.set_sync_debug_mode(sync_mode)


def _first_mismatch(name: str, function: Function, args: tuple, small: bool) -> str | None:
    device = _device(args)
    inexact = name in _INEXACT or (name == "cast" and args[-1] is not None)
    for case in getattr(Samples(small), name)(*args):
        moved = copy_to(case, device)
        with Poisoned():
            result = function(*moved)
        # The arguments count too, since some are written to and the others must not be.
        got = _tensors(result, "result") | _tensors(moved, "argument")
        expected = _tensors(getattr(reference, name)(*case), "result") | _tensors(case, "argument")
        try:
            for part, tensor in expected.items():
                allowed = _rounding(tensor) if inexact or part.endswith("column_sum") else 0.0
                within(part, got[part], tensor, allowed)
        except Mismatch as mismatch:
            return str(mismatch)
    return None


def _rounding(expected: Tensor) -> Tensor | float:
    """One step of the tensor's type, and fp32's error over a sum of its largest values."""
    if not expected.is_floating_point():
        return 0.0
    info, size = torch.finfo(expected.dtype), expected.double().abs().nan_to_num(0.0, 0.0)
    return size.clamp(min=info.smallest_normal) * info.eps + 1e-4 * size.max()


def copy_to(value: Any, device: torch.device) -> Any:
    """`value` with each tensor within it copied, in the same strides and alignment."""

    def copy(_: str, tensor: Tensor) -> Tensor:
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        memory = tensor.as_strided((length,), (1,), 0).to(device, copy=True)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return _map(copy, value)


def _device(args: tuple) -> torch.device:
    return next(iter(_tensors(args, "").values())).device


def _tensors(value: Any, path: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    _map(found.setdefault, value, path)
    return found


def _map(change: Callable[[str, Tensor], Tensor], value: Any, path: str = "") -> Any:
    """`value` with each tensor within it changed. `change` is told where the tensor lies."""
    if isinstance(value, Tensor):
        return change(path, value)
    if isinstance(value, tuple | list):
        labels = getattr(value, "_fields", range(len(value)))
        items = [_map(change, v, f"{path} {n}") for n, v in zip(labels, value, strict=True)]
        return getattr(value, "_make", type(value))(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        fields = {name: _map(change, getattr(value, name), f"{path} {name}") for name in names}
        return dataclasses.replace(value, **fields)
    return value
