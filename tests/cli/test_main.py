import subprocess
import sys

import pytest

from fp8train import __version__
from fp8train.cli import main


def test_help_and_version(capsys):
    assert main([]) == main(["--version"]) == main(["train", "--help"]) == 0
    out = capsys.readouterr().out
    assert "train a small language model" in out and f"fp8train {__version__}\n" in out
    assert "  steps: 400\n" in out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["trian"], 2, "invalid choice: 'trian' (choose from"),
        (["train", "--steps", "3"], 2, "unrecognized arguments: --steps"),
        (["train", "steps", "3"], 1, "write settings as key=value"),
        (["train", "[red]no.yaml"], 1, "cannot read config '[red]no.yaml'"),
        (["train", "recipe=int8"], 1, "fp8train train: error: unknown recipe 'int8'; choose from"),
    ],
)
def test_errors_are_one_line(words, status, message, capsys):
    assert main(words) == status
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1


def test_a_traceback_on_request(capsys):
    assert main(["train", "steps=0", "--traceback"]) == 1
    assert "Traceback (most recent call last)" in capsys.readouterr().err


def test_a_bad_config_is_refused_before_anything_heavy_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "fp8train", "train", "steps=0"]
    done = subprocess.run(command, capture_output=True, text=True)
    *imports, message = done.stderr.splitlines()
    assert done.returncode == 1 and message.startswith("fp8train train: error: config key 'steps'")
    modules = {line.rpartition("|")[2].strip() for line in imports}
    assert "torch" in modules and not modules & {"lightning", "transformers", "fp8train.bench"}
