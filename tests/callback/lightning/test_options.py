import codecs
import inspect
import re

import pytest
from lightning.pytorch.plugins import Precision
from omegaconf import OmegaConf
from torch import nn

from fp8train import FP8Callback, Fp8Linear, convert
from fp8train.recipes import MXFP8, DelayedScaling
from tests.callback.lightning.support import Model, data, fit, trainer


def test_takes_every_option_of_convert_with_its_default():
    ours = inspect.signature(FP8Callback).parameters
    for name, option in list(inspect.signature(convert).parameters.items())[1:]:
        assert (ours[name].default, ours[name].kind) == (option.default, option.kind)


def test_converts_all_but_the_head_and_prints_the_report_once(capsys):
    model, callback = Model(), FP8Callback()
    fit(model, callback).validate(model, data(), verbose=False)
    assert callback.report.converted == {"body.0": "delayed", "body.2": "delayed"}
    assert isinstance(model.body[0], Fp8Linear) and type(model.head) is nn.Linear
    assert capsys.readouterr().out == f"{callback.report}\n"


def test_options_reach_the_conversion():
    model = Model()
    model.body.insert(0, nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 16)))
    model.body.extend([nn.Linear(16, 8), nn.Linear(8, 16)])
    callback = FP8Callback(
        "current",
        include="head",
        exclude=iter(["body.1"]),
        overrides={"body.3": "MXFP8"},
        min_features=16,
        backend="reference",
        fuse=True,
        tokens=4096,
    )
    fit(model, callback).validate(model, data(), verbose=False)
    assert callback.report.converted == {
        "body.0.1": "current",
        "body.3": "mxfp8",
        "head": "current",
    }
    assert model.head.backend == "reference"
    assert "norm fused" in str(callback.report) and "4096 tokens" in str(callback.report)


YAML = "recipe:\n  name: Delayed\n  guard_window: 1e3\noverrides:\n  body.2: MXFP8\n"
JSON = '{"recipe": {"name": "delayed", "guard_window": 1e3}, "overrides": {"body.2": "mxfp8"}}'


@pytest.mark.parametrize(
    "source",
    [
        codecs.BOM_UTF8 + YAML.replace("\n", "\r\n").encode(),
        JSON.encode(),
        {"recipe": DelayedScaling(guard_window=1000), "overrides": {"body.2": MXFP8()}},
        OmegaConf.create({"n": 1000, "fp8": OmegaConf.create(YAML.replace("1e3", "${n}"))}).fp8,
    ],
    ids=["yaml", "json", "mapping", "omegaconf"],
)
def test_from_config(source, tmp_path):
    if isinstance(source, bytes):
        (tmp_path / "fp8.cfg").write_bytes(source)
        source = tmp_path / "fp8.cfg"
    fit(model := Model(), FP8Callback.from_config(source))
    assert model.body[0].recipe == DelayedScaling(guard_window=1000)
    assert model.body[2].recipe == MXFP8()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipes": "delayed"}, "unknown config key 'recipes' (did you mean 'recipe'?); choose"),
        ({"recipe": "fp8"}, "unknown recipe 'fp8'; choose from delayed, current"),
        ({"recipe": {"marign": 1}}, "has no field 'marign'"),
        ({"overrides": {"body.0": "int8"}}, "unknown recipe 'int8'"),
        ({"overrides": ["body.0"]}, "overrides must map patterns to recipes"),
        ({"backend": "cuda"}, "unknown backend 'cuda'; choose from auto"),
        ({"exclude": 3}, "exclude takes a glob pattern or a list of them, got 3"),
        ({"include": ["a", None]}, "include takes a glob pattern or a list of them"),
        ({"save_fp8": "no"}, "save_fp8 must be true or false, got 'no'"),
        ({"health_every": True}, "health_every must be an integer of 0 or more, got True"),
        ({"tokens": 0}, "tokens must be an integer of 1 or more, got 0"),
    ],
)
def test_bad_options_fail_at_construction(options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        FP8Callback.from_config(options)


def test_a_pattern_that_matches_nothing_stops_the_fit():
    with pytest.raises(ValueError, match=r"exclude pattern 'decoder\.\*' matches no linear layer"):
        fit(Model(), FP8Callback(exclude="decoder.*"))


class TransformerEnginePrecision(Precision):
    """The real one needs its library."""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "64-true"}, "needs a 16-bit or 32-bit precision, got precision='64-true'"),
        ({"plugins": TransformerEnginePrecision()}, "replaces the linear layers"),
    ],
)
def test_what_cannot_work_is_refused_at_setup(options, message):
    model = Model()
    with pytest.raises(ValueError, match=message):
        trainer(FP8Callback(), **options).fit(model, data())
    assert type(model.body[0]) is nn.Linear


def test_the_trainer_of_transformers_is_told_which_callback_to_use(tmp_path):
    import transformers

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    advice = r"for Lightning's Trainer.*fp8train\.FP8TrainerCallback\(\)"
    with pytest.raises(TypeError, match=advice):
        transformers.Trainer(Model(), arguments, callbacks=[FP8Callback()])
    late = transformers.Trainer(Model(), arguments, train_dataset=data().dataset)
    late.add_callback(FP8Callback())
    with pytest.raises(TypeError, match=advice):
        late.train()
