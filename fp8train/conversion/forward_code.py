"""Reading a `forward` as a gated MLP, from its bytecode. Nothing of it is run.

Only straight-line code is understood: loads, assignments to locals, positional calls and `*`. Any
other instruction, such as a branch, a `with` or a new Python's, means that it is not recognised.
"""

import dis
import inspect
import types
from typing import Any, NamedTuple

import torch

_IGNORED = {"RESUME", "NOP", "PRECALL", "PUSH_NULL", "COPY_FREE_VARS", "EXTENDED_ARG"}
_CALLS = {"CALL", "CALL_FUNCTION", "CALL_METHOD"}


class GatedForward(NamedTuple):
    """`function` is `self.<down>(silu(self.<gate>(x)) * self.<up>(x))`, and nothing else."""

    function: types.FunctionType
    argument: str
    gate: str
    up: str
    down: str
    activation: str | None  # an attribute that stands where `silu` does, and may be anything
    gate_first: bool  # in the order of calls, on which an adapter's dropout depends


class _Call:
    def __init__(self, callee: Any, *arguments: Any) -> None:
        self.callee, self.arguments = callee, arguments


class _Attribute(NamedTuple):
    name: str  # of `self`


_SELF, _INPUT = object(), object()


def read_gated(function: object) -> GatedForward | None:
    if not isinstance(function, types.FunctionType):
        return None
    code = function.__code__
    variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    # From Python 3.11 on, a `try` leaves no instruction on the path that does not raise.
    guarded = getattr(code, "co_exceptiontable", b"")
    if code.co_argcount != 2 or code.co_kwonlyargcount or variadic or guarded:
        return None
    result, calls = _evaluate(function)
    if len(calls) != 5 or not _is_call(result, calls[3]):
        return None
    product = calls[3]
    if product.callee is not torch.mul or len(product.arguments) != 2:
        return None
    for activation, up in (product.arguments, product.arguments[::-1]):
        for gate in (call for call in calls if call is not up and _is_call(call, _INPUT)):
            if not (_is_call(up, _INPUT) and _is_call(activation, gate, torch.nn.functional.silu)):
                continue
            names = gate.callee.name, up.callee.name, result.callee.name
            own = activation.callee.name if isinstance(activation.callee, _Attribute) else None
            gate_first = calls.index(gate) < calls.index(up)
            return GatedForward(function, code.co_varnames[1], *names, own, gate_first)
    return None


def _is_call(value: Any, argument: Any, *functions: Any) -> bool:
    """Whether `value` calls an attribute of `self`, or one of `functions`, on `argument` alone."""
    return (
        isinstance(value, _Call)
        and (isinstance(value.callee, _Attribute) or any(value.callee is f for f in functions))
        and len(value.arguments) == 1
        and value.arguments[0] is argument
    )


def _evaluate(function: types.FunctionType) -> tuple[Any, list[_Call]]:
    """The returned expression, and all calls in their order; no calls if it is not understood."""
    code = function.__code__
    variables = dict(zip(code.co_varnames, (_SELF, _INPUT), strict=False))
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    stack: list[Any] = []
    calls: list[_Call] = []
    loads = 0  # of attributes of `self`; one that is not called may be a property with an effect
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if "_FAST" in operation and operation.startswith(("LOAD", "STORE")):
            # Python 3.13 joins two of these into one, such as STORE_FAST_LOAD_FAST.
            verbs = [word for word in operation.split("_") if word in ("LOAD", "STORE")]
            for verb, name in zip(verbs, argument if verbs[1:] else [argument], strict=True):
                if verb == "STORE":
                    variables[name] = stack.pop()
                else:
                    stack.append(variables.get(name))
        elif operation == "LOAD_GLOBAL":
            stack.append(function.__globals__.get(argument))
        elif operation == "LOAD_DEREF" and argument in cells:
            stack.append(cells[argument].cell_contents)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and stack[-1] is _SELF:
            stack[-1], loads = _Attribute(argument), loads + 1
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and type(stack[-1]) is types.ModuleType:
            stack[-1] = vars(stack[-1]).get(argument)
        elif operation in _CALLS:
            calls.append(_Call(*stack[-argument - 1 :]))
            stack[-argument - 1 :] = calls[-1:]
        elif operation == "BINARY_MULTIPLY" or (operation, instruction.argrepr) == (
            "BINARY_OP",
            "*",
        ):
            calls.append(_Call(torch.mul, *stack[-2:]))
            stack[-2:] = calls[-1:]
        elif operation == "RETURN_VALUE":
            called = sum(isinstance(call.callee, _Attribute) for call in calls)
            return stack[-1], calls if called == loads else []
        elif operation not in _IGNORED:
            break
    return None, []
