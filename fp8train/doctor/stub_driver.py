"""A driver for a GPU that is absent: launches are bound and compiled, but nothing runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

from fp8train.kernels.triton import runtime


class _Driver:
    def __init__(self, arch: int) -> None:
        self._target = GPUTarget("cuda", arch, 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> str:
        """Triton keys its kernel caches by this."""
        return f"absent sm_{self._target.arch}"

    def get_current_stream(self, device: str) -> int:
        return 0


@contextlib.contextmanager
def compiling_for(target: runtime.Target) -> Iterator[list[Any]]:
    """Within this, the Triton backend takes CPU tensors, and each launch yields its kernel."""
    if runtime.INTERPRETED:
        raise RuntimeError("kernels cannot be compiled with TRITON_INTERPRET=1; unset it")
    launched: list[Any] = []
    run, previous = JITFunction.run, driver._active

    def compile_only(self: JITFunction, *args: Any, warmup: bool, **options: Any) -> None:
        launched.append(run(self, *args, warmup=True, **options))

    JITFunction.run = compile_only
    driver.set_active(_Driver(target.arch))
    try:
        with runtime.pretend(target):
            yield launched
    finally:
        JITFunction.run = run
        driver.set_active(previous)
