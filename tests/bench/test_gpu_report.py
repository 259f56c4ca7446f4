"""`make gpu`, as far as a machine without one can follow it."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from fp8train.cli import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
spec = importlib.util.spec_from_file_location("gpu_report", ROOT / "benchmarks" / "gpu_report.py")
gpu_report = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpu_report)


def test_the_make_target_installs_nothing(tmp_path):
    command = ["make", "--dry-run", "gpu", f"VENV={tmp_path / 'absent'}", "PYTHON=their-python"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "their-python" in shown and "gpu_report.py" in shown and "install" not in shown


@pytest.mark.parametrize("interrupted", [False, True])
def test_stages_share_nine_minutes_and_outlive_a_failure(tmp_path, monkeypatch, interrupted):
    clock, commands = [0.0], []

    def run_command(words, seconds, log, environment):
        commands.append(words)
        assert environment["FP8TRAIN_TILES"] == str(tmp_path / "tiles.json")
        clock[0] += seconds
        if interrupted and "--tune" in words:
            raise KeyboardInterrupt
        return "failed" if words[0] == "doctor" else "ok"

    monkeypatch.setattr(gpu_report, "run_command", run_command)
    monkeypatch.setattr(gpu_report, "time", type("time", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(gpu_report.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_report.py", str(tmp_path)])
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            gpu_report.main()
    else:
        assert gpu_report.main() == 1 and 500 < clock[0] < 540
        assert [words[0] for words in commands] == ["doctor", "bench", "bench", "train"]
    stages = json.loads((tmp_path / "stages.json").read_text())
    later = ["cut short", "not reached", "not reached"] if interrupted else ["ok"] * 3
    assert [stage["status"] for stage in stages.values()] == ["failed", *later]


def test_a_command_that_overruns_is_ended(tmp_path):
    assert gpu_report.run_command(["doctor"], 0.2, tmp_path / "log", None) == "cut short"


def test_the_training_stage_runs_the_gpu_config_and_keeps_its_losses(tmp_path):
    tiny = "model.width=32 model.heads=2 model.hidden=48 model.context=16 model.depth=1 steps=3"
    settings = [*tiny.split(), "accelerator=cpu", "compile=false", "precision=32-true"]
    status = gpu_report.run_stage("train", 300, tmp_path, settings)
    assert status == "ok", (tmp_path / "train.log").read_text()
    rows = json.loads((tmp_path / "train.json").read_text())["metrics"]
    assert sum("train_loss" in row for row in rows) == 3 and 1 < rows[-1]["val_loss"] < 6
    assert sorted(path.name for path in (tmp_path / "train").iterdir()) == [
        "config.yaml",
        "metrics.csv",
    ]


def test_lack_of_time_is_told_from_a_fault(tmp_path):
    results = tmp_path / "doctor.json"
    assert main(["doctor", "--seconds", "0", "--json", str(results)]) == 1
    assert gpu_report.only_lacked_time(results)
    record = json.loads(results.read_text("utf-8"))
    record["findings"][0]["detail"] = "Mismatch: 1 of 9 elements differ"
    results.write_text(json.dumps(record))
    assert not gpu_report.only_lacked_time(results)
