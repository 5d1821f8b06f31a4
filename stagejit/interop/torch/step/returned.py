"""Tells from the bytecode whether a number goes straight to `return`, as in `return loss.item(), other`."""

import dis
from collections.abc import Sequence
from types import FrameType
from typing import Any

_BUILDERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
# These touch nothing on the stack but their own operands, so their net effect shows whether they reach the number.
_CALLING = ("LOAD_", "PUSH_NULL", "PRECALL", "CALL", "KW_NAMES", "EXTENDED_ARG", "NOP")
_HARMLESS = (*_CALLING, "BINARY_", "UNARY_", "COMPARE_OP", "BUILD_SLICE", "BUILD_TUPLE")
_READING_VARIABLES = {"locals", "vars", "eval", "exec"}


class Count(int):
    """An integer on its way to `return`. Equal small integers are one object, so a plain one couldn't be recognised."""


def without_counts(result: Any) -> Any:
    """The step's result as its caller should get it. A `Count` is the result itself, or one of its items."""

    def plain(value: Any) -> Any:
        return int(value) if type(value) is Count else value

    if type(result) is dict and Count in map(type, result.values()):
        return {key: plain(value) for key, value in result.items()}
    if type(result) in (tuple, list) and Count in map(type, result):
        return type(result)(map(plain, result))
    return plain(result)


def is_only_returned(frame: FrameType) -> bool:
    """Whether the result of the call that `frame` is making is returned unread, from the stack or from a variable.

    An operator that replaces it by another number isn't noticed here. The caller checks that the very object is among
    the results.
    """
    steps = list(dis.get_instructions(frame.f_code))
    at = max(at for at, step in enumerate(steps) if step.offset <= frame.f_lasti)
    at += steps[at].opname == "PRECALL"  # Python 3.11 makes some calls from the instruction before `CALL`
    if steps[at].opname != "CALL":
        return False
    if steps[at + 1].opname != "STORE_FAST":
        return _returns_the_top(steps[at + 1 :])
    uses = [other for other, step in enumerate(steps) if other != at + 1 and steps[at + 1].argval in _variables(step)]
    if not uses or not _READING_VARIABLES.isdisjoint(frame.f_code.co_names):
        return False
    return all(_is_single_load(steps[use]) and _returns_the_top(steps[use + 1 :]) for use in uses)


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    """The local variables that it uses. From Python 3.13 on, one instruction may use two."""
    return () if "_FAST" not in step.opname else step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _is_single_load(step: dis.Instruction) -> bool:
    return step.opname.startswith("LOAD_FAST") and len(_variables(step)) == 1


def _returns_the_top(steps: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions leave the value on top of the stack unread until they return it."""
    above = 0  # how many values lie above it on the stack
    for step, following in zip(steps, [*steps[1:], steps[-1]]):
        if step.opname == "RETURN_VALUE" or (step.opname in _BUILDERS and following.opname == "RETURN_VALUE"):
            return True
        before, above = above, above + dis.stack_effect(step.opcode, step.arg)
        reads_it = above == 0 and (before > 0 or step.opname != "NOP")
        if above < 0 or reads_it or not step.opname.startswith(_HARMLESS):
            return False
    return False
