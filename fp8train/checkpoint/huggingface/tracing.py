"""Meta tensors that record what is done to them, so that it can be done again to other tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]
    arguments: tuple[Any, Any]  # positional ones and keywords
    shape: torch.Size  # of the first result


class Traced(Tensor):
    sources: frozenset[str]  # the keys of the tensors that it is made of
    call: Call | None = None  # None: it is its one source, unchanged
    place: int | None = None  # among the call's results, if there are several

    @staticmethod
    def source(key: str, dtype: torch.dtype, shape: Sequence[int]) -> "Traced":
        tensor = torch.empty(shape, dtype=dtype, device="meta").as_subclass(Traced)
        tensor.sources = frozenset([key])
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise NotImplementedError(f"{name} changes a tensor in place")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            results = result if type(result) in (tuple, list) else [result]
            if not results or not isinstance(results[0], Tensor):
                return result
            # The caller may change its lists later, and mapping copies them.
            inputs: dict[int, Traced] = {}
            arguments = _map((args, kwargs or {}), lambda one: inputs.setdefault(id(one), one))
            call = Call(func, arguments, results[0].shape)
            traced = [one.as_subclass(Traced) for one in results]
        sources = frozenset[str]().union(*(one.sources for one in inputs.values()))
        for place, one in enumerate(traced):
            one.sources, one.call, one.place = sources, call, place if results is result else None
        return tuple(traced) if results is result else traced[0]


def replay(
    tensors: Sequence[Traced],
    read: Callable[[str], Tensor],
    run: Callable[[Call, Any, Any], Any] = lambda call, a, k: call.function(*a, **k),
) -> list[Tensor]:
    """What `tensors` are if their sources are what `read` gives. `run` makes each call, once."""
    done: dict[Call | frozenset[str], Any] = {}
    return [_value(tensor, read, run, done) for tensor in tensors]


def _value(tensor: Traced, read: Any, run: Any, done: dict[Any, Any]) -> Tensor:
    step = tensor.call or tensor.sources
    if step not in done and isinstance(step, Call):
        inputs = _map(step.arguments, lambda one: _value(one, read, run, done))
        done[step] = run(step, *inputs)
    elif step not in done:
        done[step] = read(*tensor.sources)
    return done[step] if tensor.place is None else done[step][tensor.place]


def _map(value: Any, function: Callable[[Traced], Any]) -> Any:
    """Several times faster than torch's pytree, which counts with thousands of experts."""
    if type(value) in (tuple, list):
        return type(value)([_map(one, function) for one in value])
    if type(value) is dict:
        return {key: _map(one, function) for key, one in value.items()}
    return function(value) if isinstance(value, Traced) else value
