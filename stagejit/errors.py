"""One class for each kind of mistake, each a subclass of the matching built-in."""

import os
import sys
import traceback

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("numpy", "scipy"))


def user_line() -> str:
    """`file:line` of the innermost frame that belongs to the user."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        path = frame.f_code.co_filename
        if not path.startswith((_PACKAGE, "<stagejit")) and not any(part in path for part in _LIBRARIES):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def scipy_hint() -> str:
    """What to add to the message when it is a function of `scipy.special` that converts a tensor."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    if any(name.startswith("scipy.special") for name in callers):
        return " Only the ufuncs of scipy.special take tensors: sj.special has logsumexp, softmax and the others."
    return ""


class UnsupportedError(NotImplementedError, TypeError):
    """A NumPy function, argument or dtype that stagejit doesn't cover."""


class GradientError(RuntimeError):
    """A gradient was asked for that the tape can't give."""


class DerivativeOrderError(GradientError):
    """A compiled function was differentiated more often than its `nderivs` allows."""


class ConversionError(RuntimeError, TypeError):
    """Turning a tensor into an ndarray would silently cut its gradient."""


class AliasError(RuntimeError):
    """A write can't be made visible through every view of a tensor."""


class DeviceError(RuntimeError):
    """Tensors on different devices met, or a device can't be used."""


class TracingError(RuntimeError, TypeError):
    """The function did something that a trace can't replay."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{user_line()}: {problem}")


class LintError(ValueError):
    """A graph is malformed."""


class VerificationError(AssertionError):
    """`verify` found a wrong value or gradient."""
