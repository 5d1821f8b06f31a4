"""Recognises hazards: calls whose results no guard can check, such as entropy, clocks, files, streams and threads.

A function that makes such a call runs eagerly, with a warning that names the problem and the fix.
"""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import takewhile
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, NamedTuple

from stagejit.closure.captured.bytecode import VARIABLE_LOADS, call_in_progress
from stagejit.closure.captured.frames import value_of
from stagejit.holders import is_a
from stagejit.tracing.records import NeedsEagerError

USE_OUR_GENERATOR = "draw from sj.random.default_rng() instead"


class UnguardableError(NeedsEagerError):
    """The function depends on something that a replay couldn't check."""


class Hazard(NamedTuple):
    problem: str
    fix: str
    consumes: bool = False  # whether the call can't be undone, so that the trace must stop before it
    counts_in_libraries: bool = False  # False where a library does it for bookkeeping, as JAX reads the clock

    def __str__(self) -> str:
        return f"{self.problem}; {self.fix}"


ENTROPY = Hazard("it takes fresh entropy", f"{USE_OUR_GENERATOR}, or give a seed", counts_in_libraries=True)
CLOCK = Hazard("it reads the clock", "pass the time as an argument, or time the call from outside")
FILE = Hazard("it reads a file", "read it outside, and pass the data", counts_in_libraries=True)
STREAM = Hazard("it takes from a stream", "take the item outside, and pass it as an argument", True, True)
SYSTEM = Hazard("it asks the operating system for something", "ask outside, and pass the answer as an argument")
HIDDEN = Hazard("it uses an object whose state is hidden in compiled code", "pass the values that it needs instead")
THREAD = Hazard("it hands work to another thread or process", "call that code directly", consumes=True)

# Every function and method of these modules is a hazard, but for the harmless ones below.
_BY_MODULE = {
    **dict.fromkeys(["posix", "nt", "resource", "select", "_winapi"], SYSTEM),
    **dict.fromkeys(["_socket", "_ssl", "_sqlite3", "sqlite3", "_queue"], STREAM),
    "time": CLOCK,
    "_uuid": ENTROPY,
    "_posixsubprocess": THREAD,
}
_HARMLESS = {
    *("fspath", "_path_normpath", "_path_splitroot", "_path_splitroot_ex", "cpu_count", "get_terminal_size"),
    *("sleep", "mktime", "putenv", "unsetenv", "mkdir", "write", "fsync", "close", "put", "put_nowait"),
}
_BY_NAME = {
    **dict.fromkeys([("posix", "urandom"), ("nt", "urandom"), ("posix", "getrandom")], ENTROPY),
    **dict.fromkeys([("datetime", "now"), ("datetime", "utcnow"), ("datetime", "today")], CLOCK),
    **dict.fromkeys([("io", "open"), ("_io", "open"), ("numpy", "fromfile")], FILE),
    **dict.fromkeys([("builtins", "input"), ("posix", "read"), ("nt", "read")], STREAM),
}
# Python functions of the standard library, by module and qualified name.
_BY_FUNCTION = {
    ("threading", "Thread.start"): THREAD,
    ("subprocess", "Popen.__init__"): THREAD,
    ("concurrent.futures.thread", "ThreadPoolExecutor.submit"): THREAD,
    ("concurrent.futures.process", "ProcessPoolExecutor.submit"): THREAD,
    ("multiprocessing.pool", "Pool._check_running"): THREAD,
    ("multiprocessing.process", "BaseProcess.start"): THREAD,
    ("multiprocessing.queues", "Queue.get"): STREAM,
    ("multiprocessing.connection", "_ConnectionBase.recv"): STREAM,
    ("multiprocessing.synchronize", "Event.is_set"): SYSTEM,
    ("concurrent.futures._base", "Future.result"): STREAM,
    **{("queue", f"Queue.{name}"): STREAM for name in ("get", "qsize", "empty", "full")},
}
# These modules' objects hold much state that no result depends on, so their attributes are guarded only by name.
SERVICES = ("queue", "concurrent", "subprocess", "socket", "sqlite3", "multiprocessing.pool", "multiprocessing.queues")


