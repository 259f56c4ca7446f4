"""Models on the Hugging Face Hub, as folders in its local cache."""

import glob
import os
import re

from fp8train.checkpoint.storage.paths import Location, PathLike
from fp8train.checkpoint.storage.safetensors_io import parse_json

TOKENIZERS = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "*.spm", "*processor_config.json")
# What a folder holds beside its config and its weights.
COMPANIONS = (
    *TOKENIZERS,
    "merges.txt",
    "*_tokens*.json",
    "chat_template*",
    "generation_config.json",
)

_WEIGHTS = "model.safetensors"
_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
_FILE = re.compile(r"\.(safetensors?|sft|ckpt|distcp|pth?|bin|gguf|json|ya?ml)$", re.IGNORECASE)


def is_name(path: PathLike) -> bool:
    """Whether a source is a string `owner/name` that is unlikely to be a mistyped local path."""
    match = _NAME.fullmatch(path) if isinstance(path, str) else None
    return match is not None and not _FILE.search(match[0]) and not os.path.lexists(match[1])


def download(name: str, *, weights: bool) -> Location:
    """The cached folder with a model's config and tokenizer, and with its weights if asked."""
    patterns = ["config.json", *COMPANIONS]
    if weights:
        patterns += ["hf_quant_config.json", _WEIGHTS, f"{_WEIGHTS}.index.json"]
    folder = _snapshot(name, patterns)
    file = folder / _WEIGHTS
    if not weights or file.is_file():
        return folder
    if not file.index.is_file():
        raise FileNotFoundError(
            f"{name!r} on the Hugging Face Hub has neither {_WEIGHTS} nor its index, or they are "
            f"not cached for offline use; for another file, name hf://{name}/FILE"
        )
    # Only the index's shards: many repositories hold the weights twice.
    shards = parse_json(file.index.read(), file.index).get("weight_map")
    names = {str(shard) for shard in shards.values()} if isinstance(shards, dict) else set()
    wanted = [glob.escape(shard) for shard in sorted(names) if shard.endswith(".safetensors")]
    return _snapshot(name, [*patterns, *wanted])


def _snapshot(name: str, patterns: list[str]) -> Location:
    """Fetch the files that match, outside subfolders."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise FileNotFoundError(
            f"{name!r} does not exist here; to look for it on the Hugging Face Hub, "
            "pip install huggingface_hub"
        ) from None
    try:
        return Location.of(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the client has many kinds, and not all are OSErrors
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is neither a folder nor a model on the Hugging Face Hub that could be "
            f"fetched: {reason}"
        ) from None
