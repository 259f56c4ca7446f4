"""`fp8train export`, `import` and `inspect`."""

import os
import re
from pathlib import Path

import pytest
from torch import nn

from fp8train import Fp8Linear, checkpoint
from fp8train.cli import main
from tests.checkpoint.helpers import trained_llama
from tests.support import assert_same_state


@pytest.fixture(autouse=True)
def _saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = trained_llama("current")
    model.config.save_pretrained("base")
    checkpoint.save(nn.ModuleDict({"model": model}), "a.safetensors")


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_export_import_and_inspect(capsys):
    assert main(["export", "a.safetensors", "served", "--base", "base"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^note: .*no history gives a static input scale", out, re.MULTILINE)
    assert main(["import", "served", "b.safetensors"]) == 0
    assert "7 layers of a compressed-tensors checkpoint" in capsys.readouterr().out
    assert main(["import", "served", "wide", "--dequantize"]) == 0
    expected = checkpoint.load_dequantized("served")
    assert_same_state(checkpoint.load_dequantized("b.safetensors"), expected)
    assert checkpoint.load_dequantized("wide").keys() == expected.keys()
    assert main(["inspect", "a.safetensors"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"layers\.0\.mlp\.down_proj +128x256 +tensor e4m3 +current +- +32\.8 kB", out)
    assert "7 quantized layers: 163.9 kB, 50% of" in out and "18 checksums verified" in out
    assert main(["inspect", "served"]) == 0
    assert "This format has no checksums." in capsys.readouterr().out


def test_inspect_prints_names_as_text(capsys):
    checkpoint.save(nn.ModuleDict({"[/red]:smile:": Fp8Linear(2, 2)}), "[b].safetensors")
    assert main(["inspect", "[b].safetensors"]) == 0
    out = capsys.readouterr().out
    assert "[b].safetensors" in out and "[/red]:smile:" in out


@pytest.mark.parametrize(
    "words",
    [["inspect"], ["import", "out"], ["import", "out", "--dequantize"], ["export", "out"]],
    ids=" ".join,
)
def test_a_damaged_source_gives_one_line_and_no_output(words, capsys):
    data = bytearray(Path("a.safetensors").read_bytes())
    data[-1] ^= 1
    Path("a.safetensors").write_bytes(data)
    base = ["--base", "base"] if words[0] == "export" else []
    assert main([words[0], "a.safetensors", *words[1:], *base]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(r"a\.safetensors: tensor '.*v_proj\.weight' is damaged", line)
    assert sorted(os.listdir()) == ["a.safetensors", "base"]


def test_no_command_overwrites_a_source_or_an_output_unasked(capsys):
    checkpoint.export("a.safetensors", "served", base="base", format="bf16", shard_size=10**5)
    Path("served/README.md").write_text("mine")
    Path("b.safetensors").write_text("mine")
    os.symlink("a.safetensors", "link.safetensors")
    before, export = everything(), ["export", "a.safetensors", "--base", "base"]
    for words, message in (
        ([*export, "served"], "is not empty; pass --force"),
        ([*export, "base", "--force"], "is the source"),
        ([*export, "b.safetensors", "--force"], "is a file"),
        (["export", "served", "./served/", "--force"], "is the source"),
        (["import", "a.safetensors", "b.safetensors"], "exists; pass --force"),
        (["import", "a.safetensors", "link.safetensors", "--force"], "is the source"),
        (["import", "a.safetensors", "served", "--dequantize"], "is not empty"),
        (["import", "served", "c.safetensors"], "has no quantized layer"),
        (["inspect", "absent"], "does not exist"),
    ):
        assert main(words) == 1
        assert message in capsys.readouterr().err
        assert everything() == before
    assert main([*export, "served", "--force"]) == 0
    assert sorted(os.listdir("served")) == ["README.md", "config.json", "model.safetensors"]
    assert main(["import", "served", "b.safetensors", "--force"]) == 0
    assert main(["import", "served", "served/config.json", "--force"]) == 1
    assert "is the source, or part of it" in capsys.readouterr().err
