import re
import subprocess
import sys
from pathlib import Path

import pytest

from fp8train import __version__
from fp8train.cli import main
from fp8train.demo import config
from tests.support import RECIPES


def test_help_and_version(capsys):
    assert main([]) == main(["--version"]) == main(["train", "--help"]) == 0
    out = capsys.readouterr().out
    assert "train a small language model" in out and f"fp8train {__version__}\n" in out
    assert "  steps=400 " in out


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


def test_train_explains_the_keys_of_the_manual_and_lists_the_recipes(capsys):
    assert main(["train", "--help"]) == 0
    keys, recipes = capsys.readouterr().out.partition("their defaults:")[2].split("recipes:\n")
    manual = (Path(__file__).parents[2] / "docs/train.md").read_text(encoding="utf-8")
    table = manual.partition("## Keys")[2].strip().partition("\n\n")[0]
    documented = re.findall(
        r"`([\w.]+)`", " ".join(row.split("|")[1] for row in table.splitlines())
    )
    explained = dict(re.findall(r"^  ([\w.]+)=(\S*) +\w", keys, re.MULTILINE))
    assert sorted(explained) == sorted(documented)
    typed = [f"{key}={value}" for key, value in explained.items() if value]
    assert config.load(None, typed) == config.load(None)
    assert re.findall(r"^  (\w+)  +\w", recipes, re.MULTILINE) == [*RECIPES, "none"]
