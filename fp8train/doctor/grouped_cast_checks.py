"""The Triton grouped casts against the reference, bit for bit; and the sums that go with them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8train.doctor.cast_checks import repeats
from fp8train.formats.grouped import Groups, gather_rows
from fp8train.kernels import backends, reference, routing
from fp8train.kernels.compare import Mismatch, Poisoned, same_bits, same_quantized, within
from fp8train.kernels.interface import Delayed, GroupedCast, Producer
from fp8train.kernels.self_check import copy_to
from fp8train.recipes import RecipeLike, resolve
from fp8train.scaling.slots import new_counter

_CPU = torch.device("cpu")


def _sizes(device: torch.device) -> list[tuple[list[int], int]]:
    """The rows of each group, and the columns."""
    large = [([0, 1500, 128, 1, 700, 0, 2100, 0], 2064), ([9, 0, 40] * 50, 1024)]
    return [([130, 0, 37], 72), *(large if device.type == "cuda" else [])]


def shuffled_rows(counts: Sequence[int], cols: int, unused: int = 3) -> tuple[Tensor, Groups]:
    """Rows of very different sizes, in no order. Those that no group takes are NaN."""
    ids = torch.repeat_interleave(torch.tensor([*counts, unused]))
    ids = ids[torch.randperm(len(ids))]
    x = torch.randn(len(ids), cols) * 10 ** (2 * torch.rand(len(ids), 1) - ids[:, None] % 3)
    x[ids == len(counts)] = math.nan
    return x, routing.from_ids(ids, len(counts)).groups


def exact_gates(x: Tensor) -> Tensor:
    """Gates whose sigmoid is 0 or 1 on every backend, where `x` is finite."""
    gates = torch.where(x > -x.abs().nanmedian(), 32 + x.abs().clamp(max=32), -128)
    return torch.where(x.isfinite(), gates, x)


def cast_arguments(
    x: Tensor,
    groups: Groups,
    recipe: RecipeLike,
    role: str,
    drifts: Sequence[float] = (1.0,),
    directions: tuple[bool, bool] = (True, True),
    producer: Producer | None = None,
) -> tuple:
    """The groups' frozen gains are `drifts`, in turn, times those that would suit them."""
    chosen = resolve(recipe)
    schemes = (chosen.scheme(role), chosen.columnwise_scheme(role))
    wanted = [scheme if asked else None for scheme, asked in zip(schemes, directions, strict=True)]
    counter, delay, delayed = new_counter(chosen, role, 12345, _CPU), chosen.delay, None
    if delay is not None:
        # As in a module's state, the gains are neither aligned nor contiguous.
        gain = torch.zeros(1 + schemes[1].hadamard, groups.number + 3)[:, 1:-2]
        measuring = Delayed(gain, None, 0.0)
        amax = reference.grouped_cast(x, groups, *schemes, measuring, counter, producer).amax
        assert amax is not None
        drift = torch.tensor(drifts).repeat(groups.number)[: groups.number]
        gain.copy_((drift * schemes[0].largest / 2 / amax.where(amax > 0, 3.0)).clamp(max=1e37))
        delayed = Delayed(gain, None, delay.guard_window * delay.guard)
    return x, groups, *wanted, delayed, counter, producer


def _on_triton(arguments: tuple, device: torch.device) -> GroupedCast:
    moved = copy_to(arguments, device)
    with Poisoned():
        return backends.resolve("triton", device).grouped_cast(*moved)


def compare_grouped_cast(arguments: tuple, device: torch.device) -> None:
    x, groups, rowwise, columnwise = arguments[:4]
    what = f"{(rowwise or columnwise).key} {list(x.shape)} {x.dtype} in {groups.number} groups,"
    expected = reference.grouped_cast(*arguments)
    for _ in range(repeats(device)):
        got = _on_triton(arguments, device)
        same_bits(f"{what} amax", got.amax, expected.amax)
        same_quantized(f"{what} rowwise", got.rowwise, expected.rowwise)
        same_quantized(f"{what} columnwise", got.columnwise, expected.columnwise)


