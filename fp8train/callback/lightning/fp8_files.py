"""The FP8 file that lies beside a Lightning checkpoint."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import lightning.pytorch as pl
from torch import Tensor, nn

from fp8train import checkpoint
from fp8train.checkpoint.flat_shards import FlatShards
from fp8train.checkpoint.saving import needs_every_rank
from fp8train.checkpoint.storage import paths
from fp8train.distributed.fsdp_internals import is_fsdp1_wrapper


def beside(path: paths.PathLike) -> str:
    """`<stem>.fp8.safetensors`. The ".25" of a name like "loss=0.25" is not an extension."""
    return re.sub(r"(\.[A-Za-z]\w*)?/*$", ".fp8.safetensors", os.fspath(path), count=1)


def write(trainer: pl.Trainer, path: paths.PathLike, average: Mapping[str, Any] | None) -> None:
    """Every rank calls this, and shares a failure. `average` stands in for the module's weights."""
    model: Any = trainer.strategy.model
    if not is_fsdp1_wrapper(model):  # only that wrapper knows the shards of the root unit
        model = trainer.lightning_module
    if average is not None and FlatShards(model).are_split:
        raise ValueError(
            "no FP8 file can be written of averaged weights under FSDPStrategy or ZeRO stage 3; "
            "pass save_fp8=False"
        )
    if needs_every_rank(model):
        return _save(model, path, average)
    try:
        if trainer.is_global_zero:
            _save(model, path, average)
    except Exception as error:
        trainer.strategy.broadcast(str(error))
        raise
    if (failure := trainer.strategy.broadcast(None)) is not None:
        raise RuntimeError(f"rank 0 could not write the checkpoint: {failure}")


def _save(model: nn.Module, path: paths.PathLike, average: Mapping[str, Any] | None) -> None:
    with _holding(model, average or {}):
        # `link` may have pointed this name at the FP8 file of another checkpoint.
        checkpoint.save(model, paths.Location.of(beside(path)).as_alias())


def remove(path: paths.PathLike) -> None:
    paths.remove(beside(path))


def link(target: str, name: str) -> None:
    """Give the link `name` the FP8 file of the checkpoint `target`, which is in the same folder."""
    source, copy = paths.Location.of(beside(target)), paths.Location.of(beside(name))
    if source == copy:
        return
    with paths.staged(copy.parent, [copy.name]) as put:
        # An index names its shards, so they need no links.
        for existing, new in ((source, copy), (source.index, copy.index)):
            if os.path.lexists(existing):
                put(new.name, existing)


@contextlib.contextmanager
def _holding(module: nn.Module, weights: Mapping[str, Any]) -> Iterator[None]:
    live = module.state_dict(keep_vars=True) if weights else {}
    own = {key: live[key].data for key in weights if isinstance(live.get(key), Tensor)}
    try:
        for key in own:
            live[key].data = weights[key].to(own[key])
        yield
    finally:
        for key, data in own.items():
            live[key].data = data
