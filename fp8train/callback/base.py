"""What the callbacks of all trainers share: their options, conversion, and attached optimizers."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from fp8train.config_files import check_keys, read_config
from fp8train.conversion.convert import convert_with
from fp8train.conversion.options import ConversionOptions, Patterns, check_count, check_flag
from fp8train.conversion.report import ConversionReport
from fp8train.distributed.attach import Attachment, attach
from fp8train.recipes import RecipeLike

Kind = TypeVar("Kind", bound="CallbackBase")


class CallbackBase:
    def __init__(
        self,
        recipe: RecipeLike = "delayed",
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        overrides: Mapping[str, RecipeLike] | None = None,
        min_features: int = 0,
        backend: str = "auto",
        fuse: bool = False,
        tokens: int | None = None,
        save_fp8: bool = True,
        health_every: int = 0,
    ) -> None:
        for name, patterns in (("include", include), ("exclude", exclude)):
            if isinstance(patterns, Mapping):  # in a config file, a slip for `overrides`
                raise TypeError(f"{name} takes a glob pattern or a list of them, got {patterns!r}")
        self._options = ConversionOptions(
            recipe, include or None, exclude or None, overrides, min_features, backend, fuse, tokens
        )
        self._save_fp8 = check_flag("save_fp8", save_fp8)
        self._health_every = check_count("health_every", health_every, least=0)
        self.report: ConversionReport | None = None
        self._attached: dict[Optimizer, Attachment] = {}

    @classmethod
    def from_config(
        cls: type[Kind], path_or_mapping: str | os.PathLike[str] | Mapping[str, Any]
    ) -> Kind:
        """From a YAML or JSON file, or a mapping, whose keys are this class's arguments."""
        options = read_config(path_or_mapping)
        check_keys(options, inspect.signature(cls).parameters)
        return cls(**options)

    def _convert_model(self, model: nn.Module, speaks: bool) -> None:
        """The rank that `speaks` prints the report, unless it is the same as the last."""
        previous, self.report = self.report, convert_with(model, self._options)
        if speaks and str(self.report) != str(previous):
            print(self.report, flush=True)

    def _attach(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if list(self._attached) != list(optimizers):
            self._detach()
            for optimizer in optimizers:
                self._attached[optimizer] = attach(model, optimizer)

    def _detach(self) -> None:
        while self._attached:
            self._attached.popitem()[1].remove()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_attached": {}, "_health": None}
