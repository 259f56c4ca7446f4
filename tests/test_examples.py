"""The training examples run, learn, and leave an FP8 file."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from fp8train import checkpoint, fp8_state_dict
from tests.support import assert_same_state, relative_error

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run_example


@pytest.mark.parametrize(
    "name", ["plain_loop.py", "lightning_trainer.py", "lightning_fabric_loop.py"]
)
def test_regression_examples(name, run, capsys, tmp_path):
    names = run(name)
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first / 4
    model = names["model"] if "model" in names else names["trainer"].lightning_module
    histories = [value for key, value in fp8_state_dict(model).items() if "history" in key]
    assert len(histories) == 6 and all(history[0, :2].all() for history in histories)
    [file] = tmp_path.rglob("*.fp8.safetensors")
    assert checkpoint.load_dequantized(file).keys() == model.state_dict().keys()


def test_the_mixture_learns_and_saves_its_experts(run, capsys):
    model = run("mixture_of_experts.py")["model"]
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first / 4
    assert fp8_state_dict(model)["down.grad.e5m2.history"][:, :2].all()
    saved = checkpoint.load_dequantized("mixture.fp8.safetensors")
    assert 0.01 < relative_error(saved["up.weight"].cpu(), model.up.weight.cpu()) < 0.04


def test_the_hugging_face_trainer_learns_and_resumes_exactly(run):
    whole = run("huggingface_trainer.py")
    first, _, last = (row["loss"] for row in whole["trainer"].state.log_history if "loss" in row)
    assert last < 0.8 * first
    state = fp8_state_dict(whole["model"])
    assert state["model.layers.0.mlp.down_proj.grad.e5m2.history"][0, :2].all()
    file = Path("llama-fp8/checkpoint-30/fp8/model.fp8.safetensors")
    written = file.read_bytes()
    file.unlink()

    resumed = run("huggingface_trainer.py", "llama-fp8/checkpoint-20")
    assert_same_state(resumed["model"].state_dict(), whole["model"].state_dict())
    assert_same_state(fp8_state_dict(resumed["model"]), state)
    assert file.read_bytes() == written
