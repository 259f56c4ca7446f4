"""What `trust` knows a kernel by: its name, the machine and its code."""

import ctypes
import functools
import hashlib
import inspect
from typing import Any

import torch
import triton
import triton.language as tl

from fp8train.kernels import gpus
from fp8train.kernels.triton.runtime import INTERPRETED
from fp8train.kernels.trust import Kernel
from fp8train.version import __version__


def of_compiled(compiled: Any, device: torch.device) -> Kernel:
    return Kernel(compiled.name, machine(device), _digest(compiled.kernel))


@functools.lru_cache(256)
def _digest(code: bytes) -> str:
    """A launch that is never remembered, as under a profiler, asks again each time."""
    return hashlib.sha256(code).hexdigest()


def of_interpreted(kernel: Any, args: tuple[Any, ...], device: torch.device) -> Kernel:
    """The interpreter compiles nothing, so its kernels differ by source and by types alone."""

    def kind(arg: Any) -> Any:
        return tuple(map(kind, arg)) if type(arg) is tuple else getattr(arg, "dtype", type(arg))

    declared = zip(inspect.signature(kernel.fn).parameters.values(), args, strict=True)
    kinds = [arg if p.annotation is tl.constexpr else kind(arg) for p, arg in declared]
    code = hashlib.sha256(f"{inspect.getsource(kernel.fn)}{kinds}".encode()).hexdigest()
    return Kernel(kernel.fn.__name__, machine(device), code)


def machine(device: torch.device) -> str:
    return (
        f"{_hardware(device)}, Triton {triton.__version__}, torch {torch.__version__}, "
        f"fp8train {__version__}"
    )


@functools.cache
def _hardware(device: torch.device) -> str:
    if INTERPRETED:
        return "Triton's interpreter"
    gpu, cuda = gpus.find(device), ctypes.c_int()
    gpus.libcuda().cuDriverGetVersion(ctypes.byref(cuda))
    driver = gpus.driver_version() or "unknown"
    return f"{gpu.name if gpu else device}, driver {driver} (CUDA {cuda.value})"
