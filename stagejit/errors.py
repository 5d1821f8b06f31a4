"""One class for each kind of mistake, each a subclass of the matching built-in."""

import os
import sys
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
ARRAY_LIBRARIES = ("numpy", "scipy", "pandas")  # what their code does to a tensor is reported at the user's call
_PASSED_THROUGH = (*ARRAY_LIBRARIES, "functools", "contextlib")  # the last two call our own code back


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((_PACKAGE, "<stagejit"))


def user_frame() -> FrameType:
    """The innermost frame that belongs to the user."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        if not is_ours(frame) and frame.f_globals.get("__name__", "").partition(".")[0] not in _PASSED_THROUGH:
            break
        frame = frame.f_back
    return frame


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_line() -> str:
    """`file:line` of the innermost frame that belongs to the user."""
    return line_of(user_frame())


class UnsupportedError(NotImplementedError, TypeError):
    """A NumPy function, argument or dtype that stagejit doesn't cover."""


class ComplexError(UnsupportedError):
    """Code that is written for real numbers met a complex one. `Tensor` then looks for a rule for complex numbers."""


class GradientError(RuntimeError):
    """A gradient was asked for that the tape can't give."""


class DerivativeOrderError(GradientError):
    """A compiled function was differentiated more often than its `nderivs` allows."""


class ConversionError(RuntimeError, TypeError):
    """Turning a tensor into an ndarray or a number would silently cut its gradient."""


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
