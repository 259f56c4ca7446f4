"""The backends "triton", "cublas" and "auto" where Triton runs.

They share the Triton kernels, and differ in who multiplies and in what follows a failed check. Each
kernel, and each kind of call to cuBLAS, passes the self-check before its first result is used.
"""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp8train.formats import QuantizedTensor
from fp8train.kernels import cublas, reference, self_check, triton, trust
from fp8train.kernels.choice import choose, describe
from fp8train.kernels.interface import FUNCTIONS, Epilogue
from fp8train.kernels.triton import fingerprints
from fp8train.kernels.triton.gemms import multiply
from fp8train.kernels.triton.grouped_gemms import grouped_choice
from fp8train.kernels.triton.runtime import target_of

Function = Callable[..., Any]

_CUBLAS = "cuBLAS"
_cublas_kinds: set[tuple] = set()  # those that have passed


class GpuBackend:
    """Implements `Backend`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._detours: dict[trust.Kernel, Function] = {}
        products = {"triton": triton.matmul, "cublas": _cublas_matmul, "auto": _best_matmul}
        for function in FUNCTIONS:
            run = products[name] if function == "matmul" else getattr(triton, function)
            setattr(self, function, self._checked(function, run))

    def _checked(self, name: str, run: Function) -> Function:
        """An untrusted launch raises before it writes, and what ran before it may run again."""

        def call(*args: Any) -> Any:
            while True:
                try:
                    return run(*args)
                except trust.Untrusted as untrusted:
                    kernel = untrusted.kernel
                if kernel not in trust.failures:
                    on_samples = run
                    if name == "matmul":
                        on_samples = _matmul_as_for(kernel.name, *args)
                    elif name in ("grouped_matmul", "grouped_outer"):
                        on_samples = _grouped_as_for(run, *args)
                    self_check.check_kernel(kernel, name, on_samples, args)
                if kernel in trust.failures:
                    return self._detour(kernel, name, args)(*args)

        return call

    def _detour(self, kernel: trust.Kernel, name: str, args: tuple) -> Function:
        """What "auto" runs in place of a kernel that failed. A named backend has nothing."""
        if kernel in self._detours:
            return self._detours[kernel]
        fault = (
            f"fp8train's self-check failed on {kernel.machine}. Kernel {trust.failures[kernel]}."
        )
        advice = (
            "Another Triton version may compile it correctly; `fp8train doctor` checks them all."
        )
        if self._name != "auto":
            raise RuntimeError(
                f"{fault} backend='auto' goes round the kernel, and backend='reference' uses none. "
                f"{advice}"
            )
        if kernel.name == _CUBLAS:
            warnings.warn(f"{fault} Instead, our own GEMM runs, once it has passed.", stacklevel=2)
            return self._detours.setdefault(kernel, self._checked(name, triton.matmul))
        ways: dict[str, Function] = {_CUBLAS: cublas.matmul} if name == "matmul" else {}
        ways["the reference, which is far slower,"] = getattr(reference, name)
        for way, function in ways.items():
            if (reason := self_check.why_wrong(name, function, args)) is None:
                warnings.warn(f"{fault} Instead, {way} runs: it passed. {advice}", stacklevel=2)
                return self._detours.setdefault(kernel, function)
        raise RuntimeError(f"{fault} Plain torch fails on this GPU too ({reason}); use another.")


def _best_matmul(
    a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
) -> Tensor:
    choice = choose(describe(a, b, promote_every, epilogue), target_of(a.data), True)
    if choice.implementation == "cublas":
        return _cublas_matmul(a, b, promote_every, epilogue)
    return multiply(a, b, choice, epilogue)


def _cublas_matmul(
    a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
) -> Tensor:
    """What is checked is how we hand these kinds of operands to this version of torch."""
    bias = None if epilogue.bias is None else epilogue.bias.dtype
    kind = (a.data.device, a.scheme.key, b.scheme.key, bias, epilogue.out_dtype)
    if kind not in _cublas_kinds:
        cublas.check_supported(a, b)
        kernel = trust.Kernel(_CUBLAS, fingerprints.machine(kind[0]), str(kind[1:]))
        if not trust.enabled() or trust.admit(kernel, a.data):
            _cublas_kinds.add(kind)
    return cublas.scaled_product(a, b, promote_every, epilogue)


def _matmul_as_for(
    kernel: str, a: QuantizedTensor, b: QuantizedTensor, promote_every: int, epilogue: Epilogue
) -> Function:
    """A `matmul` that keeps this product's kernel and tile, whatever its own operands' sizes."""
    if kernel == _CUBLAS:
        return _cublas_matmul
    choice = choose(describe(a, b, promote_every, epilogue), target_of(a.data))
    return lambda a, b, _, epilogue: multiply(
        a, b, choice._replace(target=target_of(a.data)), epilogue
    )


def _grouped_as_for(run: Function, *args: Any) -> Function:
    """The same for `run`, which is `grouped_matmul` or `grouped_outer`."""
    choice = grouped_choice(*args)
    return lambda a, *rest: run(a, *rest, choice._replace(target=target_of(a.data)))