def _operands(frame: FrameType) -> Iterator[Any]:
    """The constants and the variables' values in the call that `frame` is making."""
    for step in call_in_progress(frame.f_code, frame.f_lasti):
        if step.name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            yield step.value
        elif step.name in VARIABLE_LOADS:
            yield frame.f_locals.get(step.value, frame.f_globals.get(step.value))


def _opens_for_writing(frame: FrameType) -> bool:
    modes = [x for x in _operands(frame) if type(x) is str and re.fullmatch("[rwax][bt+]{0,2}", x)]
    return bool(modes) and not any("r" in mode or "+" in mode for mode in modes)


def overwrites_entropy(frame: FrameType) -> bool:
    """Whether the entropy is discarded: NumPy takes some for `RandomState(seed)`, and to copy a generator."""
    if frame.f_globals.get("__name__") == "numpy.random._pickle":
        return True
    steps = call_in_progress(frame.f_code, frame.f_lasti)
    makers = [at for at, step in enumerate(steps) if step.value == "RandomState"]
    if not makers or any(step.name.startswith("CALL") for step in steps[makers[-1] :]):
        return False
    seed = steps[makers[-1] + 1 :]
    if not seed or any("JUMP" in step.name for step in seed):
        return False
    first, *others = seed
    if first.name not in VARIABLE_LOADS:
        return isinstance(first.value, int)
    attributes = [step.value for step in takewhile(lambda step: step.name == "LOAD_ATTR", others)]
    return hasattr(value_of((first.value, *attributes), frame), "__index__")


@cache
def _by_name(module: str, name: str) -> Hazard | None:
    return _BY_NAME.get((module.partition(".")[0], name)) or (None if name in _HARMLESS else _BY_MODULE.get(module))


def of_builtin(builtin: BuiltinFunctionType, frame: FrameType | None = None) -> Hazard | None:
    """The hazard of calling this built-in, if any. `frame`, if given, is about to make the call."""
    owner, name = builtin.__self__, builtin.__name__
    if owner is None or is_a(owner, ModuleType):
        module = builtin.__module__ or ""
    else:  # the class that defines the method, which a subclass may have inherited
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        module = next((base.__module__ for base in classes if name in vars(base)), "")
    hazard = _by_name(module, name)
    return None if hazard is FILE and frame is not None and _opens_for_writing(frame) else hazard


def may_reveal_state(method: BuiltinFunctionType) -> bool:
    """Whether a method of an object with hidden state may reveal it. Locking and writing don't, nor do constants."""
    is_silent = method.__name__.startswith(("acquire", "release", "__enter__", "__exit__", "write"))
    return not is_silent and type(method.__self__).__name__ not in ("Struct", "SuperLU")


def of_library_function(frame: FrameType) -> Hazard | None:
    """The hazard, if any, of the library function that is starting in `frame`."""
    function = frame.f_globals["__name__"], frame.f_code.co_qualname
    if function == ("random", "Random.seed") and frame.f_locals["a"] is None:
        return ENTROPY
    return _BY_FUNCTION.get(function)


def of_names(names: set[str]) -> Hazard | None:
    """Guesses from the names in the code that it reads the clock through NumPy or pandas, which do so unreported."""
    is_dated = not names.isdisjoint(("datetime64", "Timestamp", "to_datetime"))
    return CLOCK if is_dated and not names.isdisjoint(("now", "today", "utcnow")) else None


def has_more_to_read(file: io.IOBase) -> bool:
    """Whether the function could read from the file. A file that it can only add to is a log, and is harmless."""
    with suppress(OSError, ValueError):
        if isinstance(file, io.StringIO | io.BytesIO):
            return file.tell() < len(file.getvalue())
        return file.readable() and not file.writable()
    return False
