"""What `FP8TrainerCallback` keeps in a checkpoint of the Hugging Face Trainer.

The state is one string in `trainer_state.json`, among the Trainer's `stateful_callbacks`. So it is
written before older checkpoints are deleted, and the Trainer itself finds it on resume.
"""

import base64
import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from fp8train.checkpoint.storage.paths import Location
from fp8train.checkpoint.storage.safetensors_io import parse_json

FILE = "trainer_state.json"
KEY = "fp8train"  # within the callback's entry, whose own name is that of its class


def fp8_file(checkpoint: Location) -> Location:
    """In a folder of its own: some loaders read every safetensors file beside a model's config."""
    return checkpoint / "fp8" / "model.fp8.safetensors"


def encode(state: Mapping[str, Any]) -> str:
    torch.save(state, buffer := io.BytesIO())
    return base64.b64encode(zlib.compress(buffer.getvalue())).decode()


def is_ours(entry: Any) -> bool:
    return isinstance(entry, Mapping) and KEY in entry


def decode(callbacks: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """The state among a Trainer's `stateful_callbacks`; empty if there is none. No code is run."""
    text = next((entry[KEY] for entry in callbacks.values() if is_ours(entry)), None)
    if text is None:
        return {}
    try:
        data = zlib.decompress(base64.b64decode(text))
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except (ValueError, TypeError, RuntimeError, zlib.error, pickle.UnpicklingError):
        raise ValueError(
            f"the FP8 state in {origin} is damaged; use another checkpoint, or delete the key "
            f"{KEY!r} there to go on without it"
        ) from None


def read(folder: Location) -> dict[str, Any]:
    """The state in a checkpoint or an output directory; empty if there is none."""
    file = folder / FILE
    if not file.is_file():
        return {}
    return decode(parse_json(file.read(), file).get("stateful_callbacks") or {}, file)
