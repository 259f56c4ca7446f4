"""Where kernels run: a real GPU, the interpreter, or a GPU that is only compiled for."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8train.kernels import backends, trust
from fp8train.kernels.targets import TARGETS, Target

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from fp8train.kernels.triton import interpreter

    interpreter.install()

# The interpreter plays a Hopper so small that persistent programs loop even on small inputs.
_pretended: Target | None = TARGETS["sm_90"]._replace(processors=3) if INTERPRETED else None


@contextlib.contextmanager
def pretend(target: Target) -> Iterator[None]:
    """Choose kernels and tiles as if on `target`."""
    global _pretended
    previous, _pretended = _pretended, target
    try:
        yield
    finally:
        _pretended = previous
        backends.resolve.cache_clear()


def target_of(tensor: Tensor) -> Target:
    target = _pretended or _gpu(tensor.get_device())
    # With so few programs, each walks several tiles even of the self-check's small inputs.
    return target._replace(processors=2, first_pass=8) if trust.in_trial() else target


@functools.cache
def _gpu(index: int) -> Target:
    gpu = torch.cuda.get_device_properties(index)
    arch = gpu.major * 10 + gpu.minor
    return Target(arch, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def check_device(device: torch.device) -> None:
    if INTERPRETED and device.type != "cpu":
        raise RuntimeError(
            f"with TRITON_INTERPRET=1, backend 'triton' takes CPU tensors, not {device}"
        )
    if _pretended is None and (reason := backends.why_no_fp8(device)):
        raise RuntimeError(
            f"backend 'triton' cannot run here: {reason}. Use backend='reference', or set "
            "TRITON_INTERPRET=1 before Python starts to interpret the kernels on a CPU"
        )


def address_table(rows: Sequence[Sequence[int]], like: Tensor) -> Tensor:
    """An int64 table through which one launch reaches many tensors."""
    table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=like.is_cuda)
    return table.to(like.device, non_blocking=True)


@triton.jit
def row_of_program(
    table: tl.tensor, count: tl.tensor, halvings: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Search a table of `count` rows, each of which starts with the first of its programs."""
    low, high = count * 0, count
    for _ in range(halvings):
        middle = (low + high) // 2
        reached = tl.load(table + middle * WIDTH) <= tl.program_id(0)
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


def reaching(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Tell the interpreter's bounds check which tensors an address table points at."""
    return interpreter.allow(tensors) if INTERPRETED else contextlib.nullcontext()
