"""Tells from bytecode whether a call's result goes only into a message, as a time that is printed does."""

from collections.abc import Sequence
from types import CodeType

from stagejit.closure.captured.bytecode import Step, reads_of, step_at, steps_of

_LOGGING_METHODS = ("debug", "info", "warning", "error", "log")
# These build a new value from others, and change none.
_HARMLESS_STEPS = ("LOAD_", "BINARY_OP", "FORMAT_", "CONVERT_VALUE", "BUILD_STRING", "BUILD_TUPLE")
_HARMLESS_CALLS = {
    *("round", "int", "float", "str", "format", "strftime", "isoformat", "total_seconds"),
    *("time", "perf_counter", "monotonic", "process_time", "now", "ctime", "localtime"),
}


def _name_called(code: Sequence[Step], call: int) -> str | None:
    """The name of the function that a call instruction calls.

    The callee takes two places on the stack, below its arguments, and the result ends up in the first of them.
    """
    callee = next((step for step in reversed(code[:call]) if step.depth <= code[call].depth + 1), code[call])
    return callee.value if callee.name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") else None


def _is_harmless(code: Sequence[Step], at: int) -> bool:
    step = code[at]
    if step.name in ("CALL", "CALL_KW"):
        return _name_called(code, at) in _HARMLESS_CALLS
    return step.name.startswith(_HARMLESS_STEPS) and not (step.name == "BINARY_OP" and step.value.endswith("="))


def _past_harmless_steps(code: Sequence[Step], start: int) -> int:
    return next(at for at in range(start, len(code)) if not _is_harmless(code, at))


def _is_message(code: Sequence[Step], call: int) -> bool:
    """Whether the call is a statement that prints or logs."""
    if not code[call].name.startswith("CALL") or code[call + 1].name != "POP_TOP":
        return False
    start = call
    while start and code[start - 1].depth >= code[call].depth:
        start -= 1
    end = start + 1
    while code[end].name in ("LOAD_ATTR", "LOAD_METHOD"):
        end += 1
    names = [str(step.value) for step in code[start:end]]
    has_branch = any("JUMP" in step.name for step in code[start:call])
    is_logging = names[-1] in _LOGGING_METHODS and any("log" in name.lower() for name in names[:-1])
    return not has_branch and (names == ["print"] or is_logging)


def is_only_raised(function_code: CodeType, offset: int) -> bool:
    """Whether the text that is made at `offset` goes straight into the message of a `raise` or an `assert`."""
    code = steps_of(function_code)
    end = _past_harmless_steps(code, step_at(function_code, offset))
    return code[end].name == "CALL" and code[end + 1].name == "RAISE_VARARGS"


def is_only_shown(function_code: CodeType, offset: int) -> bool:
    """Whether the result of the call at `offset` is only printed or logged.

    It is followed through arithmetic, formatting and local variables.
    """
    if not reads_of(function_code).lines.keys().isdisjoint(("locals", "vars", "eval", "exec")):
        return False
    code = steps_of(function_code)
    sources, variables = [step_at(function_code, offset)], set()
    while sources:
        end = _past_harmless_steps(code, sources.pop() + 1)
        step = code[end]
        if step.name == "STORE_FAST" and not code[end + 1].name.startswith("STORE_"):
            if step.value not in variables:
                variables.add(step.value)
                sources += [at for at, x in enumerate(code) if x.name == "LOAD_FAST" and x.value == step.value]
        elif not _is_message(code, end):
            return False
    return True
