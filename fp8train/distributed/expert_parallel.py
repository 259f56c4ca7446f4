"""Stacked weights whose groups lie on several ranks."""

from typing import Any


def local_groups(layer: Any, input: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
    raise TypeError(f"{layer._label()} takes no DTensors")
