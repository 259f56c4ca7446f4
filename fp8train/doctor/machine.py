"""What this machine has, and what each recipe does on it."""

import importlib.metadata
import platform

import torch

from fp8train.kernels import backends
from fp8train.version import __version__


def device() -> torch.device:
    """The GPU, if the Triton kernels can run on it, and otherwise the CPU."""
    gpu = torch.device("cuda")
    usable = torch.cuda.is_available() and backends.why_no_triton(gpu) is None
    return gpu if usable else torch.device("cpu")


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe() -> dict[str, str]:
    facts = {"fp8train": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "torchao"):
        facts[package] = version(package) or "not installed"
    reason, major = backends.why_no_triton(torch.device("cpu")), 0
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        facts["device"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}"
        reason, major = backends.why_no_triton(torch.device("cuda")), gpu.major
    else:
        facts["device"] = f"{platform.machine()} CPU, no GPU"
    facts["delayed, current, rowwise, blockwise"] = facts["mxfp8, nvfp4"] = (
        f"emulated: {reason}" if reason else "native, on the Triton kernels"
    )
    if not reason and major < 10:
        facts["mxfp8, nvfp4"] = "multiplied in bf16: the same values, no speed-up"
    return facts
