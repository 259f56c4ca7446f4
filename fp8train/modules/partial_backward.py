"""Backward passes that ask for only some gradients, as zero-bubble pipeline schedules make them.

Such a schedule runs each node twice: for the input's gradient, and later for the parameters'.
`ctx.needs_input_grad` is fixed in forward, so only the engine knows what this pass is for.

Each pass casts the one copy of the gradient that its GEMM reads. No cast is kept in between, since
the second pass may bring another gradient, and comparing the two would need the host.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fp8train.scaling.caster import Kind


def wanted_gradients(ctx: Any) -> Sequence[bool]:
    """`ctx.needs_input_grad`, less what this pass would discard. A compiled pass makes them all."""
    if torch.compiler.is_compiling():
        return ctx.needs_input_grad
    running: Any = torch._C._current_autograd_node()
    if running is not ctx:  # called by hand, within a pass that knows nothing of this node
        return ctx.needs_input_grad
    needed = ctx.needs_input_grad
    wanted, index = list(needed), -1
    for node, _ in ctx.next_functions:
        if node is not None:  # there is one for each argument that needs a gradient, in order
            index = needed.index(True, index + 1)
            try:
                wanted[index] = torch._C._will_engine_execute_node(node)
            except RuntimeError:
                # The engine refuses to answer for a leaf whose gradient `autograd.grad` returns.
                wanted[index] = True
    return wanted


def caster_for_pass(
    ctx: Any, caster: Kind, gemms: tuple[bool, bool], possible: tuple[bool, bool], casts: bool
) -> Kind:
    """What casts the gradient, so that two passes leave the bits and the state that one would.

    `gemms` says whether this pass runs `grad_input` and `grad_weight`, and `possible` whether a
    whole pass would. `casts` says whether it quantizes the gradient.
    """
    if torch.compiler.is_compiling():
        return caster
    left_out, second = vars(ctx).get("left_out", (None, None))
    if left_out is not None and gemms[left_out]:
        del ctx.left_out
        return second
    if gemms[0] != gemms[1] and all(possible):
        ctx.left_out = gemms.index(False), caster.for_second_pass(casts)
    return caster
