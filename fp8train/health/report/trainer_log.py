"""The losses that the Hugging Face Trainer has logged in an output directory."""

import json
import math
from pathlib import Path

_FILE = "trainer_state.json"


def files_in(directory: Path) -> list[Path]:
    """The directory's own and that of each checkpoint, from the earliest."""
    saved = [file for file in directory.glob(f"checkpoint-*/{_FILE}") if _step(file).isdecimal()]
    return [*sorted(saved, key=lambda file: int(_step(file))), *directory.glob(_FILE)]


def _step(file: Path) -> str:
    return file.parent.name.removeprefix("checkpoint-")


def losses(directory: Path, notes: list[str]) -> dict[str, dict[int, float]]:
    """The curves of the state that has got furthest. Each state holds the whole log before it."""
    furthest: dict[str, dict[int, float]] = {}
    reached = -1
    for file in reversed(files_in(directory)):
        try:
            state = json.loads(file.read_bytes())
            if state["global_step"] > reached:
                furthest, reached = _curves(state["log_history"]), state["global_step"]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            name = file.relative_to(directory)
            notes.append(f"{name} is cut off or damaged, and left out: {_cause(error)}.")
        else:
            # The directory's own file may be from before a resume; earlier checkpoints add nothing.
            if file.parent != directory:
                break
    return furthest


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the key {error} is missing"
    if isinstance(error, TypeError | AttributeError):
        return "global_step, or a step or a loss in log_history, is not a number"
    return str(error)


def _curves(log: list[dict[str, float]]) -> dict[str, dict[int, float]]:
    curves: dict[str, dict[int, float]] = {}
    for row in log:
        for label, loss in row.items():
            # `train_loss` is the mean of the whole run.
            if label == "loss" or (label.startswith("eval_") and label.endswith("_loss")):
                value = loss if math.isfinite(loss) else math.nan
                curves.setdefault(label, {})[int(row["step"])] = value
    return curves
