"""The grouped GEMMs beside our dense ones, and the grouped casts beside a copy."""

import functools
from typing import Any

import torch
from torch import Tensor

from fp8train.bench.gemms import dense_operands, own_backend, teraflops
from fp8train.bench.kernels import cast_beside_copy
from fp8train.bench.mixtures import Mixture, route
from fp8train.bench.timing import Row, baseline, compare
from fp8train.formats.grouped import Groups
from fp8train.kernels import routing
from fp8train.kernels.interface import Epilogue, GroupedEpilogue, Producer
from fp8train.modules.grouped_operands import activation
from fp8train.recipes import Recipe, resolve
from fp8train.recipes.base import GEMMS
from fp8train.scaling import stepping
from fp8train.scaling.grouped_caster import GroupedCaster, groups_of


def gemms(device_name: str, mixture: Mixture, recipe_name: str) -> list[Row]:
    device, recipe = torch.device(device_name), resolve(recipe_name)
    groups = routing.from_ids(route(mixture, device)[0], mixture.experts).groups
    rows = mixture.tokens * mixture.choices
    return [row for sizes in mixture.projections for row in _gemms(recipe, groups, rows, *sizes)]


def _gemms(recipe: Recipe, groups: Groups, rows: int, inputs: int, outputs: int) -> list[Row]:
    """One projection's three. `rows` are those without padding, and only they count as work."""
    device, number = groups.starts.device, groups.number
    dtype, ours = baseline(device)[1], own_backend(device)
    random = functools.partial(torch.randn, device=device, dtype=dtype)
    caster = functools.partial(GroupedCaster, recipe, backend="auto", device=device, stream=0)
    both: dict[str, Any] = {"rowwise": True, "columnwise": True, "training": False}
    x, x_t, _ = caster("input", number=number).cast_rows(random(rows, inputs), groups, **both)
    g, g_t, _ = caster("grad", number=number).cast_rows(random(rows, outputs), groups, **both)
    w, w_t, _ = caster("weight", number=number).cast_weights(
        random(number, outputs, inputs), **both
    )
    # The dense weight gradient has as many outputs as the grouped one, over an average group.
    products: tuple[Any, ...] = (
        (ours.grouped_matmul, x, w, GroupedEpilogue(outputs, None, dtype), (rows, inputs, outputs)),
        (
            ours.grouped_matmul,
            g,
            w_t,
            GroupedEpilogue(inputs, None, dtype),
            (rows, outputs, inputs),
        ),
        (ours.grouped_outer, g_t, x_t, dtype, (number * outputs, rows // number, inputs)),
    )
    results = []
    for gemm, (multiply, a, b, last, shape) in zip(GEMMS, products, strict=True):
        interval, dense = (
            recipe.promotion_interval(gemm),
            dense_operands(device, recipe, gemm, shape),
        )
        contenders = {
            "ours": functools.partial(multiply, a, b, interval, last),
            "dense": functools.partial(
                ours.matmul, *dense[2:], interval, Epilogue(out_dtype=dtype)
            ),
        }
        seconds = compare(contenders, device, graphed=True)
        note = f"{teraflops(shape, seconds['ours'])}; {number} groups"
        case = f"grouped GEMM {recipe.name} {gemm}"
        results.append({"case": case, "shape": shape, "seconds": seconds, "note": note})
    return results


def casts(device_name: str, mixture: Mixture, recipe_name: str) -> list[Row]:
    """Each kind of cast that a block of experts makes."""
    device, recipe = torch.device(device_name), resolve(recipe_name)
    tokens, experts, choices, hidden, width = mixture
    ids, weights = route(mixture, device)
    pairs = routing.from_ids(ids, experts)
    by_token, padded = routing.by_token(pairs, tokens, choices), routing.in_place(pairs)
    random = functools.partial(torch.randn, device=device, dtype=baseline(device)[1])
    x, h = random(tokens, hidden), random(padded.groups.rows, 2 * width)
    stack = random(experts, 2 * width, hidden, dtype=torch.float32)
    weighted = activation(h, True, routing.spread(weights, pairs))
    cast = functools.partial(_cast, recipe)
    return [
        cast("input", "input", by_token.groups, x),
        cast("SwiGLU", "input", padded.groups, *activation(h, True, None), columnwise=False),
        cast("SwiGLU transposed", "input", padded.groups, *weighted, rowwise=False),
        cast("grad", "grad", padded.groups, h),
        cast("fp32 weight", "weight", groups_of(stack), stack.flatten(0, 1)),
    ]


def _cast(
    recipe: Recipe,
    name: str,
    role: str,
    groups: Groups,
    x: Tensor,
    producer: Producer | None = None,
    rowwise: bool = True,
    columnwise: bool = True,
) -> Row:
    caster = GroupedCaster(recipe, role, "auto", x.device, 0, groups.number)
    call = functools.partial(
        caster.cast_rows, x, groups, rowwise, columnwise, True, producer=producer
    )
    call()  # a history that suits the tensor keeps the guard quiet
    stepping.advance([caster])
    live = int((groups.sources >= 0).sum())  # padding is not read
    read = [one[:live] for one in (x, *(producer.tensors if producer else ())) if one is not None]
    case, timed = f"grouped cast {recipe.name} {name}", functools.partial(call, record=False)
    return cast_beside_copy(case, timed, read, recipe, role)
