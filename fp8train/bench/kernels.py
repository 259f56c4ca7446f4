"""The kernels that are bound by memory, each beside a copy of as many bytes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8train.bench.timing import Row, Shape, baseline, compare
from fp8train.formats import Scheme
from fp8train.formats.elements import E4M3
from fp8train.kernels import backends
from fp8train.kernels.interface import Backend, Delayed, Producer
from fp8train.recipes import Recipe, resolve
from fp8train.scaling.slots import new_counter, new_slot


def _bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if hasattr(value, "scales"):
        return _bytes((value.data, value.scales))
    return sum(map(_bytes, value)) if isinstance(value, tuple | list) else 0


def _beside_copy(case: str, call: Callable[[], object], read: Any, written: Any = None) -> Row:
    """The copy moves what `call` must: `read`, and `written` or else its result."""
    moved, device = _bytes(read) + _bytes(written or call()), read[0].device
    source = torch.zeros(moved // 2, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    seconds = compare({"ours": call, "copy": lambda: target.copy_(source)}, device, graphed=True)
    note = f"{moved / seconds['ours'] / 1e9:.4g} GB/s"
    return {"case": case, "shape": tuple(read[0].shape), "seconds": seconds, "note": note}


# The rows of a recipe's casts, by the end of their names.
CASTS = {"input": "", "grad": " grad", "weight": " fp32 weight"}


def cast(device_name: str, shape: Shape, recipe_name: str) -> list[Row]:
    return [_cast(torch.device(device_name), shape, resolve(recipe_name), role) for role in CASTS]


def _cast(device: torch.device, shape: Shape, recipe: Recipe, role: str) -> Row:
    """To both copies, with a gradient's sum."""
    dtype = torch.float32 if role == "weight" else baseline(device)[1]
    x = torch.randn(shape[:2], device=device, dtype=dtype)
    schemes = (recipe.scheme(role), recipe.columnwise_scheme(role))
    delayed, counter = None, new_counter(recipe, role, 0, device)
    if (slot := new_slot(recipe, role, device)) and recipe.delay:
        delayed = Delayed(slot.gain.fill_(slot.target / 8), slot.pending, recipe.delay.guard_window)
    backend, sums = backends.resolve("auto", device), dtype if role == "grad" else None
    call = functools.partial(backend.cast, x, *schemes, delayed, counter, sums, None)
    return cast_beside_copy(f"cast {recipe.name}{CASTS[role]}", call, [x], recipe, role)


def cast_beside_copy(
    case: str, call: Callable[[], object], read: list[Any], recipe: Recipe, role: str
) -> Row:
    """A scheme that must read twice gets both reads."""
    reads = 2 if recipe.delay is None and not recipe.scheme(role).block_cols else 1
    row = _beside_copy(case, call, read * reads)
    return {**row, "note": row["note"] + " counting both reads" * (reads - 1)}


def _set_up(device_name: str, shape: Shape) -> tuple[Backend, Tensor]:
    """The backend, and three activations of the shape's input."""
    device = torch.device(device_name)
    tensors = torch.randn(3, *shape[:2], device=device, dtype=baseline(device)[1])
    return backends.resolve("auto", device), tensors


def swizzle(device_name: str, shape: Shape) -> list[Row]:
    """The MXFP8 scales of 64 inputs, so that a launch has enough to move."""
    backend, size = (
        backends.resolve("auto", torch.device(device_name)),
        (shape[0], -(-shape[1] // 32)),
    )
    scales = [torch.randint(256, size, dtype=torch.uint8, device=device_name) for _ in range(64)]
    flats = backend.swizzle(scales)
    scales = backend.unswizzle(flats, [size] * 64)
    calls: list[Callable[[], object]]
    if device_name == "cuda":
        from fp8train.kernels.triton.swizzling import mover

        # The table of addresses is uploaded beforehand, so that only the kernel is timed.
        calls = [mover(scales, flats, True), mover(scales, flats, False)]
    else:
        calls = [lambda: backend.swizzle(scales), lambda: backend.unswizzle(flats, [size] * 64)]
    named = zip(("swizzle 64", "unswizzle 64"), calls, strict=True)
    return [_beside_copy(name, call, scales, flats) for name, call in named]


def transpose(device_name: str, shape: Shape) -> list[Row]:
    backend, (x, _, _) = _set_up(device_name, shape)
    data = x.to(E4M3)
    return [_beside_copy("transpose", lambda: backend.transpose(data, shape[1]), [data])]


def _to_fp8(backend: Backend, x: Tensor, producer: Producer) -> Row:
    delayed = Delayed(x.new_full((1,), 8, dtype=torch.float32), None, 64.0)
    call = functools.partial(backend.cast, x, Scheme("tensor"), None, delayed, None, None, producer)
    return _beside_copy(f"{producer.kind} to FP8", call, [x, *producer.tensors])


def norm(device_name: str, shape: Shape) -> list[Row]:
    backend, (x, weights, grad) = _set_up(device_name, shape)
    mean, rstd = backend.row_moments(x, 1e-5, False)
    backward = functools.partial(backend.norm_backward, grad, x, mean, rstd, weights[0])
    return [
        _beside_copy("norm moments", lambda: backend.row_moments(x, 1e-5, False), [x]),
        _to_fp8(backend, x, Producer("norm", (mean, rstd, weights[0], None))),
        _beside_copy("norm backward", backward, [x, grad]),
    ]


def swiglu(device_name: str, shape: Shape) -> list[Row]:
    backend, (x, up, grad) = _set_up(device_name, shape)
    return [
        _to_fp8(backend, x, Producer("swiglu", (up,))),
        _beside_copy(
            "swiglu backward", lambda: backend.swiglu_backward(grad, x, up), [x, up, grad]
        ),
    ]


def update(device_name: str, shape: Shape) -> list[Row]:
    """The scale update of Llama-3-8B's 224 layers."""
    device = torch.device(device_name)
    slots = [
        slot for _ in range(3 * 224) if (slot := new_slot(resolve("delayed"), "input", device))
    ]
    pending = [slot.pending for slot in slots]

    def step() -> None:
        torch._foreach_add_(pending, 1.0)
        backends.resolve("auto", device).update(slots)

    return [{"case": "scale update, 224 layers", "seconds": compare({"ours": step}, device)}]
