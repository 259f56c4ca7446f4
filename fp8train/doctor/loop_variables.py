"""Catching a variable that Triton fails to carry round a loop, which its interpreter would carry.

Triton runs a loop's body once and carries the variables whose values have changed. So it misses
`old = new` if both start as one value, and `old` then keeps that value for good.
"""

import ast
import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from triton.compiler.code_generator import CodeGenerator, flatten_values_to_ir


@contextlib.contextmanager
def refusing_lost_variables() -> Iterator[None]:
    """Within this, such a kernel fails to compile. One that Triton has cached is not looked at."""
    find_carries = CodeGenerator._find_carries

    def checked(generator: Any, loop: Any, before: dict[str, Any], *rest: Any, **more: Any) -> Any:
        found = carried, first_values, _ = find_carries(generator, loop, before, *rest, **more)
        names = (n for line in loop.body for n in ast.walk(line) if isinstance(n, ast.Name))
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        for name in assigned & before.keys() - set(carried):
            if any(value in first_values for value in flatten_values_to_ir([before[name]])):
                raise ValueError(
                    f"the loop does not carry {name}; give it a first value of its own"
                )
        return found

    with mock.patch.object(CodeGenerator, "_find_carries", checked):
        yield
