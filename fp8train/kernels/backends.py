"""Choosing a backend by name and device."""

import functools
import importlib
import importlib.util
import logging
import typing
from types import SimpleNamespace

import torch

from fp8train.kernels import cublas, reference
from fp8train.kernels.interface import FUNCTIONS, Backend

NAMES = ("auto", "reference", "triton", "cublas")
LEAST_ARCH = 89

_log = logging.getLogger("fp8train")


def check_name(name: str) -> str:
    """The canonical spelling of a backend's name."""
    if not isinstance(name, str) or name.strip().lower() not in NAMES:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(NAMES)}")
    return name.strip().lower()


def why_no_fp8(device: torch.device) -> str | None:
    """Why `device` cannot multiply in FP8, or None if it can."""
    if device.type != "cuda":
        return f"the {device.type} device has no FP8 tensor cores"
    if torch.version.hip:
        return "the kernels support NVIDIA GPUs only"
    if (arch := cublas.arch_of(device)) < LEAST_ARCH:
        return f"{torch.cuda.get_device_name(device)} is sm_{arch}; FP8 needs sm_89 or later"
    return None


def why_no_triton(device: torch.device) -> str | None:
    """Why `auto` emulates on `device`, or None if it runs the Triton kernels."""
    missing = importlib.util.find_spec("triton") is None
    return why_no_fp8(device) or ("Triton is not installed" if missing else None)


@functools.cache
def resolve(name: str, device: torch.device) -> Backend:
    """The backend called `name`, once it is known to run on `device`."""
    name = check_name(name)
    if name == "auto" and (reason := why_no_triton(device)):
        _log.warning("fp8train emulates FP8, with its rounding but no speed-up: %s.", reason)
        name = "reference"
    if name == "reference":
        return typing.cast(Backend, reference)
    if name == "cublas" and device.type == "cpu":
        functions = {function: getattr(reference, function) for function in FUNCTIONS}
        return typing.cast(Backend, SimpleNamespace(**functions | {"matmul": cublas.matmul}))
    if name == "cublas" and (reason := why_no_triton(device)):
        raise RuntimeError(f"backend 'cublas' cannot run here: {reason}; use backend='reference'")
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("backend 'triton' needs the triton package, which is Linux-only")
    importlib.import_module("fp8train.kernels.triton.runtime").check_device(device)
    return importlib.import_module("fp8train.kernels.gpu_backend").GpuBackend(name)