def casts(device: torch.device, recipe: str) -> None:
    """Weights as they are, and gradients through a producer."""
    for counts, cols in _sizes(device):
        x, groups = shuffled_rows(counts, cols)
        first, last = groups.sources[groups.sources >= 0][[0, -1]]
        x[first, 7], x[last, -1] = math.inf, math.nan
        # A gain that fits, no history, one that would clip, and one that would underflow.
        drifts = (1.0, 0.0, 30.0, 1e-3)
        compare_grouped_cast(cast_arguments(x, groups, recipe, "weight", drifts), device)
        gate, up = torch.cat([exact_gates(x), x.flip(1)], dim=1).bfloat16().chunk(2, dim=1)
        producer = Producer("expert", (up, torch.randn(len(x))))
        arguments = cast_arguments(
            gate, groups, recipe, "grad", drifts[::-1][1:], producer=producer
        )
        compare_grouped_cast(arguments, device)
        if device.type == "cuda":
            # Each of these is other machine code, with its own chance of being miscompiled.
            for directions in ((True, True), (True, False), (False, True)):
                arguments = cast_arguments(up, groups, recipe, "input", drifts, directions)
                compare_grouped_cast(arguments, device)


def swiglu(device: torch.device) -> None:
    """Gates of any size, in both ways of loading a tile. An exponential may move a rare code."""
    x, groups = shuffled_rows([100], 2 * 48)
    gate, up = x.chunk(2, dim=1)
    for recipe in ("current", "mxfp8"):
        producer = Producer("expert", (up, torch.randn(len(x))))
        arguments = cast_arguments(gate, groups, recipe, "input", producer=producer)
        results = _on_triton(arguments, device)[:2], reference.grouped_cast(*arguments)[:2]
        for got, expected in zip(*results, strict=True):
            assert got is not None and expected is not None
            values = expected.dequantize()
            close = (got.dequantize().cpu() - values).abs() <= 1e-5 * values.abs()
            if (moved := int((~close).sum())) > 2:
                raise Mismatch(f"{recipe} SwiGLU: {moved} of {values.numel()} elements differ")


def compare_sums(x: Tensor, groups: Groups, factors: Tensor | None, device: torch.device) -> None:
    """Against fp64, within the bound of any order of summing; and alike each time."""
    terms = gather_rows(x.double(), groups.sources)
    terms = terms if factors is None else terms * factors[:, None]
    parts = terms.tensor_split(groups.starts.tolist())[1:-1]
    expected = torch.stack([part.sum(0) for part in parts])
    allowed = torch.stack([len(part) * 2.0**-24 * part.abs().sum(0) for part in parts])
    backend = backends.resolve("triton", device)
    x, groups, factors = copy_to((x, groups, factors), device)
    with Poisoned():
        got = backend.sum_groups(x, groups, factors, torch.float32)
        rounded = backend.sum_groups(x, groups, factors, torch.bfloat16)
    within("sums of groups", got, expected, allowed.nan_to_num(0, 0))
    same_bits("sums of groups, repeated in bf16", rounded, got.bfloat16())


def compare_backward(
    grad: Tensor, x: Tensor, gated: bool, factors: Tensor | None, device: torch.device
) -> None:
    """Against autograd in fp64."""
    wide = x.double().requires_grad_()
    weights = (torch.ones(len(x)) if factors is None else factors).double().requires_grad_()
    gate, up = wide.chunk(2, dim=1) if gated else (wide, None)
    produced = gate if up is None else torch.nn.functional.silu(gate) * up
    expected = torch.autograd.grad(produced * weights[:, None], (wide, weights), grad.double())
    moved = copy_to((grad, x, gated, factors), device)
    with Poisoned():
        results = backends.resolve("triton", device).expert_backward(*moved)
    for name, got, exact in zip(("x", "factors"), results, expected, strict=True):
        allowed = exact.abs() * torch.finfo(got.dtype).eps + 1e-5 * exact.abs().max()
        within(f"expert gradient for {name}", got, exact, allowed)


def gradients(device: torch.device) -> None:
    for counts, cols in _sizes(device):
        x, groups = shuffled_rows(counts, cols)
        compare_sums(x, groups, None, device)
        compare_sums(x.bfloat16(), groups, torch.randn(groups.rows), device)
        grad, x = torch.randn(counts[2], 4 * cols), torch.randn(counts[2], 8 * cols)
        compare_backward(grad.bfloat16(), x.bfloat16(), True, torch.randn(len(x)), device)
        compare_backward(grad, x[:, ::2], False, None, device)
