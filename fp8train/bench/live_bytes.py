"""The bytes of all live storages, counted as operators make them. Fake tensors count too."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class LiveBytes(TorchDispatchMode):
    """Counts what operators return while it is active. Scratch within an operator is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._counted: set[int] = set()  # by identity: a fake storage has no address
        self._casts: dict[tuple[object, ...], list[weakref.ref[torch.UntypedStorage]]] = {}

    def reset_peak(self) -> None:
        self.peak = self.now

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # a wrapper subclass comes back with the tensors that it holds
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.fp8train.cast.default:
            self._share(args, result)
        for tensor in pytree.tree_leaves(result):
            if type(tensor) in (Tensor, FakeTensor):
                self._count(tensor.untyped_storage())
        return result

    def _share(self, args: Sequence[Any], outputs: list[Tensor]) -> None:
        """Give a repeated cast the memory of the first, wherever that is still alive.

        Siblings share one cast in eager and in compiled code, but not under a dispatch mode.
        """
        key = tuple(map(_identity, pytree.tree_leaves(args)))
        for index, earlier in enumerate(self._casts.get(key, ())):
            if (storage := earlier()) is not None:
                outputs[index].set_(storage, 0, outputs[index].shape, outputs[index].stride())
        self._casts[key] = [weakref.ref(output.untyped_storage()) for output in outputs]

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage._cdata not in self._counted:
            self._counted.add(storage._cdata)
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._release, storage._cdata, storage.nbytes())

    def _release(self, identity: int, size: int) -> None:
        self._counted.remove(identity)
        self.now -= size


def _identity(value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    view = value.storage_offset(), value.shape, value.stride()
    return StorageWeakRef(value.untyped_storage()), value._version, view
