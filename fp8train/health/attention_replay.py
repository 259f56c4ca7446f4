"""Showing the projections of plain `nn.MultiheadAttention`, which no hook sees, to replays."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fp8train.conversion.class_swap import set_own_class
from fp8train.health.replay import Replay
from fp8train.modules.attention_base import ProjectingAttention, projection_shapes, split_rows
from fp8train.recipes import Recipe
from fp8train.scaling.scaled_module import join


class _WatchedAttention(ProjectingAttention):
    _replays: dict[str, Replay]  # by parameter name

    def _label(self) -> str:
        return "MultiheadAttention"

    def _project(
        self, name: str, inputs: Sequence[Tensor], sizes: Sequence[int], bias: Tensor | None
    ) -> list[Tensor]:
        weights, biases = split_rows(getattr(self, name), sizes), split_rows(bias, sizes)
        return [
            self._replays[name].watch(x, w, nn.functional.linear(x, w, b))
            for x, w, b in zip(inputs, weights, biases, strict=True)
        ]


def replay_attention(name: str, module: Any, recipes: Mapping[str, Recipe]) -> dict[str, Replay]:
    """A replay for each input projection. From now on the module calls its `out_proj`."""
    set_own_class(module, _WatchedAttention)
    own = {key: Replay(join(name, key), None, recipes) for key in projection_shapes(module)}
    module._replays = own
    return {join(name, key): replay for key, replay in own.items()}
