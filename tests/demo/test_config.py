import re
from pathlib import Path

import pytest
import torch

from fp8train.demo import config
from fp8train.demo.model import ByteModel
from fp8train.recipes import NVFP4, DelayedScaling, resolve

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(tmp_path):
    def from_text(text, *overrides):
        (path := tmp_path / "run.yaml").write_text(text, encoding="utf-8")
        return config.load(str(path), overrides)

    return from_text


def test_the_command_line_overrides_the_file_which_overrides_the_defaults(load):
    loaded = load("steps: '1e3'\nlr: 1\nmodel:\n  depth: 3\n  heads: 2", "lr=1e-3", "model.heads=8")
    assert loaded.model == config.ModelConfig(depth=3, heads=8)
    assert (loaded.steps, type(loaded.steps), loaded.lr, loaded.seed) == (1000, int, 0.001, 0)


@pytest.fixture(params=["argument", "yaml", "dotted", "flow"])
def typed(request, load):
    """Loads one setting, typed in each of the places where it can be."""

    def from_setting(key, text):
        section, dot, name = key.rpartition(".")
        if request.param == "argument":
            return load("", f"{key}={text}")
        if request.param == "dotted":
            return load(f"{key}: {text}")
        if request.param == "yaml":
            return load(f"{section}:\n  {name}: {text}" if dot else f"{key}: {text}")
        inner = f'{{"{name}": {text}}}'  # JSON, wherever the number is one that JSON has
        return load(f'{{"{section}": {inner}}}' if dot else inner)

    return from_setting


@pytest.mark.parametrize(
    "text", ["1000", "+1000", "1e3", "1E+3", "1.000e3", "1_000", "1000.0", "1000.000", '"01000"']
)
def test_a_count_is_read_as_meant(typed, text):
    assert typed("steps", text).steps == typed("model.context", text).model.context == 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0100", "YAML would read 0100 for .* in base 8"),
        ("1:30", "YAML would read 1:30 for .* in base 8 or 60"),
        ("10.000", "10.000 is ambiguous for .*; write 10 or 10000"),
        ('"10.000"', "10.000 is ambiguous"),
        ('"${oc.env:TYPED}"', "10.000 is ambiguous"),
        ('"${oc.env:UNSET_VARIABLE,10.000}"', "10.000 is ambiguous"),
        ("1.024", "must be a whole number"),
        ("1.000.000", "must be a whole number"),
        ("1,000", "must be a whole number|unknown config key"),
        ("1 000", "must be a whole number"),
        ("10k", "must be a whole number"),
    ],
)
@pytest.mark.parametrize("key", ["steps", "model.context"])
def test_a_count_in_doubt_is_refused(typed, key, text, message, monkeypatch):
    monkeypatch.setenv("TYPED", "10.000")
    with pytest.raises(ValueError, match=message):
        typed(key, text)


def test_fractions_and_recipe_fields_are_read_as_meant_or_refused(typed):
    assert typed("lr", "1.000").lr == 1 and typed("lr", "0.001").lr == 0.001
    assert typed("recipe.guard_window", "10.000").recipe["guard_window"] == 10
    assert typed("seed", "007").seed == 7 and typed("seed", "089").seed == 89
    for key in ("lr", "recipe.guard_window", "recipe.history_length"):
        with pytest.raises(ValueError, match="would read 0100"):
            typed(key, "0100")
    with pytest.raises(ValueError, match="history_length must be an integer"):
        typed("recipe.history_length", "1.000")


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("recipe: NVFP4", [], NVFP4()),
        ("", ["recipe.margin=2"], DelayedScaling(margin=2)),
        ("recipe: nvfp4", ["recipe.hadamard=false"], NVFP4(hadamard=False)),
        ("recipe: {name: nvfp4, margin: 2}", ["recipe.guard=off"], NVFP4(margin=2, guard=False)),
        ("recipe: {formats: e4m3}", ["recipe.margin=2", "recipe=nvfp4"], NVFP4(margin=2)),
        ("recipe: {formats: e4m3}", ["recipe=None"], None),
    ],
)
def test_recipes(load, text, overrides, expected):
    recipe = load(text, *overrides).recipe
    assert (recipe and resolve(recipe)) == expected


def test_paths_and_patterns_are_taken_as_typed(load):
    words = ["out=1e3", "data.path=a: [b] ${c}", "exclude=*.o_proj", "overrides.*.0.mlp=mxfp8"]
    loaded = load("overrides: {'*.qkv': current}", *words, "include=[*.lm_head, '*.a']")
    assert (loaded.out, loaded.data.path, loaded.exclude) == ("1e3", "a: [b] ${c}", "*.o_proj")
    assert loaded.overrides == {"*.qkv": "current", "*.0.mlp": "mxfp8"}
    assert loaded.include == ["*.lm_head", "*.a"]
    assert load(loaded.to_yaml()) == loaded
    loaded = load("", "out=0100", "data.path=1:30", r"include=['\${a}', '10.000']")
    assert (loaded.out, loaded.data.path, loaded.include) == ("0100", "1:30", ["${a}", "10.000"])
    assert load(loaded.to_yaml()) == loaded


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("step=3", "unknown config key 'step' (did you mean 'steps'?); choose from recipe, back"),
        ("model.layers=3", "unknown config key 'model.layers'; choose from model.width, model."),
        ("model=3", "'model' must be a section with the keys model.width"),
        ("steps=0", "'steps' must be a whole number from 1 to"),
        ("steps=2.5", "'steps' must be a whole number"),
        ("steps=true", "'steps' must be a whole number"),
        ("steps=" + "9" * 400, "'steps' must be a whole number"),
        ("steps=[1", "cannot read steps=[1 as YAML"),
        ("lr=0,001", "'lr' must be a number above 0, got '0,001'"),
        ("lr=.nan", "'lr' must be a number above 0"),
        ("fuse=2", "'fuse' must be true or false, got 2"),
        ("out=", "'out' must be a path"),
        ("backend=cuda", "'backend' must be one of auto, reference, triton, cublas, got 'cuda'"),
        ("strategy=fsdp", "'strategy' must be one of auto, ddp, fsdp2"),
        ("recipe=fp4", "unknown recipe 'fp4'; choose from delayed, current, rowwise, blockwise, "),
        ("recipe=", "unknown recipe None"),
        ("recipe.marign=1", "recipe 'delayed' has no field 'marign'; choose from"),
        ("recipe={name: none, margin: 1}", "recipe 'none' is the baseline and has no field"),
        ("model.heads=3", "model.width must be a multiple of 2 * model.heads = 6, got 128"),
        ("devices=3", "multiple of devices * nodes = 3, got 16"),
        ("resume=true", "resume=true needs out="),
    ],
)
def test_bad_settings(override, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        config.load(None, [override])


def test_the_gpu_config_is_the_size_that_it_says():
    loaded = config.load(str(ROOT / "configs" / "gpu.yaml"))
    shape = loaded.model
    with torch.device("meta"):
        model = ByteModel(shape.width, shape.depth, shape.heads, shape.hidden)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e9, 1) == 0.8
    assert loaded.batch_size * shape.context == 16_384


def test_the_manual_lists_every_key():
    page = (ROOT / "docs" / "train.md").read_text(encoding="utf-8")
    keys = [key for key in vars(config.Config()) if key not in ("model", "data")]
    keys += [f"model.{key}" for key in vars(config.ModelConfig())] + ["data.path"]
    assert [key for key in keys if f"`{key}`" not in page] == []
