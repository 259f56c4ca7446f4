"""Which compiled kernels have passed the self-check on this machine.

Each pass is an empty file, named by a digest of the machine and the machine code. So ranks that
share a home need no lock, and a new driver, compiler or kernel is simply not found.
"""

import contextlib
import hashlib
import logging
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_log = logging.getLogger("fp8train")


class Kernel(NamedTuple):
    name: str
    machine: str  # the GPU, the driver and the versions, in words
    code: str  # a digest


class Untrusted(Exception):
    """Raised in place of launching a kernel that has not passed. The GPU backend catches it."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(f"the kernel {kernel.name} has not passed the self-check")
        self.kernel = kernel


class _Trial(threading.local):
    launched: list[Kernel] | None = None


_trial = _Trial()
_passed: set[Kernel] = set()
# The mismatch that each failed kernel showed. It is not saved: the next process tries again.
failures: dict[Kernel, str] = {}


def enabled() -> bool:
    return os.environ.get("FP8TRAIN_SELF_CHECK", "").strip() != "0"


def in_trial() -> bool:
    return _trial.launched is not None


def admit(kernel: Kernel, on: Tensor) -> bool:
    """Whether `kernel` is trusted from now on, or may only run this once. Raises if neither."""
    if has_passed(kernel):
        return True
    if _trial.launched is not None:
        _trial.launched.append(kernel)
        return False
    if not _capturing(on) or kernel in failures:
        raise Untrusted(kernel)
    warnings.warn(
        f"fp8train cannot self-check its kernel {kernel.name} during a CUDA graph capture, so the "
        "graph holds it unchecked. Run one step before capturing.",
        stacklevel=2,
    )
    return False


@contextlib.contextmanager
def trial() -> Iterator[list[Kernel]]:
    """Let this thread launch kernels that have not passed, and list them."""
    _trial.launched = []
    try:
        yield _trial.launched
    finally:
        _trial.launched = None


def record_passes(kernels: Iterable[Kernel]) -> None:
    for kernel in kernels:
        _passed.add(kernel)
        failures.pop(kernel, None)
        try:
            _file(kernel).parent.mkdir(parents=True, exist_ok=True)
            _file(kernel).touch()
        except OSError as error:
            _log.info("The self-check of %s will run again next time: %s", kernel.name, error)


def forget() -> None:
    """Forget what this process has learned. The files stay."""
    _passed.clear()
    failures.clear()


def _capturing(on: Tensor) -> bool:
    return on.is_cuda and torch.cuda.is_current_stream_capturing()


def has_passed(kernel: Kernel) -> bool:
    if kernel not in _passed and kernel not in failures and os.path.exists(_file(kernel)):
        _passed.add(kernel)
    return kernel in _passed


def _file(kernel: Kernel) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    digest = hashlib.sha256(repr(kernel).encode()).hexdigest()[:32]
    return Path(cache, "fp8train", "self-check", f"{kernel.name}-{digest}")
