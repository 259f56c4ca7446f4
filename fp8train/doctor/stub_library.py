"""Building the stand-in for `libcuda`, and starting processes that find it first."""

import functools
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

NAME = "libcuda.so.1"


@functools.cache
def folder() -> tempfile.TemporaryDirectory[str]:
    """Holds the stand-in for as long as this process lives."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        raise RuntimeError("Triton's launcher needs a C compiler: install gcc, or set CC")
    triton = importlib.util.find_spec("triton")
    assert triton is not None and triton.origin is not None
    include = Path(triton.origin).parent / "backends" / "nvidia" / "include"
    made, source = tempfile.TemporaryDirectory(), Path(__file__).with_suffix(".c")
    flags = ["-O2", "-shared", "-fPIC", f"-I{include}", f"-Wl,-soname,{NAME}"]
    subprocess.run([compiler, *flags, "-o", Path(made.name, NAME), source], check=True)
    Path(made.name, "libcuda.so").symlink_to(NAME)
    return made


def environment() -> dict[str, str]:
    """For a worker that uses `stub_driver`. Merely importing torch loads any driver it finds."""
    path = os.pathsep.join(filter(None, [folder().name, os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": path, "TRITON_LIBCUDA_PATH": folder().name, "TRITON_INTERPRET": "0"}
