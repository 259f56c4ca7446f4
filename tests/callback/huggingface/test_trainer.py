"""`FP8TrainerCallback` in one process: training, checkpoints, resuming and health."""

import json
import pickle
import shutil
import subprocess
import sys
import types

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from transformers import TrainerCallback

import fp8train
from fp8train import Fp8Linear, FP8TrainerCallback, checkpoint, fp8_state_dict
from fp8train.cli import main
from fp8train.health.report.runs import load_runs
from tests.callback.huggingface.support import (
    DOWN,
    FP8_FILE,
    assert_same_run,
    llama,
    steps_in_history,
    trained,
    trainer_for,
)
from tests.support import assert_same_state


class Record(TrainerCallback):
    def __init__(self):
        self.scales, self.logs = {}, []

    def on_step_end(self, args, state, control, model, **_):
        self.scales[state.global_step] = fp8_state_dict(model)

    def on_log(self, args, state, control, logs, **_):
        self.logs.append((state.global_step, dict(logs)))


def test_it_trains_as_a_model_that_was_converted_by_hand(tmp_path, capsys):
    callback = FP8TrainerCallback.from_config({"exclude": "*.o_proj"})
    ours = trained(tmp_path / "ours", callback)
    assert capsys.readouterr().out.count(str(callback.report)) == 1
    fp8train.convert(model := llama(), exclude="*.o_proj")
    assert_same_run(ours, trained(tmp_path / "by_hand", [], model))
    assert steps_in_history(ours.model) == 4
    checkpoint.save(model, tmp_path / "expected.safetensors")
    written = tmp_path / "ours/checkpoint-4" / FP8_FILE
    assert written.read_bytes() == (tmp_path / "expected.safetensors").read_bytes()
    assert vars(pickle.loads(pickle.dumps(callback))._options) == vars(callback._options)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("delayed", {}),
        ("nvfp4", {"gradient_accumulation_steps": 2}),
        ("delayed", {"gradient_checkpointing": True, "bf16": True}),
        ("delayed", {"fp16": True, "eval_strategy": "steps", "eval_steps": 1}),
        ("delayed", {"extra": {"model_init": lambda: llama()}}),
        pytest.param("delayed", {"torch_compile_backend": "eager"}, marks=pytest.mark.slow),
    ],
    ids=["plain", "accumulation", "checkpointing", "fp16", "model_init", "compile"],
)
def test_a_checkpoint_resumes_exactly_from_anywhere(recipe, changes, tmp_path):
    whole = trained(tmp_path / "run", FP8TrainerCallback(recipe), **changes)
    assert isinstance(whole.model.get_submodule(DOWN), Fp8Linear)
    moved = shutil.move(tmp_path / "run/checkpoint-2", tmp_path / "renamed")
    # A checkpoint of the same step in the output directory must not be taken for it.
    shutil.move(tmp_path / "run/checkpoint-4", tmp_path / "run/checkpoint-2")
    resumed = trained(tmp_path / "run", FP8TrainerCallback(recipe), resume=moved, **changes)
    assert_same_run(resumed, whole)


