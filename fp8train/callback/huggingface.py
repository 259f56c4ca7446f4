"""`FP8TrainerCallback`: FP8 within the Hugging Face Trainer, and so within TRL's trainers."""

import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import torch.distributed as dist
from torch import nn

from fp8train.callback import state as scale_state
from fp8train.callback.base import CallbackBase
from fp8train.checkpoint import saving
from fp8train.checkpoint.contents import SHARD_SIZE, Contents
from fp8train.checkpoint.huggingface import adapters, folder
from fp8train.checkpoint.layouts import native
from fp8train.checkpoint.storage import paths
from fp8train.checkpoint.storage.paths import Location
from fp8train.checkpoint.training import trainer_state
from fp8train.conversion.selection import choose
from fp8train.health import Monitor, monitor
from fp8train.modules.base import fp8_layers
from fp8train.modules.frozen_base import FrozenModule
from fp8train.scaling.scaled_module import plain_name

try:
    from transformers.trainer_callback import ExportableState, TrainerCallback
except ImportError as error:
    raise ImportError(
        "FP8TrainerCallback needs transformers: pip install 'transformers>=5.15' accelerate"
    ) from error


class FP8TrainerCallback(CallbackBase, TrainerCallback, ExportableState):
    """Train in FP8 with `transformers.Trainer`, or with one of TRL's trainers.

    It converts the model when the Trainer is built, keeps scales equal across ranks, and puts
    their state into each checkpoint, so that `resume_from_checkpoint` is exact.

    Args:
        recipe, include, exclude, overrides, min_features, backend, fuse, tokens: As for `convert`.
        save_fp8: Write `fp8/model.fp8.safetensors` into each checkpoint, with LoRA merged.
        health_every: Measure FP8 health once in that many optimizer steps, for the Trainer's log
            and for `fp8train report`; 0 for never.

    Attributes:
        report: The conversion's report, or None until a layer has been converted.

    Raises:
        ValueError, TypeError: An option is wrong, the Trainer would use `nn.DataParallel` or
            accelerate's own FP8, or it is Lightning's.

    Example:
        >>> callback = fp8train.FP8TrainerCallback("rowwise", health_every=50)

        and then `transformers.Trainer(model, args, callbacks=[callback])`.
    """

    _model: nn.Module | None = None
    _trainer: Any = None  # while it trains
    _health: Monitor | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        _check_arguments(args)
        self._release()
        self._convert(given["model"], state)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        _check_arguments(args)
        self._release()  # the Trainer tells no callback of an exception
        model, trainer = given["model"], _calling_trainer()
        if sum(isinstance(c, FP8TrainerCallback) for c in trainer.callback_handler.callbacks) > 1:
            raise ValueError("the Trainer has two FP8TrainerCallbacks; use one, with overrides")
        # `model_init` makes a new model, and `add_callback` skips `on_init_end`.
        if self._model not in model.modules() or not fp8_layers(model):
            self._convert(model, state)
        if state.global_step:
            origin = f"the checkpoint's {trainer_state.FILE}"
            self._restore(trainer_state.decode(state.stateful_callbacks, origin), state)
        # The Trainer saves only into an entry that exists, which a resumed state may lack.
        self._put_entry(state)
        self._trainer = trainer
        if fp8_layers(model):
            self._attach(model, [given["optimizer"]])
        if self._health_every and fp8_layers(model):
            self._health = monitor(model, every=self._health_every, out=self._directory(args))
        elif self._health_every and state.is_world_process_zero:
            warnings.warn("health_every has no effect: frozen layers are not watched", stacklevel=2)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._health is None or not (summary := self._health.step(state.global_step)):
            return
        # Not `Trainer.log`: TRL's would empty the metrics that it is averaging into this row.
        logs, due = {**summary, "epoch": state.epoch}, control.should_log
        state.log_history.append({**logs, "step": state.global_step})
        self._trainer.callback_handler.on_log(args, state, control, logs)
        control.should_log = due

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        model = given["model"]
        checkpoint = Location.of(self._directory(args)) / f"checkpoint-{state.global_step}"
        file = trainer_state.fp8_file(checkpoint)
        if self._save_fp8 and (args.should_save or saving.needs_every_rank(model)):
            _write_fp8_file(model, file)
        elif args.should_save:
            paths.remove(file)  # that of a checkpoint which the Trainer has just written over

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.load_best_model_at_end:
            if args.world_size > 1:
                dist.barrier()  # rank 0 may still be writing the best checkpoint
            if (best := state.best_model_checkpoint) and os.path.isdir(best):
                self._restore(trainer_state.read(Location.of(best)), state)
        # For `save_model`, which calls no callback: the state of the model that it would write.
        self._put_entry(state)
        if args.should_save:
            os.makedirs(directory := self._directory(args), exist_ok=True)
            state.save_to_json(os.path.join(directory, trainer_state.FILE))
        self._release()

    def state(self) -> dict[str, Any]:
        """The callback's entry in `trainer_state.json`."""
        options = vars(self._options) | {
            "recipe": self._options.recipe.to_dict(),
            "overrides": {key: one.to_dict() for key, one in self._options.overrides.items()},
            "save_fp8": self._save_fp8,
            "health_every": self._health_every,
        }
        saved = None if self._trainer is None else trainer_state.encode(self._capture())
        return {"args": options, "attributes": {}, trainer_state.KEY: saved}

    def _capture(self) -> dict[str, Any]:
        """With what an export needs, and an adapter's or a sharded checkpoint lacks."""
        assert self._model is not None
        inner = folder.pretrained_within(self._model)
        parameters = self._model.named_parameters(remove_duplicate=False)
        return scale_state.capture(self._model) | {
            # An adapter's base may have been loaded in another dtype than its folder's.
            "dtypes": {plain_name(k): p.dtype for k, p in parameters if not p.requires_grad},
            "config": None if inner is None else folder.described(inner).config,
            "name_or_path": "" if inner is None else str(inner.config.name_or_path),
            "frozen": _is_frozen(self._model),
        }

    def _put_entry(self, state: Any) -> None:
        """In place of the saved one, which may have a subclass's name."""
        entries = state.stateful_callbacks.items()
        others = {name: one for name, one in entries if not trainer_state.is_ours(one)}
        state.stateful_callbacks = others | {type(self).__name__: self.state()}

    def _restore(self, saved: Mapping[str, Any], state: Any) -> None:
        assert self._model is not None
        warning = scale_state.restore(self._model, saved)
        if warning and state.is_world_process_zero:
            warnings.warn(warning, stacklevel=2)
        if not saved and state.is_world_process_zero:
            print("fp8train: the checkpoint has no FP8 state, so scales start afresh.", flush=True)

    def _convert(self, model: nn.Module, state: Any) -> None:
        """A frozen base is in FP8 already, and may leave nothing to convert."""
        if not _is_frozen(model) or any(one.recipe for one in choose(model, self._options)):
            self._convert_model(model, speaks=state.is_world_process_zero)
        self._model = model

    def _directory(self, args: Any) -> str:
        """Each trial of a hyperparameter search has one of its own."""
        if self._trainer is not None and self._trainer.state.is_hyper_param_search:
            return self._trainer._get_output_dir(self._trainer._trial)
        return args.output_dir

    def _release(self) -> None:
        self._detach()
        health, self._health, self._trainer = self._health, None, None
        if health is not None:
            health.close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model": None, "_trainer": None}

    # A Lightning Trainer asks for these three, in this order.
    state_key = "FP8TrainerCallback"

    def setup(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "FP8TrainerCallback is for transformers.Trainer; a Lightning Trainer takes "
            "callbacks=[fp8train.FP8Callback()]"
        )

    def on_exception(self, *_: Any) -> None:
        """Lets the error of `setup` through."""

    def __iter__(self) -> NoReturn:
        """Lightning takes any class but its own Callback for a list."""
        raise TypeError(
            "FP8TrainerCallback is not a list. transformers.Trainer takes "
            "callbacks=[FP8TrainerCallback()], and a Lightning Trainer fp8train.FP8Callback"
        )


