import dataclasses
import json

import pytest

from fp8train.recipes import NVFP4, CurrentScaling, DelayedScaling, resolve
from tests.support import RECIPES


@pytest.mark.parametrize("name", RECIPES)
def test_names_ignore_case_and_fields_survive_json(name):
    recipe = resolve(f" {name.upper()} ")
    assert recipe.name == name
    assert resolve(json.loads(json.dumps(recipe.to_dict()))) == recipe


def test_recipes_are_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        DelayedScaling().margin = 2
    with pytest.raises(TypeError):
        DelayedScaling(1)


def test_formats():
    assert CurrentScaling().scheme("grad").element == "e5m2"
    assert CurrentScaling().scheme("input").element == "e4m3"
    assert CurrentScaling(formats="E4M3").scheme("grad").element == "e4m3"


def test_only_the_forward_gemm_accumulates_fast_by_default():
    gemms = ("forward", "grad_input", "grad_weight")
    assert [DelayedScaling().accumulates_fast(gemm) for gemm in gemms] == [True, False, False]
    assert not any(resolve("blockwise").accumulates_fast(gemm) for gemm in gemms)
    assert [DelayedScaling().promotion_interval(gemm) for gemm in gemms] == [0, 1024, 1024]
    assert {resolve("blockwise").promotion_interval(gemm) for gemm in gemms} == {128}
    chosen = resolve({"name": "rowwise", "promote_every": 256, "fast_accum": "grad_input"})
    assert [chosen.promotion_interval(gemm) for gemm in gemms] == [256, 0, 256]


def test_each_part_of_nvfp4_is_switchable():
    def parts(recipe):
        return (
            recipe.scheme("weight").block_rows == 16,
            recipe.scheme("grad").stochastic,
            recipe.columnwise_scheme("input").hadamard
            and recipe.columnwise_scheme("grad").hadamard,
            recipe.delay is not None,
        )

    assert parts(NVFP4()) == (True,) * 4
    off = [
        NVFP4(square_weight_blocks=False),
        NVFP4(stochastic_rounding=False),
        NVFP4(hadamard=False),
        NVFP4(global_scaling="current"),
    ]
    for index, recipe in enumerate(off):
        assert parts(recipe) == tuple(part != index for part in range(4))
    assert not NVFP4().columnwise_scheme("weight").hadamard


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("delayd", "unknown recipe 'delayd'; choose from delayed, current, rowwise"),
        (None, "unknown recipe None"),
        (DelayedScaling, r"write DelayedScaling\(\)"),
        ({"name": "current", "margin": 1}, "'current' has no field 'margin'; choose from"),
        ({"class_path": "torch.nn.Linear"}, "no imported recipe class; fp8train.recipes has Del"),
        ({"class_path": "fp8train.recipes.Recipe"}, "no imported recipe class"),
        ({"class_path": "NVFP4", "margin": 2}, "go in the mapping init_args, got {'margin': 2}"),
        ({"class_path": "NVFP4", "init_args": 2}, "go in the mapping init_args, got 2"),
        ({"class_path": "MXFP8", "init_args": {"margin": 2}}, "'mxfp8' has no field 'margin'"),
        ({"margin": -1}, "margin must be an integer from 0 to 16, got -1"),
        ({"margin": True}, "margin must be an integer"),
        ({"history_length": 0}, "history_length must be an integer of 1 or more"),
        ({"amax_rule": "mean"}, "'max' or 'most_recent' or a function, got 'mean'"),
        ({"guard": "no"}, "guard must be true or false, got 'no'"),
        ({"margin": 4}, "guard_window must be a finite number above 16"),
        ({"formats": "e5m2"}, "formats must be 'hybrid' or 'e4m3'"),
        ({"high_precision": ["wgrad"]}, "out of forward, grad_input, grad_weight"),
        *(
            ({"promote_every": value}, "promote_every must be a positive multiple of 128")
            for value in (0, -128, 1000, 1024.0, "1024", True, None)
        ),
        ({"fast_accum": True}, "fast_accum must be a list of GEMMs"),
        ({"recompute_weight": 1}, "recompute_weight must be true, false or None"),
    ],
)
def test_bad_recipes_are_named(recipe, message):
    with pytest.raises((TypeError, ValueError), match=message):
        resolve(recipe)
