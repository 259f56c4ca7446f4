"""The list of checks that `fp8train doctor` runs."""

import functools
from collections.abc import Callable

import torch

from fp8train.doctor import (
    cast_checks,
    gemm_checks,
    grouped_cast_checks,
    grouped_gemm_checks,
    layer_checks,
    optimizer_checks,
)
from fp8train.doctor.grouped_layers import Counted, TopTwo
from fp8train.recipes.names import RECIPES

# A check raises if a result is wrong, and returns a reason if it does not apply to the device.
Check = Callable[[torch.device], str | None]


def _all_checks() -> dict[str, Check]:
    """What the default recipe needs comes first, in case time runs out."""
    bind = functools.partial
    checks: dict[str, Check] = {"rounding": cast_checks.rounding}

    def add_recipe(name: str) -> None:
        # Only NVFP4 quantizes an input differently from both of the others.
        for role in ("weight", "grad", *["input"] * (name == "nvfp4")):
            checks[f"cast {name} {role}"] = bind(cast_checks.casts, recipe=name, role=role)
        checks[f"layer {name}"] = bind(layer_checks.tracks_reference, recipe=name)
        checks[f"CUDA graph {name}"] = bind(layer_checks.cuda_graph, recipe=name)

    default, *others = RECIPES
    gemms = [(f"GEMM {pair}", bind(gemm_checks.gemm, pair=pair)) for pair in gemm_checks.PAIRS]
    checks.update(gemms[:2])
    add_recipe(default)
    checks |= {
        "self-check": layer_checks.self_check,
        "GEMM promotion": gemm_checks.promotion,
        "scale update": cast_checks.scale_update,
        "norms and SwiGLU": cast_checks.producers,
        "cast layouts": cast_checks.layouts,
        **dict(gemms[2:]),
    }
    for kind in optimizer_checks.KINDS:
        checks[f"AdamW {kind}"] = bind(optimizer_checks.adamw, kind=kind)
    checks["CUDA graph AdamW"] = optimizer_checks.cuda_graph
    for name in others:
        add_recipe(name)
    checks |= {
        "GEMM specialized": gemm_checks.specialized,
        "GEMM epilogues": gemm_checks.epilogues,
        "swizzle and transpose": cast_checks.scale_layouts,
    }
    for name in RECIPES:
        checks[f"grouped cast {name}"] = bind(grouped_cast_checks.casts, recipe=name)
    checks["grouped SwiGLU"] = grouped_cast_checks.swiglu
    checks["grouped sums and gradients"] = grouped_cast_checks.gradients
    for pair in gemm_checks.PAIRS:
        checks[f"grouped GEMM {pair}"] = bind(grouped_gemm_checks.grouped_gemm, pair=pair)
    checks["grouped GEMM places"] = grouped_gemm_checks.places
    for name in RECIPES:
        checks[f"grouped layer {name}"] = bind(
            layer_checks.tracks_reference, recipe=name, kind=Counted
        )
        checks[f"CUDA graph grouped {name}"] = bind(
            layer_checks.cuda_graph, recipe=name, kind=Counted
        )
    checks["CUDA graph experts"] = bind(layer_checks.cuda_graph, recipe=default, kind=TopTwo)
    for pair in gemm_checks.PAIRS:
        checks[f"cublas {pair}"] = bind(gemm_checks.gemm, pair=pair, backend="cublas")
    return checks


CHECKS = _all_checks()


def run_check(name: str, device: str) -> str | None:
    torch.manual_seed(0)
    return CHECKS[name](torch.device(device))