FP8TrainerCallback.__module__ = "fp8train.callback"  # the public path, for pickles


def _check_arguments(args: Any) -> None:
    if args.n_gpu > 1:
        raise ValueError(
            f"the Trainer would use nn.DataParallel on {args.n_gpu} GPUs, whose replicas cannot "
            "share FP8 scales; launch with torchrun, or name one GPU in CUDA_VISIBLE_DEVICES"
        )
    if args.mixed_precision == "fp8":
        raise ValueError(
            "accelerate's mixed_precision='fp8' replaces the linear layers that "
            "FP8TrainerCallback converts; use bf16=True with the callback"
        )


def _calling_trainer() -> Any:
    """A callback is not given its Trainer, and only that can reach the loggers."""
    from transformers import Trainer

    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(found := frame.f_locals.get("self"), Trainer):
            return found
        frame = frame.f_back
    raise TypeError("FP8TrainerCallback needs a transformers.Trainer; elsewhere, call convert")


def _is_frozen(model: nn.Module) -> bool:
    return any(isinstance(module, FrozenModule) for module in model.modules())


def _write_fp8_file(model: nn.Module, file: Location) -> None:
    def write(contents: Contents) -> None:
        try:
            contents = adapters.merged(model, contents)
        except ValueError as error:
            warnings.warn(f"The FP8 files hold the adapters unmerged: {error}.", stacklevel=2)
        native.write(contents, file, SHARD_SIZE)

    saving.with_contents(model, write)
