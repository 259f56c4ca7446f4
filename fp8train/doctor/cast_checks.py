"""The Triton casts, layouts and scale update against the reference: bit for bit."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fp8train.formats import Scheme
from fp8train.formats.elements import E4M3, FLOAT_DTYPES, decode
from fp8train.kernels import backends, reference
from fp8train.kernels.compare import Poisoned, same_bits, same_quantized, within
from fp8train.kernels.interface import Delayed, Producer
from fp8train.recipes import RecipeLike, resolve
from fp8train.scaling.slots import new_counter, new_slot

_CPU = torch.device("cpu")


def repeats(device: torch.device) -> int:
    """A race shows only now and then, and only on a GPU."""
    return 5 if device.type == "cuda" else 1


def shapes(device: torch.device) -> list[tuple[int, int]]:
    large = [(4100, 2064), (1000, 1024)] if device.type == "cuda" else []
    return [(129, 72), (64, 144), *large]


def compare_cast(
    x: Tensor,
    recipe: RecipeLike,
    role: str,
    drift: float = 1.0,
    directions: tuple[bool, bool] = (True, True),
) -> None:
    """Cast `x` on both backends. A frozen gain is `drift` times the one that would suit it."""
    chosen, on_cpu = resolve(recipe), x.cpu()
    schemes = (chosen.scheme(role), chosen.columnwise_scheme(role))
    rowwise, columnwise = (
        s if asked else None for s, asked in zip(schemes, directions, strict=True)
    )
    amax = float(on_cpu.float().nan_to_num(0, 0, 0).abs().max()) or 1.0

    def run(backend: Any, matrix: Tensor) -> tuple[Any, Tensor | None]:
        slot, delay, delayed = new_slot(chosen, role, matrix.device), chosen.delay, None
        if slot is not None and delay is not None:
            slot.gain.fill_(min(drift * slot.target / amax, 1e37))
            delayed = Delayed(slot.gain, slot.pending, delay.guard_window * delay.guard)
        counter = new_counter(chosen, role, 12345, matrix.device)
        counter = None if counter is None else counter + 7
        sums = torch.float32 if role == "grad" else None
        with Poisoned():
            cast = backend.cast(matrix, rowwise, columnwise, delayed, counter, sums, None)
        return cast, None if slot is None else slot.pending

    what = f"{chosen.name} {role} {list(x.shape)} {x.dtype}, drift {drift:g},"
    expected, expected_amax = run(reference, on_cpu)
    first_sum = None
    for _ in range(repeats(x.device)):
        got, got_amax = run(backends.resolve("triton", x.device), x)
        same_quantized(f"{what} rowwise", got.rowwise, expected.rowwise)
        same_quantized(f"{what} columnwise", got.columnwise, expected.columnwise)
        same_bits(f"{what} pending amax", got_amax, expected_amax)
        first_sum = got.column_sum if first_sum is None else first_sum
        same_bits(f"{what} column sums, repeated", got.column_sum, first_sum)
    if first_sum is not None:
        wide = on_cpu.double()
        mass, finite = wide.abs().sum(0), expected.column_sum.isfinite()
        same_bits(f"{what} finite column sums", first_sum.isfinite(), finite)
        allowed = len(x) * 2.0**-24 * mass[finite]
        within(f"{what} column sums", first_sum.cpu()[finite], wide.sum(0)[finite], allowed)


def _matrices(device: torch.device) -> Iterator[Tensor]:
    """Rows of very different sizes, a zero row, and in the first matrix inf and NaN."""
    for index, (rows, cols) in enumerate(shapes(device)):
        x = torch.randn(rows, cols) * torch.logspace(-3, 1, rows)[torch.randperm(rows), None]
        x[3] = 0
        if index == 0:
            x[5, 7], x[-1, -1], x[20, 40] = math.inf, math.nan, -math.inf
        yield x.to(device, torch.bfloat16 if index % 2 else torch.float32)


def casts(device: torch.device, recipe: str, role: str) -> None:
    # No history, a fitting gain, one that would clip, and one that would underflow.
    drifts = (0.0, 1.0, 30.0, 1e-3) if resolve(recipe).delay else (1.0,)
    for index, x in enumerate(_matrices(device)):
        for drift in drifts[index % 2 :: 2] or drifts:
            compare_cast(x, recipe, role, drift)
    if device.type == "cuda":
        # Each of these is other machine code, with its own chance of being miscompiled.
        compare_cast(x, recipe, role, directions=(True, False))
        compare_cast(x, recipe, role, directions=(False, True))


def rounding(device: torch.device) -> None:
    """Every code, every midpoint and their fp32 neighbours: where rounding twice would show."""
    backend = backends.resolve("triton", device)
    codes = torch.arange(256, dtype=torch.uint8)[None]
    for element in ("e4m3", "e5m2"):
        grid = decode(codes, element).nan_to_num(0, 0, 0).unique()
        points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, grid[[0, -1]] * 3])
        near = [points.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
        x, scheme = torch.stack([points, *near]), Scheme("tensor", element)

        def cast(on: Any, matrix: Tensor, scheme: Scheme = scheme) -> Any:
            unit = Delayed(matrix.new_ones(1), None, 0.0)
            return on.cast(matrix, scheme, None, unit, None, None, None).rowwise

        same_quantized(element, cast(backend, x.to(device)), cast(reference, x))


def layouts(device: torch.device) -> None:
    """Transposed, sliced, broadcast and misaligned inputs, and offsets past 2^31."""
    x = torch.randn(70, 161).to(device, FLOAT_DTYPES[2])
    far = x.new_empty(2 * 2**30 + 48).as_strided((3, 48), (2**30, 1)).copy_(x[:3, :48])
    for view in (x.t(), x[:64, :128].float().t(), x[::2, 1:], x[:1].expand(33, -1), far):
        compare_cast(view, "delayed", "input")


def scale_layouts(device: torch.device) -> None:
    backend = backends.resolve("triton", device)
    for sizes in ([(128, 16), (300, 144)], [(160, 4), (1, 12)], [(129, 3), (5, 131), (256, 64)]):
        scales = [torch.randint(256, size, dtype=torch.uint8) for size in sizes]
        flats = reference.swizzle(scales)
        with Poisoned():
            swizzled = backend.swizzle([tensor.to(device) for tensor in scales])
            compact = backend.unswizzle([flat.to(device) for flat in flats], sizes)
        for index, size in enumerate(sizes):
            same_bits(f"swizzle {size}", swizzled[index], flats[index])
            same_bits(f"unswizzle {size}", compact[index], scales[index])
    data = torch.randint(256, (130, 208), dtype=torch.uint8).view(E4M3)
    with Poisoned():
        transposed = backend.transpose(data.to(device), 200)
    same_bits("transpose", transposed, reference.transpose(data, 200))


def scale_update(device: torch.device) -> None:
    recipes: list[RecipeLike] = [
        "delayed",
        "nvfp4",
        {"history_length": 1, "margin": 0},
        {"history_length": 600, "amax_rule": "most_recent"},
        {"history_length": 300},
    ]
    slots = [slot for recipe in recipes if (slot := new_slot(resolve(recipe), "grad", _CPU))]
    for slot in slots:
        slot.history.uniform_()
    twins = [
        dataclasses.replace(
            slot, **{name: getattr(slot, name).to(device, copy=True) for name in _STATE}
        )
        for slot in slots
    ]
    for step in range(4):
        for slot, twin in zip(slots, twins, strict=True):
            # Some lanes see nothing.
            twin.pending.copy_(slot.pending.normal_(0.5, 1.0).relu_())
        reference.update(slots)
        backends.resolve("triton", device).update(twins)
        for index, (slot, twin) in enumerate(zip(slots, twins, strict=True)):
            for name in _STATE:
                same_bits(
                    f"step {step} slot {index} {name}", getattr(twin, name), getattr(slot, name)
                )


_STATE = ("gain", "pending", "history")


def producers(device: torch.device) -> None:
    """The fused norms and SwiGLU, forward and backward, against autograd in fp64."""
    backend, scheme = backends.resolve("triton", device), Scheme("tensor")
    for rows, cols in shapes(device)[::2]:
        x, up, grad = torch.randn(3, rows, cols, device=device) + 0.5
        weight, bias = torch.randn(2, cols, device=device)
        wide_x, wide_up, wide_w, wide_b = (
            t.double().requires_grad_() for t in (x, up, weight, bias)
        )
        functional = torch.nn.functional
        layer, rms = backend.row_moments(x, 1e-5, True), backend.row_moments(x, 1e-5, False)
        layer_x, layer_affine = backend.norm_backward(grad, x, *layer, weight)
        rms_x, rms_affine = backend.norm_backward(grad, x, *rms, weight)
        cases = {
            "LayerNorm": (
                Producer("norm", (*layer, weight, bias)),
                functional.layer_norm(wide_x, (cols,), wide_w, wide_b, 1e-5),
                [(layer_x, wide_x), (layer_affine[0], wide_w), (layer_affine[1], wide_b)],
            ),
            "RMSNorm": (
                Producer("norm", (*rms, weight, None)),
                functional.rms_norm(wide_x, (cols,), wide_w, 1e-5),
                [(rms_x, wide_x), (rms_affine[0], wide_w)],
            ),
            "SwiGLU": (
                Producer("swiglu", (up,)),
                functional.silu(wide_x) * wide_up,
                list(zip(backend.swiglu_backward(grad, x, up), (wide_x, wide_up), strict=True)),
            ),
        }
        for name, (producer, exact, gradients) in cases.items():
            for gain in (0.0, 5.0):  # repaired, and accepted
                delayed = Delayed(x.new_full((1,), gain), None, 64.0)
                with Poisoned():
                    cast = backend.cast(x, scheme, scheme, delayed, None, None, producer)
                assert cast.rowwise is not None and cast.columnwise is not None
                # Half a step of E4M3, for normal and subnormal values, and fp32's own error.
                allowed = exact.abs() * (2.0**-4 + 1e-5) + cast.rowwise.scales * 2.0**-10 + 1e-5
                within(f"{name} rowwise", cast.rowwise.dequantize(), exact, allowed)
                transposed = reference.transpose(cast.rowwise.data, cols)
                same_bits(f"{name} columnwise", cast.columnwise.data, transposed)
            for got, leaf in gradients:
                (expected,) = torch.autograd.grad(exact, leaf, grad.double(), retain_graph=True)
                within(f"{name} gradient", got, expected, 1e-5 * float(expected.abs().max()))
