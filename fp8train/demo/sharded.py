"""Reading the folder of shards that is a run's checkpoint under `fsdp2`, with no pickled code."""

import io
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from fp8train.checkpoint.storage.paths import Location
from fp8train.checkpoint.training import training_state

_WEIGHTS = "state_dict."
# The classes and constants that torch's table of shards is made of.
_TABLE_PARTS = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(\w*Meta(data)?(Index)?|TensorProperties"
    r"|_MEM_FORMAT_ENCODING)|torch\.distributed\.checkpoint\.filesystem:_StorageInfo"
    r"|torch:(Size|b?float\d+|u?int\d+)|torch\.serialization:_get_layout"
)


class _TableUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # where it was saved, on any system
            return lambda *parts: Path(*parts)
        if not _TABLE_PARTS.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"it names {module}.{name}; fp8train runs no pickled code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        """torch's own method calls `pickle.load`."""
        with Path(self.path, ".metadata").open("rb") as file:
            return _TableUnpickler(file).load()


def read_sharded(folder: Path) -> dict[str, Any]:
    """Lightning's checkpoint, with whole weights on the CPU and without the optimizer's state."""
    reader = _Reader(folder)
    try:
        checkpoint = training_state.read(Location.of(folder / "meta.pt"))
        table = reader.read_metadata()
        _verify(folder, table)
        weights = {
            key.removeprefix(_WEIGHTS): torch.empty(stored.size, dtype=stored.properties.dtype)
            for key, stored in table.state_dict_metadata.items()
            # Only tensors: torch would unpickle any other value.
            if key.startswith(_WEIGHTS) and isinstance(stored, dcp.TensorStorageMetadata)
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load({"state_dict": weights}, storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:  # its own text is a whole traceback
        [(cause, _)] = error.failures.values()
        raise ValueError(f"{folder} is incomplete or damaged: {cause}") from None
    except Exception as error:  # a damaged pickle can raise any kind
        raise ValueError(f"{folder} is incomplete or damaged: {error}") from None
    return {**checkpoint, "state_dict": weights}


def _verify(folder: Path, table: dcp.Metadata) -> None:
    """Each piece of a weight is a zip archive, whose CRCs `torch.load` may skip."""
    for index, place in table.storage_data.items():
        if index.fqn.startswith(_WEIGHTS):
            with (folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                piece = io.BytesIO(file.read(place.length))
            if zipfile.ZipFile(piece).testzip() is not None:
                raise ValueError(f"tensor {index.fqn.removeprefix(_WEIGHTS)!r} fails its checksum")
