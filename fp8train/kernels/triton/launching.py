"""Launching a kernel: remembering what Triton compiled for it, and asking whether that is trusted.

Triton's own dispatch costs several times the launch, so a `Launcher` asks it once. That is right
only for arguments that Triton compiles alike, which arguments with one `signature` are.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.driver import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8train.kernels import gpus, trust
from fp8train.kernels.interface import as_matrix
from fp8train.kernels.triton import direct_launch, fingerprints
from fp8train.kernels.triton.runtime import INTERPRETED

_VALUES = frozenset({int, bool, float, str, type(None)})
_RUNTIME, _COMPILATION = triton.knobs.runtime, triton.knobs.compilation
# How many launchers or plans a cache keeps. Each new batch length adds some, though no kernels.
CACHE_SIZE = 2048

_launchers: "weakref.WeakSet[Launcher]" = weakref.WeakSet()
_loading = threading.Lock()


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


class Launcher:
    """One kernel and grid, for arguments of one `signature`. Whoever keeps it sees to that.

    The kernel gets the tensors at the positions in `boxes` as TMA descriptors, with those block
    shapes. Their sizes and strides must not change either.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        warps: int = 4,
        stages: int = 0,
        registers: int | None = None,
        boxes: Mapping[int, list[int]] | None = None,
    ) -> None:
        self._kernel, self._grid, self._boxes = kernel, (*grid, 1, 1)[:3], boxes or {}
        # Only the pipelined kernels, the GEMMs, may fuse multiplies into additions. The others
        # must round as the reference does, whatever Triton's default is.
        self._options = {
            "num_warps": warps,
            "num_stages": stages or 1,
            "maxnreg": registers,
            "enable_fp_fusion": stages > 0,
        }
        self._remembered: dict[int, direct_launch.Call] = {}  # by device
        self._loaded: list[Any] = []  # Triton unloads a kernel that nobody holds
        _launchers.add(self)

    def run(self, on: Tensor, args: tuple[Any, ...]) -> None:
        """Launch on the device of `on`, or raise `trust.Untrusted` if the kernel is unchecked."""
        if INTERPRETED:
            if trust.enabled():
                trust.admit(fingerprints.of_interpreted(self._kernel, args, on.device), on)
            self._through_triton(args)
            return
        active = driver.active
        device = active.get_current_device()
        if -1 != on.get_device() != device:
            # Triton always uses the current device.
            with torch.cuda.device(on.device):
                self.run(on, args)
            return
        if not _thread.has_context:
            _ensure_context(device)
        call = self._remembered.get(device)
        if call is None or _is_watched():
            call = self._prepare(device, on, args)
        call(active.get_current_stream(device), args)

    def _prepare(self, device: int, on: Tensor, args: tuple[Any, ...]) -> direct_launch.Call:
        # A thread that finds a kernel half loaded by another would remember it so.
        with _loading:
            compiled = self._through_triton(args, warmup=True)
            compiled._init_handles()
        trusted = not trust.enabled() or trust.admit(
            fingerprints.of_compiled(compiled, on.device), on
        )

        def public(stream: int, args: Sequence[Any]) -> None:
            compiled[self._grid](*self._described(args), stream=stream)

        if _is_watched():
            return public
        call = direct_launch.bind(compiled, self._grid, self._described(args)) or public
        if trusted:
            self._remembered[device] = call
            self._loaded.append(compiled)
        return call

    def _through_triton(self, args: Sequence[Any], warmup: bool = False) -> Any:
        described = self._described(args)
        return self._kernel.run(*described, grid=self._grid, warmup=warmup, **self._options)

    def _described(self, args: Sequence[Any]) -> list[Any]:
        described = list(args)
        for at, box in self._boxes.items():
            tensor = as_matrix(args[at]) if len(box) == 2 else args[at]
            described[at] = TensorDescriptor.from_tensor(tensor, box)
        return described


def _is_watched() -> Any:
    """Whether a profiler listens to launches, or a debugging mode wants other machine code."""
    enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    listening = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
    return listening or _RUNTIME.debug or _COMPILATION.instrumentation_mode


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    on: Tensor,
    args: tuple[Any, ...],
    warps: int = 4,
    stages: int = 0,
    registers: int | None = None,
) -> None:
    """Find the launcher for these arguments, and run it."""
    _launcher(kernel, grid, warps, stages, registers, signature(*args)).run(on, args)


@functools.lru_cache(CACHE_SIZE)
def _launcher(
    kernel: Any,
    grid: tuple[int, ...],
    warps: int,
    stages: int,
    registers: int | None,
    specialization: object,
) -> Launcher:
    return Launcher(kernel, grid, warps, stages, registers)


def signature(*args: Any) -> tuple[Any, ...]:
    """All that Triton may compile for: a tensor's dtype and alignment, and any other's value."""
    parts: list[Any] = []
    for arg in args:
        if type(arg) in _VALUES:
            parts.append(arg)
        elif type(arg) is tuple:
            parts.append(signature(*arg))
        else:
            parts += (arg.dtype, arg.data_ptr() & 15)
    return tuple(parts)


def forget() -> None:
    """Ask Triton, and `trust`, again at each kernel's next launch."""
    for launcher in list(_launchers):
        launcher._remembered.clear()


def _ensure_context(device: int) -> None:
    """A new thread has no CUDA context, and Triton encodes descriptors before it looks for one."""
    cuda, context, handle = gpus.libcuda(), ctypes.c_void_p(), ctypes.c_int()
    status = cuda.cuCtxGetCurrent(ctypes.byref(context))
    if not status and not context:
        status = (
            cuda.cuDeviceGet(ctypes.byref(handle), device)
            or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle)
            or cuda.cuCtxSetCurrent(context)
        )
    if status:
        raise RuntimeError(f"CUDA error {status} while giving this thread a context")
    _thread.has_context = True
