"""What a running frame is doing: storing into an array, applying an operator, or calling some function.

A function that is written in C has no frame, so `float(t)`, `out[0] = t` and `np.fromiter(...)` all reach
`Tensor.__float__` straight from the user's frame. Only that frame's current instruction tells them apart. It is read
from the bytecode, since the source may be unavailable.
"""

from __future__ import annotations

import dis
import inspect
from collections import ChainMap
from collections.abc import Sequence
from functools import lru_cache, partial
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, Literal, NamedTuple

_CALLS = {"PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NEVER_FALLS_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_LOADS_A_VARIABLE = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_LOADS_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_MAKES_NO_VALUE = ("POP_", "JUMP_", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "KW_NAMES", "PUSH_NULL")


class Site(NamedTuple):
    """`text` is an operator's symbol, or a callee as it was written, such as `np.array`.

    If the callee is an expression that is more than names and dots, only the method's name is known, as in `.fill`.
    """

    kind: Literal["call", "store", "index", "operator", "other"]
    text: str = ""


def _depth_after(instruction: dis.Instruction, depth: int, jump: bool = False) -> int:
    return depth + dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _stack_depths(instructions: Sequence[dis.Instruction]) -> list[int]:
    """The depth of the value stack before each instruction.

    An exception handler is counted from zero, which is enough, since its depths are compared only with each other.
    """
    jumped_to: dict[int, int] = {}
    depths, depth = [], 0
    for each in instructions:
        depths.append(depth := jumped_to.get(each.offset, depth))
        if each.opcode in _JUMPS:
            jumped_to[each.argval] = _depth_after(each, depth, jump=True)
        depth = 0 if each.opname.startswith(_NEVER_FALLS_THROUGH) else _depth_after(each, depth)
    return depths


def _callee_text(instructions: Sequence[dis.Instruction]) -> str:
    """How the callee of the last instruction, which is a call, was written.

    The callee takes two slots of the stack, of which the first later gets the result. The instructions that filled
    those slots spell its name.
    """
    depths = _stack_depths(instructions)
    slot = _depth_after(instructions[-1], depths[-1]) - 1
    lowest = [depth - (each.opname == "STORE_FAST_LOAD_FAST") for each, depth in zip(instructions, depths)]
    start = max((at for at, depth in enumerate(lowest) if depth <= slot), default=0)
    steps = [
        (each, _depth_after(each, depth))
        for each, depth in zip(instructions[start:-1], depths[start:])
        if each.opname != "PRECALL" and not each.opname.startswith(_MAKES_NO_VALUE)
    ]
    while steps and steps[-1][1] > slot + 2:  # these compute the arguments
        steps.pop()
    attributes: list[str] = []
    while steps and steps[-1][0].opname in _LOADS_AN_ATTRIBUTE:
        attributes.insert(0, steps.pop()[0].argval)
    if len(steps) == 1 and (load := steps[0][0]).opname.startswith(_LOADS_A_VARIABLE):
        # From Python 3.13 on, one instruction may name two variables.
        return ".".join([load.argval[-1] if isinstance(load.argval, tuple) else load.argval, *attributes])
    return f".{attributes[-1]}" if attributes else ""


@lru_cache(256)
def _site_at(code: CodeType, offset: int) -> Site:
    instructions = list(dis.get_instructions(code))
    at = max(index for index, each in enumerate(instructions) if each.offset <= offset)
    name, symbol = instructions[at].opname, instructions[at].argrepr
    if name in _CALLS:
        while instructions[at].opname in ("PRECALL", "EXTENDED_ARG"):  # Python 3.11 makes some calls a step early
            at += 1
        return Site("call", _callee_text(instructions[: at + 1]))
    if name in ("STORE_SUBSCR", "STORE_SLICE"):
        return Site("store")
    if name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, symbol) == ("BINARY_OP", "[]"):
        return Site("index")
    if name == "BINARY_OP":
        return Site("operator", symbol)
    return Site("other")


def site_of(frame: FrameType) -> Site:
    return _site_at(frame.f_code, frame.f_lasti)


def callee_of(frame: FrameType) -> Any:
    """What the frame is calling, or None if that can't be found without running the user's code again."""
    site = site_of(frame)
    variable, *attributes = site.text.split(".") if site.kind == "call" else [""]
    found = ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins).get(variable)
    for attribute in attributes:
        holder, found = found, inspect.getattr_static(found, attribute, None)
        if isinstance(found, MemberDescriptorType | staticmethod):
            found = found.__get__(holder)
    while isinstance(found, partial):
        found = found.func
    return found


def module_of(callee: Any) -> str:
    """The name of the module that defines a function, a class, or a method of a class that is written in C."""
    if type(callee).__name__ == "fortran":  # f2py's routines, such as SciPy's BLAS, name no module
        return "f2py"
    owner = getattr(callee, "__objclass__", None) or type(getattr(callee, "__self__", callee))
    return getattr(callee, "__module__", None) or owner.__module__
