"""Recipe objects in LightningCLI's configs, and among a module's hyperparameters."""

import copy
import dataclasses
import pickle
import sys

import lightning.pytorch as pl
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from fp8train import FP8Callback, checkpoint
from fp8train.recipes import MXFP8, NVFP4, DelayedScaling, Recipe, RowwiseScaling, resolve
from tests.support import RECIPES

QUICK = {
    "accelerator": "cpu",
    "max_steps": 1,
    "limit_val_batches": 0,
    "enable_checkpointing": False,
}
QUICK |= {"enable_progress_bar": False, "enable_model_summary": False}
CHOSEN = NVFP4(margin=2, high_precision=["grad_weight"])
CONFIG = """
model:
  recipe: {class_path: NVFP4, init_args: {margin: 2, high_precision: [grad_weight]}}
trainer:
  callbacks:
  - class_path: fp8train.FP8Callback
    init_args:
      recipe: {class_path: fp8train.recipes.DelayedScaling, init_args: {margin: 2}}
      overrides:
        layer: {class_path: fp8train.recipes.RowwiseScaling, init_args: {fast_accum: []}}
        "l*": {name: mxfp8}
        "la*": {high_precision: [forward]}
        "*r": fp8train.recipes.MXFP8
"""


class Model(BoringModel):
    def __init__(self, recipe: Recipe):
        super().__init__()
        self.save_hyperparameters()
        self.recipe = recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class Own(DelayedScaling):
    extra: int = 0


def cli(*arguments):
    return LightningCLI(Model, args=list(arguments), run=False, trainer_defaults=QUICK)


def test_class_paths_survive_the_printed_config_the_saved_one_and_a_checkpoint(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["train"])
    (tmp_path / "given.yaml").write_text(CONFIG)
    given = ("-c", "given.yaml", "--trainer.callbacks.recipe.history_length=4")
    with pytest.raises(SystemExit, match="0"):
        cli(*given, "--print_config")
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    first = cli(*given)
    first.trainer.fit(first.model)
    first.trainer.save_checkpoint("model.ckpt")

    for run in (
        first,
        cli("-c", "printed.yaml"),
        cli("-c", f"{first.trainer.log_dir}/config.yaml"),
    ):
        (options,) = (c._options for c in run.trainer.callbacks if isinstance(c, FP8Callback))
        assert run.model.recipe == CHOSEN
        assert options.recipe == DelayedScaling(margin=2, history_length=4)
        assert list(options.overrides.values()) == [
            RowwiseScaling(fast_accum=[]),
            MXFP8(),
            DelayedScaling(high_precision=["forward"]),
            MXFP8(),
        ]
    loaded = Model.load_from_checkpoint("model.ckpt", weights_only=True)
    assert loaded.recipe == resolve(loaded.hparams.recipe) == CHOSEN


def fit(recipe, logger, *savers):
    options = QUICK | {"enable_checkpointing": bool(savers)}
    trainer = pl.Trainer(logger=logger, callbacks=[FP8Callback(recipe), *savers], **options)
    trainer.fit(Model(recipe))
    return trainer


@pytest.mark.parametrize("logger", [pl.loggers.CSVLogger, pl.loggers.TensorBoardLogger])
def test_a_recipe_is_logged_and_comes_back_from_the_yaml_and_the_checkpoint(logger):
    trainer = fit(CHOSEN, logger("logs"))
    trainer.save_checkpoint("model.ckpt")
    assert Model.load_from_checkpoint("model.ckpt", weights_only=True).recipe == CHOSEN
    file = f"{trainer.log_dir}/hparams.yaml"
    with open(file) as text:
        assert yaml.safe_load(text) == {"recipe": CHOSEN.to_dict()}
    assert resolve(Model.load_from_checkpoint("model.ckpt", hparams_file=file).recipe) == CHOSEN


@pytest.mark.parametrize("recipe", [*map(resolve, RECIPES), Own(extra=3)])
def test_every_recipe_survives_hparams_yaml_even_nested(recipe):
    pl.core.saving.save_hparams_to_yaml("./h.yaml", {"one": recipe, "more": {"a": [recipe]}})
    loaded = pl.core.saving.load_hparams_from_yaml("h.yaml")
    assert resolve(loaded["one"]) == resolve(loaded["more"]["a"][0]) == recipe


def test_a_function_is_logged_by_name_and_never_read_as_another_rule():
    trainer = fit(DelayedScaling(amax_rule=torch.sum), pl.loggers.CSVLogger("logs"))
    with pytest.raises(ValueError, match=r"amax_rule must be .* got '.*sum'"):
        resolve(pl.core.saving.load_hparams_from_yaml(f"{trainer.log_dir}/hparams.yaml")["recipe"])


def test_a_recipe_survives_a_checkpoint_without_pickle():
    fit(CHOSEN, False, saver := checkpoint.SafetensorsCheckpoint("run"))
    assert checkpoint.load_from_checkpoint(Model, saver.best_model_path).recipe == CHOSEN
    with pytest.raises(TypeError, match=r"\['recipe'\]\['amax_rule'\] is a .* without pickle"):
        fit(DelayedScaling(amax_rule=torch.sum), False, checkpoint.SafetensorsCheckpoint("other"))


def test_a_recipe_stays_frozen_and_a_file_cannot_make_an_invalid_one():
    for field, value in (("margin", 2), ("margin", True), ("other", 1)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(Own(), field, value)
    undecorated = type("Undecorated", (Own,), {})()
    undecorated.note = "not a field"
    assert undecorated.note == "not a field"
    with pytest.raises(ValueError, match="formats must be"):
        pickle.loads(pickle.dumps(DelayedScaling()).replace(b"hybrid", b"hybrit"))


def test_a_copy_does_not_run_a_subclasss_post_init_again():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Longer(DelayedScaling):
        times: dataclasses.InitVar[int] = 2

        def __post_init__(self, times):
            super().__post_init__()
            object.__setattr__(self, "history_length", times * self.history_length)

    assert copy.deepcopy(Longer(history_length=5, times=3)).history_length == 15
