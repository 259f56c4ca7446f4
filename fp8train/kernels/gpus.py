"""Which GPU and driver this machine has, found without starting CUDA.

A process that has started CUDA cannot fork workers that use it, and even
`torch.cuda.is_available()` starts it. NVIDIA's management library, NVML, does not.
"""

import ctypes
import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    name: str
    arch: int  # the compute capability, as in sm_90


def find(device: torch.device) -> Gpu | None:
    """The NVIDIA GPU that `device` is, or else the one that a model there would move to."""
    if torch.version.cuda is None:
        return None
    if torch.cuda.is_initialized():
        gpu = torch.cuda.get_device_properties(device if device.type == "cuda" else None)
        return Gpu(gpu.name, gpu.major * 10 + gpu.minor)
    if (library := _nvml()) is None:
        return None
    try:
        index = torch.cuda._get_nvml_device_index((device.type == "cuda" and device.index) or 0)
    except (RuntimeError, IndexError):  # CUDA_VISIBLE_DEVICES hides it
        return None
    handle, name = ctypes.c_void_p(), ctypes.create_string_buffer(96)
    major, minor = ctypes.c_int(), ctypes.c_int()
    failed = (
        library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        or library.nvmlDeviceGetName(handle, name, len(name))
        or library.nvmlDeviceGetCudaComputeCapability(handle, *map(ctypes.byref, (major, minor)))
    )
    return None if failed else Gpu(name.value.decode(), major.value * 10 + minor.value)


def driver_version() -> str | None:
    """The NVIDIA driver's version, such as "580.65.06"."""
    library, version = _nvml(), ctypes.create_string_buffer(80)
    if library is None or library.nvmlSystemGetDriverVersion(version, len(version)):
        return None
    return version.value.decode()


@functools.cache
def libcuda() -> ctypes.CDLL:
    """The CUDA driver, for a process that has already started it."""
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library