def test_a_run_that_failed_resumes_from_its_only_checkpoint(tmp_path):
    class Fail(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise KeyboardInterrupt

    whole = trained(tmp_path / "whole")
    callbacks = [FP8TrainerCallback(health_every=1), Fail()]
    trainer = trainer_for(tmp_path / "run", callbacks, save_steps=1, save_total_limit=1)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert [file.parts[-3] for file in tmp_path.glob(f"run/*/{FP8_FILE}")] == ["checkpoint-2"]
    trainer.remove_callback(Fail)
    trainer.train(resume_from_checkpoint=True)
    assert_same_run(trainer, whole)


def test_restoring_callbacks_restores_the_options_too(tmp_path):
    options = {"recipe": {"name": "delayed", "margin": 3}, "overrides": {DOWN: "rowwise"}}
    whole = trained(tmp_path, FP8TrainerCallback(**options))
    flag = {"restore_callback_states_from_checkpoint": True}
    assert_same_run(trained(tmp_path, resume=tmp_path / "checkpoint-2", **flag), whole)


def test_a_subclass_takes_over_the_state(tmp_path):
    class Own(FP8TrainerCallback):
        pass

    whole = trained(tmp_path / "a", max_steps=6)
    trained(tmp_path / "b", Own(), resume=tmp_path / "a/checkpoint-2", max_steps=6)
    assert_same_run(trained(tmp_path / "c", resume=tmp_path / "b/checkpoint-4", max_steps=6), whole)


def test_resuming_with_another_recipe_says_what_is_dropped(tmp_path):
    trained(tmp_path, max_steps=2)
    with pytest.warns(UserWarning, match=r"from delayed to rowwise\. Dropped: 3 amax histories"):
        model = trained(
            tmp_path, FP8TrainerCallback(overrides={"*.o_proj": "rowwise"}), resume=True
        ).model
    assert steps_in_history(model) == 4


def test_a_checkpoint_from_high_precision_starts_the_scales_afresh(tmp_path, capsys):
    trained(tmp_path / "plain", [], max_steps=2)
    trainer = trained(tmp_path / "run")
    trainer.train(resume_from_checkpoint=str(tmp_path / "plain/checkpoint-2"))
    assert "no FP8 state, so scales start afresh" in capsys.readouterr().out
    assert steps_in_history(trainer.model) == 2


def test_damaged_state_is_refused(tmp_path):
    trained(tmp_path, max_steps=2)
    file = tmp_path / "checkpoint-2/trainer_state.json"
    state = json.loads(file.read_text())
    entry = state["stateful_callbacks"]["FP8TrainerCallback"]
    entry["fp8train"] = entry["fp8train"][:400] + entry["fp8train"][404:]
    file.write_text(json.dumps(state))
    with pytest.raises(ValueError, match=r"FP8 state in .*trainer_state\.json is damaged"):
        trained(tmp_path, resume=True)


def test_the_best_model_gets_its_own_scales_back(tmp_path):
    record = Record()
    trainer = trained(
        tmp_path,
        [FP8TrainerCallback(), record],
        eval_strategy="steps",
        eval_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="eval_loss",
        greater_is_better=True,  # so that the earlier checkpoint wins
        save_total_limit=1,
        save_only_model=True,
    )
    assert trainer.state.best_global_step == 2
    assert_same_state(fp8_state_dict(trainer.model), record.scales[2])


def test_a_second_train_goes_on_unless_model_init_starts_again(tmp_path):
    trainer = trained(tmp_path, save_strategy="no")
    trainer.train()
    assert steps_in_history(trainer.model) == 8
    again = trained(tmp_path, save_strategy="no", extra={"model_init": lambda: llama()})
    first = fp8_state_dict(again.model)
    again.train()
    assert steps_in_history(again.model) == 4
    assert_same_state(fp8_state_dict(again.model), first)


def test_evaluation_without_training_runs_in_fp8(tmp_path):
    fp8train.convert(model := llama(), "nvfp4")
    ours, by_hand, plain = (
        trainer_for(tmp_path, *given).evaluate()["eval_loss"]
        for given in ([FP8TrainerCallback("nvfp4")], [[], model], [[]])
    )
    assert ours == by_hand != plain


def test_it_can_be_added_late_and_can_leave_the_fp8_file_out(tmp_path):
    trainer = trainer_for(tmp_path, [])
    trainer.add_callback(FP8TrainerCallback(save_fp8=False))
    trainer.train()
    assert not list(tmp_path.rglob("*.fp8.*"))
    assert_same_run(trained(tmp_path, resume=tmp_path / "checkpoint-2"), trainer)


def test_each_trial_of_a_search_has_its_own_files(tmp_path):
    trainer = trainer_for(tmp_path, FP8TrainerCallback(health_every=2), max_steps=2)
    # What `hyperparameter_search` does for a trial, less the library that proposes it.
    trainer.hp_search_backend = "optuna"
    trial = types.SimpleNamespace(number=7)
    trainer._hp_search_setup = lambda trial: setattr(trainer, "_trial", trial)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.integrations.hp_params", lambda trial: {})
        trainer.train(trial=trial)
    assert [path.name for path in tmp_path.iterdir()] == ["run-7"]
    assert (tmp_path / "run-7/checkpoint-2" / FP8_FILE).is_file()
    assert (tmp_path / "run-7/fp8_health.jsonl").is_file()


def test_health_reaches_earlier_loggers_and_the_report(tmp_path):
    record, options = Record(), {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 4}
    watched = trained(tmp_path / "fp8", [record, FP8TrainerCallback(health_every=2)], **options)
    assert_same_run(watched, trained(tmp_path / "unwatched", **options))
    key = "fp8/input/snr_db"
    logged = {step: logs[key] for step, logs in record.logs if key in logs}
    assert list(logged) == [2, 4] and all(21 < value < 40 for value in logged.values())
    assert logged == {row["step"]: row[key] for row in watched.state.log_history if key in row}
    losses = {step: logs["loss"] for step, logs in record.logs if "loss" in logs}
    assert list(losses) == [1, 2, 3, 4]

    trained(tmp_path / "plain", [], **options)
    fp8, plain, _ = load_runs([tmp_path])
    assert (fp8.columns, fp8.curves["loss"], list(fp8.curves["eval_loss"])) == ([2, 4], losses, [4])
    assert DOWN in fp8.cells and not plain.cells and plain.curves.keys() == {"loss", "eval_loss"}
    assert main(["report", str(tmp_path / "fp8")]) == 0
    assert DOWN in (tmp_path / "fp8/report.html").read_text()

    # A monitor of the user's own may write to a folder within the output directory.
    (tmp_path / "plain/health").mkdir()
    shutil.copy(tmp_path / "fp8/fp8_health.jsonl", tmp_path / "plain/health")
    plain, health = load_runs([tmp_path / "plain"])
    assert DOWN in health.cells and "loss" in plain.curves
    shutil.rmtree(tmp_path / "plain/health")

    (tmp_path / "plain/checkpoint-4/trainer_state.json").write_text('{"global')
    [plain] = load_runs([tmp_path / "plain"])
    assert list(plain.curves["loss"]) == [1, 2] and "cut off" in plain.notes[0]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("_n_gpu", 2, "nn.DataParallel on 2 GPUs"), ("mixed_precision", "fp8", "use bf16=True")],
)
def test_set_ups_that_cannot_work_are_refused(name, value, message, tmp_path):
    trainer = trainer_for(tmp_path, [])
    setattr(trainer.args, name, value)
    with pytest.raises(ValueError, match=message):
        FP8TrainerCallback().on_init_end(trainer.args, trainer.state, None, model=trainer.model)
    assert type(trainer.model.get_submodule(DOWN)) is torch.nn.Linear


def test_two_of_them_are_refused(tmp_path):
    with pytest.raises(ValueError, match="two FP8TrainerCallbacks"):
        trained(tmp_path, [FP8TrainerCallback(), FP8TrainerCallback("rowwise")])


@pytest.mark.parametrize("wrap", [lambda callback: [callback], lambda callback: callback])
def test_lightning_is_told_of_its_own_callback(wrap, tmp_path):
    with pytest.raises(TypeError, match=r"Lightning Trainer.* ?fp8train\.FP8Callback"):
        pl.Trainer(
            accelerator="cpu", default_root_dir=tmp_path, callbacks=wrap(FP8TrainerCallback())
        ).fit(BoringModel())


@pytest.mark.slow
def test_importing_it_loads_no_lightning():
    code = (
        "import sys, fp8train; assert 'transformers' not in sys.modules;"
        "fp8train.FP8TrainerCallback(); assert not [m for m in sys.modules if "
        "m.split('.')[0] in ('lightning', 'pytorch_lightning', 'lightning_fabric')]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
