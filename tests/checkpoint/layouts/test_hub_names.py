"""Hub names as sources, through the real client, offline, on a cache that the test fills."""

import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from fp8train import checkpoint
from fp8train.cli import main
from tests.checkpoint.helpers import llama, trained_llama
from tests.support import assert_same_state

NAME, COMMIT = "owner/Llama-0.1B-FP8", "a" * 40


@pytest.fixture(autouse=True)
def requests(tmp_path, monkeypatch):
    """The options of each call to the client."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    calls, download = [], huggingface_hub.snapshot_download

    def recording(name, **options):
        calls.append(options)
        return download(name, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", recording)
    return calls


def publish(folder):
    """Put a folder's files in the cache, as links to blobs."""
    home = Path("cache", "models--" + NAME.replace("/", "--")).absolute()
    (snapshot := home / "snapshots" / COMMIT).mkdir(parents=True)
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(COMMIT)
    (home / "blobs").mkdir()
    for number, file in enumerate(Path(folder).iterdir()):
        (blob := home / "blobs" / str(number)).write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(blob)
    return snapshot


@pytest.mark.parametrize("shard_size", [10**9, 60_000])
def test_every_reader_takes_a_name(shard_size, requests, capsys):
    checkpoint.export(trained_llama("rowwise"), "local", shard_size=shard_size)
    Path("local/tokenizer.json").write_text("{}")
    publish("local")
    expected = checkpoint.load_dequantized("local")
    assert_same_state(checkpoint.load_dequantized(NAME), expected)

    needed = {file.name for file in Path("local").iterdir()}
    others = ["consolidated.safetensors", "pytorch_model.bin", "run.py", "original/tokenizer.model"]
    fetched = set()
    for options in requests:
        patterns = {key: value for key, value in options.items() if key.endswith("_patterns")}
        fetched |= set(filter_repo_objects([*needed, *others], **patterns))
    assert fetched == needed

    checkpoint.load(model := llama(), NAME)
    assert_same_state({key: model.state_dict()[key] for key in expected}, expected)
    for words in (["export", NAME, "out"], ["import", NAME, "out.safetensors"], ["inspect", NAME]):
        assert main(words) == 0
    assert f"{NAME}: compressed-tensors" in capsys.readouterr().out
    assert Path("out/tokenizer.json").read_text() == "{}"
    for copy in ("out", "out.safetensors"):
        loaded = checkpoint.load_dequantized(copy)
        assert_same_state({key: loaded[key] for key in expected}, expected)


@pytest.mark.parametrize(
    "path",
    ["absent", "runs/lats", "rnus/m.safetensors", "rnus/last.ckpt", "./a", "a/b/c", Path("a/b")],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(path, requests):
    Path("runs").mkdir()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        checkpoint.load_dequantized(path)
    assert not requests


def test_a_name_that_cannot_be_fetched(monkeypatch):
    with pytest.raises(FileNotFoundError, match="is neither a folder nor a model on the Hugging"):
        checkpoint.load_dequantized(NAME)
    llama().config.save_pretrained("local")
    publish("local")
    with pytest.raises(FileNotFoundError, match=r"has neither model\.safetensors nor its index"):
        checkpoint.load_dequantized(NAME)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match="pip install huggingface_hub"):
        checkpoint.load_dequantized(NAME)
