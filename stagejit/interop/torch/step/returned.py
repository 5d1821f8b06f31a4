"""Tells from the bytecode whether a number goes straight to `return`, as in `return loss.item(), other`."""

import dis
from types import FrameType

_BUILDERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
_HARMLESS = ("LOAD_", "PUSH_NULL", "PRECALL", "CALL", "KW_NAMES", "BINARY_OP", "EXTENDED_ARG", "NOP")


def is_only_returned(frame: FrameType) -> bool:
    """Whether the result of the call that `frame` is making stays on the stack, unread, until it is returned.

    An operator that replaces it by another number isn't noticed here. The caller checks that the very object is among
    the results.
    """
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti]
    current = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti][-1]
    if current.opname == "PRECALL":  # Python 3.11 makes some calls from the instruction before `CALL`
        current, *steps = steps
    if current.opname != "CALL":
        return False
    above = 0  # how many values lie above it on the stack
    for step, following in zip(steps, [*steps[1:], steps[-1]]):
        if step.opname == "RETURN_VALUE" or (step.opname in _BUILDERS and following.opname == "RETURN_VALUE"):
            return True
        before, above = above, above + dis.stack_effect(step.opcode, step.arg)
        reads_it = above == 0 and (before > 0 or step.opname != "NOP")
        if above < 0 or reads_it or not step.opname.startswith(_HARMLESS):
            return False
    return False
