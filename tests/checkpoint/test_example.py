"""The fine-tuning example, on a tiny model in place of SmolLM2."""

import runpy
import sys
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.checkpoint.helpers import llama

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_and_export.py"


def test_the_example_exports_a_folder_with_its_tokenizer(tmp_path, monkeypatch, capsys):
    words = ["?", "the", "a", "is", "of", "to", "."]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "base")
    llama().save_pretrained(tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    options = ["--model", "base", "--out", "out", "--steps", "3", "--context", "16"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *options])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    out = capsys.readouterr().out
    assert "All 21 amax histories advanced" in out and "gap to fp8train in eval mode" in out
    assert AutoTokenizer.from_pretrained("out/served")("the of").input_ids == [1, 4]
