"""`FP8Callback`: converts a LightningModule and looks after its scale state."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, NoReturn

import lightning.pytorch as pl
from torch.optim import Optimizer

from fp8train.callback import state
from fp8train.callback.health import HealthLog
from fp8train.callback.strategy import StrategyHooks
from fp8train.config_files import check_keys, read_config
from fp8train.kernels import backends
from fp8train.modules import attach, convert
from fp8train.modules.ranks import Attachment
from fp8train.modules.report import ConversionReport
from fp8train.modules.selection import Patterns
from fp8train.recipes import RecipeLike, resolve


class FP8Callback(pl.Callback):
    """Train a LightningModule in FP8.

    `recipe` and the options up to `tokens` are `convert`'s. With `save_fp8`, each checkpoint gets
    a `<stem>.fp8.safetensors` beside it. With `health_every`, FP8 health is measured once in that
    many optimizer steps and goes to the Trainer's loggers. `report` is the conversion's report,
    or None until the Trainer has run.
    """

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
        for name, flag in (("fuse", fuse), ("save_fp8", save_fp8)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be true or false, got {flag!r}")
        _check_count("min_features", min_features, least=0)
        _check_count("health_every", health_every, least=0)
        if tokens is not None:
            _check_count("tokens", tokens, least=1)
        if not isinstance(overrides, Mapping | None):
            raise TypeError(f"overrides must map patterns to recipes, got {overrides!r}")
        self._options: dict[str, Any] = {
            "recipe": resolve(recipe),
            "include": _as_list("include", include),
            "exclude": _as_list("exclude", exclude),
            "overrides": {key: resolve(value) for key, value in (overrides or {}).items()},
            "min_features": min_features,
            "backend": backends.check_name(backend),
            "fuse": fuse,
            "tokens": tokens,
        }
        self._save_fp8, self._health_every = save_fp8, health_every
        self.report: ConversionReport | None = None
        self._module: pl.LightningModule | None = None  # set once it is converted
        self._waiting_state: Mapping[str, Any] | None = None
        self._attached: dict[Optimizer, Attachment] = {}
        self._health: HealthLog | None = None

    @classmethod
    def from_config(
        cls, path_or_mapping: str | os.PathLike[str] | Mapping[str, Any]
    ) -> "FP8Callback":
        """From a YAML or JSON file, or a mapping, whose keys are this class's arguments."""
        options = read_config(path_or_mapping)
        check_keys(options, inspect.signature(cls).parameters)
        return cls(**options)

    @property
    def state_key(self) -> str:
        """The same for subclasses and for every recipe, so that any of them finds the state."""
        return "FP8Callback"

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        _check_trainer(trainer, self._save_fp8)
        self._module = None
        # Layers may yet be made in the module's `setup` or `configure_model`.
        StrategyHooks.of(trainer).arm(self._convert, self._save_fp8)

    def _convert(self, trainer: pl.Trainer) -> None:
        module, waiting, self._waiting_state = trainer.lightning_module, self._waiting_state, None
        previous, self.report = self.report, convert(module, **self._options)
        self._module = module
        if trainer.is_global_zero and str(self.report) != str(previous):
            print(self.report, flush=True)
        if waiting is not None:
            self.load_state_dict(waiting)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._health_every and self._health is None:
            self._health = HealthLog(trainer, self._health_every)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The tuner, and callbacks that swap optimizers, replace them after the fit has begun.
        if list(self._attached) != trainer.optimizers:
            self._detach()
            for optimizer in trainer.optimizers:
                self._attached[optimizer] = attach(pl_module, optimizer)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if self._health is not None:
            self._health.end_batch(trainer, outputs)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._release()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._release()

    def _release(self) -> None:
        self._detach()
        health, self._health = self._health, None
        if health is not None:
            health.close()

    def _detach(self) -> None:
        while self._attached:
            self._attached.popitem()[1].remove()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_attached": {}, "_health": None}

    def __getitem__(self, index: int) -> NoReturn:
        """The `pytorch_lightning` Trainer takes any class but its own Callback for a list."""
        raise TypeError(
            "FP8Callback is not a list. It derives from lightning.pytorch's Callback, so a Trainer "
            "from the pytorch_lightning package needs it in one: callbacks=[FP8Callback()]"
        )

    def state_dict(self) -> dict[str, Any]:
        if self._module is None:
            return dict(self._waiting_state or {})
        return state.capture(self._module)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # Most strategies restore callbacks before the module is converted.
        self._waiting_state = state_dict if self._module is None else None
        if self._module is not None:
            state.restore(self._module, state_dict)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning would leave the module with whatever history it has from other weights.
        if not checkpoint["callbacks"].get(self.state_key):
            self.load_state_dict({})


def _check_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an integer of {least} or more, got {value!r}")


def _as_list(name: str, patterns: Patterns) -> list[str]:
    """A list, since an iterator would be empty at the second conversion."""
    try:
        listed = [patterns] if isinstance(patterns, str) else list(patterns or [])
    except TypeError:
        listed = [patterns]  # type: ignore[list-item]
    if isinstance(patterns, Mapping) or not all(isinstance(item, str) for item in listed):
        raise TypeError(f"{name} takes a glob pattern or a list of them, got {patterns!r}")
    return listed


def _check_trainer(trainer: pl.Trainer, save_fp8: bool) -> None:
    precision = str(trainer.precision)
    # By name, since the classes may come from either of Lightning's packages.
    parts = (trainer.precision_plugin, trainer.strategy)
    kinds = {kind.__name__ for part in parts for kind in type(part).__mro__}
    if rivals := kinds & {"TransformerEnginePrecision", "BitsandbytesPrecision"}:
        raise ValueError(
            f"{rivals.pop()} replaces the linear layers that FP8Callback converts; "
            "use precision='bf16-mixed' with the callback"
        )
    if precision.startswith("64"):
        raise ValueError(
            f"FP8Callback needs a 16-bit or 32-bit precision, got precision={precision!r}"
        )
    if save_fp8 and (flat := kinds & {"FSDPStrategy", "DeepSpeedStrategy"}):
        raise ValueError(
            f"{flat.pop()} keeps weights in a form from which no FP8 file can be written; "
            "pass save_fp8=False, or shard with ModelParallelStrategy and fully_shard"
        )
