"""Inspects the stack frames of a running trace, without running any of their code."""

import io
import sys
from types import FrameType, FunctionType
from typing import Any

from stagejit.closure.captured.bytecode import Operand
from stagejit.closure.captured.libraries import Author, author_of_module, package_of
from stagejit.holders import ABSENT, closure_variables, is_a, own_dict

# These packages only send messages out, so nothing that they call can affect the result.
_MESSAGE_PACKAGES = {"logging", "warnings", "_py_warnings", "loguru", "structlog", "pdb"}
# These functions look at the disk, but return nothing.
_FOLDER_MAKERS = {("os", "makedirs"), ("pathlib", "mkdir"), ("pathlib._local", "mkdir")}
IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")


def author_of_frame(frame: FrameType) -> Author:
    return author_of_module(frame.f_globals.get("__name__"))


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_side_task(frame: FrameType) -> bool:
    """Whether the frame does work that gives the function nothing back: printing, logging, importing, finalising."""
    code, module = frame.f_code, frame.f_globals.get("__name__")
    if code.co_name in ("write", "flush") and code.co_argcount:  # a notebook's output stream is written in Python
        stream = frame.f_locals.get(code.co_varnames[0])
        return stream is sys.stdout or stream is sys.stderr or is_a(stream, io.IOBase)
    if (module, code.co_name) in _FOLDER_MAKERS:
        return True
    is_message = package_of(module) in _MESSAGE_PACKAGES and author_of_module(module) is Author.REPORTER
    return is_message or module in IMPORTERS or code.co_name == "__del__"


def value_of(names: Operand, frame: FrameType) -> Any:
    """The value of `variable.a.b` in `frame`. If only running code could tell, gives `object`, meaning "any value"."""
    subject = frame.f_locals.get(names[0], frame.f_globals.get(names[0], ABSENT)) if names else ABSENT
    for name in names[1:]:
        subject = (own_dict(subject) or {}).get(name, ABSENT)
    return object if subject is ABSENT else subject


def is_accessor(frame: FrameType) -> bool:
    """Whether a method of a plotting or logging library returns something, such as the value of a slider."""
    code = frame.f_code
    if not code.co_argcount:
        return False
    member = getattr(type(frame.f_locals.get(code.co_varnames[0])), code.co_name, None)
    return is_a(member, property) or code.co_name.lstrip("_").startswith(("get", "is", "contains"))


def has_cells_of(function: FunctionType, frame: FrameType) -> bool:
    """Whether `frame` may be a call of this very function, and not of another closure with the same code."""
    variables = frame.f_locals
    return all(x is variables.get(name) for name, x in closure_variables(function).items())
