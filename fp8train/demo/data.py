"""Text as bytes, cut into windows in an order that depends on the seed and the step alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fp8train.text_files import read_text


def load_text(path: str | None, context: int) -> tuple[Tensor, Tensor]:
    """The training bytes, and the last tenth of the text for validation."""
    text = _python_reference() if path is None else read_text(path, "data.path")
    data = text.encode()
    if len(data) < (least := 10 * (context + 1)):
        source = "the built-in text" if path is None else f"data.path {path!r}"
        raise ValueError(
            f"{source} has {len(data)} bytes, but model.context={context} needs {least} or more; "
            "give a longer text or a shorter context"
        )
    tokens = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    held_out = len(data) // 10
    return tokens[:-held_out], tokens[-held_out:]


def _python_reference() -> str:
    """The pages of Python's `help()`. They quote each other, so each paragraph is kept once."""
    from pydoc_data.topics import topics

    paragraphs = (part for _, page in sorted(topics.items()) for part in page.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _windows(tokens: Tensor, starts: Tensor, context: int) -> Tensor:
    return tokens[starts[:, None] + torch.arange(context + 1)].long()


@dataclass
class TrainingBatches:
    """One batch of random windows per step, of which this rank gets its share."""

    tokens: Tensor
    context: int
    batch_size: int
    steps: int
    seed: int
    rank: int = 0
    ranks: int = 1
    step: int = 0

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Tensor]:
        while self.step < self.steps:
            random = np.random.default_rng([self.seed, self.step])
            starts = random.integers(len(self.tokens) - self.context, size=self.batch_size)
            self.step += 1
            own = torch.from_numpy(starts[self.rank :: self.ranks])
            yield _windows(self.tokens, own, self.context)

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


def validation_batches(tokens: Tensor, context: int, batch_size: int, most: int) -> list[Tensor]:
    """Evenly spaced windows: `most` full batches, or fewer if those cover the text."""
    count = max(1, min(most, len(tokens) // (context * batch_size))) * batch_size
    starts = torch.arange(count) * (len(tokens) - context) // count
    return list(_windows(tokens, starts, context).split(batch_size))
