"""GPUs that are absent: Triton's real driver and C launcher, over a stand-in for `libcuda`.

Launches are compiled, bound and held to the driver's rules, but nothing is computed. A process that
has loaded the stand-in cannot use a real GPU, so `doctor` and `bench` do this in their workers.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel
from triton.runtime.driver import driver

from fp8train.doctor import stub_library
from fp8train.doctor.loop_variables import refusing_lost_variables
from fp8train.kernels.targets import Target
from fp8train.kernels.triton import runtime

# Each absent GPU's index, which Triton keys its kernels by.
_devices: dict[tuple[Target, int], int] = {}
# Each kernel that the stand-in has loaded, by its handle.
_loaded: dict[int, CompiledKernel] = {}


def _load(kernel: CompiledKernel, load: Any = CompiledKernel._init_handles) -> None:
    load(kernel)
    _loaded[kernel.function] = kernel


@functools.cache
def library() -> ctypes.CDLL:
    """The stand-in, loaded under the real driver's name."""
    try:
        loaded = ctypes.CDLL(stub_library.NAME, ctypes.RTLD_GLOBAL)
    except OSError:  # with no driver in the way, any process can load it
        triton.knobs.nvidia.libcuda_path = folder = stub_library.folder().name
        loaded = ctypes.CDLL(os.path.join(folder, stub_library.NAME), ctypes.RTLD_GLOBAL)
    if not hasattr(loaded, "stub_watcher"):
        raise RuntimeError(
            "this process has loaded the real CUDA driver, so no stub can stand in; "
            "start it with stub_library.environment()"
        )
    return loaded


@contextlib.contextmanager
def absent_gpu(target: Target, copy: int = 0) -> Iterator[None]:
    """Within this, the Triton backend takes CPU tensors and launches as on `target`.

    Another `copy` is another GPU of that kind. There are no results, so there is no self-check.
    """
    if runtime.INTERPRETED:
        raise RuntimeError("kernels cannot be compiled with TRITON_INTERPRET=1; unset it")
    cuda, index = library(), _devices.setdefault((target, copy), len(_devices))
    (ctypes.c_int * 64).in_dll(cuda, "stub_shared_bytes")[index] = target.shared_bytes
    stub, previous, context = nvidia.CudaDriver(), driver._active, ctypes.c_void_p()
    stub.get_current_device, stub.get_current_stream = lambda: index, lambda device: 0
    stub.get_device_capability = lambda device: divmod(target.arch, 10)
    cuda.cuCtxGetCurrent(ctypes.byref(context))
    cuda.cuCtxSetCurrent(ctypes.c_void_p(index + 1))
    driver.set_active(stub)
    try:
        with (
            runtime.pretend(target),
            mock.patch.dict(os.environ, FP8TRAIN_SELF_CHECK="0"),
            mock.patch.object(CompiledKernel, "_init_handles", _load),
            refusing_lost_variables(),
        ):
            yield
    finally:
        driver.set_active(previous or stub)  # Triton needs one to unload its kernels
        cuda.cuCtxSetCurrent(context)


class Launch(NamedTuple):
    """What the driver is given."""

    kernel: CompiledKernel
    grid: tuple[int, int, int]
    parameters: Any  # their addresses, which hold only during the launch


@contextlib.contextmanager
def watching(see: Callable[[Launch], None]) -> Iterator[None]:
    """Show `see` each launch that the stand-in accepts."""
    parameters, size = ctypes.POINTER(ctypes.c_void_p), ctypes.c_uint

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, size, size, size, parameters)
    def watcher(function: int, x: int, y: int, z: int, addresses: Any) -> None:
        see(Launch(_loaded[function], (x, y, z), addresses))

    slot = ctypes.c_void_p.in_dll(library(), "stub_watcher")
    previous, slot.value = slot.value, ctypes.cast(watcher, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = previous


@contextlib.contextmanager
def compiling_for(target: Target) -> Iterator[list[CompiledKernel]]:
    """`absent_gpu`, with a list that gains the compiled kernel of each launch."""
    kernels: list[CompiledKernel] = []
    with absent_gpu(target), watching(lambda launch: kernels.append(launch.kernel)):
        yield kernels
