"""`FP8Callback`: converts a LightningModule and looks after its scale state."""

from collections.abc import Mapping
from typing import Any, NoReturn

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from fp8train.callback import state
from fp8train.callback.base import CallbackBase
from fp8train.callback.lightning.health import HealthLog
from fp8train.callback.lightning.strategy import StrategyHooks
from fp8train.conversion.options import ConversionOptions


class FP8Callback(CallbackBase, pl.Callback):
    """Train a LightningModule in FP8.

    It converts the module after `configure_model`, keeps scales equal across ranks, and puts
    their state into each checkpoint, so that a run resumes exactly.

    Args:
        recipe, include, exclude, overrides, min_features, backend, fuse, tokens: As for `convert`.
        save_fp8: Write a `<stem>.fp8.safetensors` beside each checkpoint.
        health_every: Measure FP8 health once in that many optimizer steps, for the Trainer's
            loggers; 0 for never.

    Attributes:
        report: The conversion's report, or None until the Trainer has run.

    Raises:
        ValueError, TypeError: An option is wrong or, once it runs, the Trainer's precision
            cannot be used.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(callbacks=[fp8train.FP8Callback("rowwise")], logger=False)
    """

    _module: pl.LightningModule | None = None  # set once it is converted
    _waiting_state: Mapping[str, Any] | None = None
    _health: HealthLog | None = None

    @property
    def state_key(self) -> str:
        """The same for subclasses and for every recipe, so that any of them finds the state."""
        return "FP8Callback"

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        _check_trainer(trainer)
        self._module = None
        # Layers may yet be made in the module's `setup` or `configure_model`.
        StrategyHooks.of(trainer).arm(self._convert, self._save_fp8)

    def _convert(self, trainer: pl.Trainer) -> None:
        module, waiting, self._waiting_state = trainer.lightning_module, self._waiting_state, None
        self._convert_model(module, speaks=trainer.is_global_zero)
        self._module = module
        if waiting is not None:
            self.load_state_dict(waiting)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._health_every and self._health is None:
            self._health = HealthLog(trainer, self._health_every)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The tuner, and callbacks that swap optimizers, replace them after the fit has begun.
        self._attach(pl_module, trainer.optimizers)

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

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        if isinstance(options := saved["_options"], dict):  # as the first release pickled them
            self._options = ConversionOptions(**options)

    def __getitem__(self, index: int) -> NoReturn:
        """The `pytorch_lightning` Trainer takes any class but its own Callback for a list."""
        raise TypeError(
            "FP8Callback is not a list. It derives from lightning.pytorch's Callback, so a Trainer "
            "from the pytorch_lightning package needs it in one: callbacks=[FP8Callback()]"
        )

    def on_init_end(self, *_: Any, **__: Any) -> NoReturn:
        """Only transformers' Trainer calls this."""
        raise TypeError(
            "FP8Callback is for Lightning's Trainer. For transformers' Trainer, pass "
            "callbacks=[fp8train.FP8TrainerCallback()], which takes the same options"
        )

    # What that Trainer calls first on a callback that `add_callback` gave it.
    on_train_begin = on_prediction_step = on_init_end

    def state_dict(self) -> dict[str, Any]:
        if self._module is None:
            return dict(self._waiting_state or {})
        return state.capture(self._module)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # Most strategies restore callbacks before the module is converted.
        self._waiting_state = state_dict if self._module is None else None
        if self._module is None:
            return
        if warning := state.restore(self._module, state_dict):
            rank_zero_warn(warning)
        if not state_dict:
            rank_zero_info("fp8train: the checkpoint has no FP8 state, so scales start afresh.")

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning would leave the module with whatever history it has from other weights.
        if not checkpoint["callbacks"].get(self.state_key):
            self.load_state_dict({})


FP8Callback.__module__ = "fp8train.callback"  # the public path, for pickles and saved configs


def _check_trainer(trainer: pl.Trainer) -> None:
    precision = str(trainer.precision)
    # By name, since the classes may come from either of Lightning's packages.
    kinds = {kind.__name__ for kind in type(trainer.precision_plugin).__mro__}
    if rivals := kinds & {"TransformerEnginePrecision", "BitsandbytesPrecision"}:
        raise ValueError(
            f"{rivals.pop()} replaces the linear layers that FP8Callback converts; "
            "use precision='bf16-mixed' with the callback"
        )
    if precision.startswith("64"):
        raise ValueError(
            f"FP8Callback needs a 16-bit or 32-bit precision, got precision={precision!r}"
        )
