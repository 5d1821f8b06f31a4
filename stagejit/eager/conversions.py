"""When turning a tensor into a number or an ndarray is refused, and the messages that name the call which did it."""

from __future__ import annotations

import math
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import takewhile
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stagejit.eager.call_sites import callee_of, module_of, site_of
from stagejit.eager.context import DIFFERENTIATING, GRAD_ENABLED
from stagejit.eager.engine import history
from stagejit.eager.handle import Handle
from stagejit.eager.interception import in_compiled_function, innermost
from stagejit.eager.remedies import ARRAY_TO_FILL, CUSTOM_FUNCTION, remedy_for
from stagejit.eager.tape import Edge, TapeNode, Var
from stagejit.errors import (
    ARRAY_LIBRARIES,
    ConversionError,
    TracingError,
    UnsupportedError,
    line_of,
    user_frame,
    user_line,
)
from stagejit.modes import Mode

# The arguments of the transforms whose functions are running. Not a context variable: one may start a thread.
TRANSFORMED: set[TapeNode] = set()

# The refusals that were raised into a library's code, by the user's instruction that called that code.
_REFUSALS: ContextVar[dict[tuple[CodeType, int], Exception] | None] = ContextVar("refusals", default=None)
_Error = TypeVar("_Error", bound=Exception)

# While a `Function` runs, the values that it has turned into numbers or ndarrays.
CONVERTED: ContextVar[list[Var] | None] = ContextVar("converted", default=None)

_STORING_METHODS = ("fill", "setitem", "__setitem__")
_INDEXED_BUILDERS = {"RClass": "np.r_", "CClass": "np.c_"}
# For a method of which only the name is known, the likely classes, by their part of the remedies.
_METHOD_OWNERS = {"numpy.ndarray": np.ndarray, "numpy.random": np.random.Generator}
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
# By the function of SciPy's that makes the comparisons. These compute their answers from the tensors.
_DIFFERENTIABLE_SOLVERS = {
    "newton": "which is 0 if it starts at the root",
    "_minimize_scalar_bounded": "which is the minimum's only if the last of them fit a parabola",
}
_TO_PASS = "If no gradient is wanted, pass t.item() or t.numpy()."
_TO_CUT = "If no gradient is wanted, call .detach() on the tensor first."


class listing_conversions(Mode, variables=(CONVERTED,)):
    """Appends to a list each value that a block turns into numbers or an ndarray."""


class Culprit(NamedTuple):
    """What the user did that led to a conversion, and what to do instead."""

    action: str
    remedy: str


_STORE = Culprit("storing into an ndarray", ARRAY_TO_FILL)


def _module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_array_library(frame: FrameType) -> bool:
    return _module_name(frame).partition(".")[0] in ARRAY_LIBRARIES


def _frames_called_by(user: FrameType) -> list[FrameType]:
    """From the outermost to this one."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return frames[: frames.index(user)][::-1]


def _library_call(frames: list[FrameType]) -> tuple[str, str]:
    """The module and the name of the outermost of these functions that is neither a decorator's nor a helper."""
    public = [x for x in frames if "<" not in x.f_code.co_qualname and "._lib." not in _module_name(x)]
    frame = (public or frames)[0]
    name, instance = frame.f_code.co_name, frame.f_locals.get("self")
    if instance is not None:
        instance = getattr(instance, "dist", instance)  # a frozen distribution's
        owner = type(instance).__name__.removesuffix("_gen").removesuffix("_frozen")
        name = _INDEXED_BUILDERS.get(owner, owner) if name.startswith("__") else f"{owner}.{name}"
    if _module_name(frame) == "numpy._core._methods":  # the parts of ndarray's methods that are written in Python
        return "numpy.ndarray", name.lstrip("_")
    return _module_name(frame), name


def _culprit() -> Culprit:
    """Of the conversion that is under way, judged from the user's current instruction and the frames below it."""
    user = user_frame()
    site, callee = site_of(user), callee_of(user)
    frames = [x for x in _frames_called_by(user) if _is_array_library(x)]
    # A decorator or a dispatcher hides a function's name from its frames.
    if frames and not (isinstance(callee, FunctionType) and "." not in callee.__qualname__):
        module, name = _library_call(frames)
    elif site.kind == "store" or getattr(callee, "__name__", None) == "setitem":
        return _STORE
    elif site.kind == "index":
        return Culprit("indexing an ndarray with a tensor", "Make the array a tensor: `sj.tensor(array)[t]`.")
    elif site.kind == "operator" and site.text.endswith("="):
        remedy = f"Write `array = array {site.text[:-1]} t`, or start from a tensor, such as np.zeros_like(t)."
        return Culprit(f"`array {site.text} t`", remedy)
    elif callee is None:
        name = site.text.rpartition(".")[2]
        module = next((x for x, kind in _METHOD_OWNERS.items() if site.text[:1] == "." and hasattr(kind, name)), "")
    else:
        module, name = module_of(callee), getattr(callee, "__name__", type(callee).__name__).split()[-1]
        if getattr(callee, "__objclass__", type(getattr(callee, "__self__", None))) is np.ndarray:
            module = "numpy.ndarray"
    if site.kind == "operator":
        action = f"`{name} {site.text} tensor`"
    elif not site.text.partition(".")[0]:
        action = name or "this call"
    else:  # the user may have another name for it
        action = site.text if site.text.endswith(name) or name.startswith("_") else f"{site.text} ({name})"
    return Culprit(action, remedy_for(module, name))


def _reached_from() -> str:
    """If an installed package made the call, a sentence that gives the user's line which called that package."""
    inner = outer = user_frame()
    while outer.f_code.co_filename.startswith(_INSTALLED) and outer.f_back is not None:
        outer = outer.f_back
    site = site_of(outer)
    if outer is inner or _module_name(outer).startswith(("stagejit", "<")):
        return ""
    return f" It was reached from {site.text if site.kind == 'call' and site.text else 'the code'} at {line_of(outer)}."


def noted(refusal: _Error) -> _Error:
    """Tells `with_plain_refusals` of an error that is about to be raised into a library's code."""
    if (refusals := _REFUSALS.get()) is not None:
        user = user_frame()
        refusals[user.f_code, user.f_lasti] = refusal
    return refusal


def _cut_error(deed: str) -> ConversionError:
    culprit = _culprit()
    message = (
        f"{line_of(user_frame())}: {culprit.action} {deed}, "
        f"which would cut its gradient.{_reached_from()} {culprit.remedy} {_TO_CUT}"
    )
    return noted(ConversionError(message))


def array_cuts_gradient() -> ConversionError:
    return _cut_error("turns a tensor that requires grad into an ndarray")


def array_leaves_trace() -> TracingError:
    explicit = Culprit(".numpy()", "Compute with the tensor itself, or move this code into an sj.Function.")
    action, remedy = explicit if site_of(user_frame()).text.endswith(".numpy") else _culprit()
    message = (
        f"{action} turns a traced tensor into an ndarray, which would freeze its value into the compiled function, "
        f"or drop its batch under vmap.{_reached_from()} {remedy}"
    )
    return noted(TracingError(message))


def unsupported(function: str) -> UnsupportedError:
    """For a function of NumPy's that tensors lack, which may be deep inside the one that the user called."""
    user, problem = user_frame(), f"{function} is not supported on stagejit tensors"
    if not any(map(_is_array_library, _frames_called_by(user))):
        return UnsupportedError(f"{line_of(user)}: {problem}. {CUSTOM_FUNCTION}")
    action, remedy = _culprit()
    return UnsupportedError(f"{line_of(user)}: {action} can't take tensors, since {problem}. {remedy}")


def sparse_operand() -> UnsupportedError:
    return UnsupportedError(f"{user_line()}: a tensor can't meet a sparse array. {remedy_for('scipy.sparse', '')}")


def may_be_differentiating() -> bool:
    """A quick test, which spares the plain tape the work of `check_number`."""
    return bool(TRANSFORMED or in_compiled_function()) and GRAD_ENABLED.get()


def is_transformed(edges: Sequence[Edge]) -> bool:
    """Whether a running transform is taking a gradient through any of these values."""
    arguments = TRANSFORMED.copy()
    return bool(arguments) and not arguments.isdisjoint(history(edges, min(node.order for node in arguments)))


def _python_conversion(frame: FrameType) -> str | None:
    """The name of what converts a tensor in this frame, unless that is an array's or a library's doing."""
    site, callee = site_of(frame), callee_of(frame)
    method = getattr(callee, "__name__", site.text.rpartition(".")[2])
    if _is_array_library(frame) or site.kind == "store" or method in _STORING_METHODS:
        return None
    if site.kind == "operator" and site.text.startswith("%"):
        return "formatting with %"
    if callee is None:
        if site.text.startswith(".") and not hasattr(math, method):  # as in `objects(...).astype(float)`
            return None
        return "the conversion to a float on this line"
    module = module_of(callee)
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return None
    if module != "builtins":
        return f"{module.lstrip('_')}.{method}"
    return f"{method}()" if callee in (float, complex) else f"the conversion to a float in {method}()"


def check_number(edge: Edge | None, caller: FrameType, is_explicit: bool) -> None:
    """The code in `caller` asks for the value at `edge` as a number; with `is_explicit`, by `.item()` or `.tolist()`.

    The user's own conversion may be meant to stop a gradient, so it is allowed. A library's never is.
    """
    if is_explicit and not _is_array_library(caller):
        return
    if edge is None:
        if in_compiled_function() and _python_conversion(caller) is None:
            innermost().note_requires_grad_read()  # a call in which the value does require grad must be refused
        return
    own = _python_conversion(caller)
    if own is None and (in_compiled_function() or is_transformed([edge])):
        raise _cut_error("turns a tensor that requires grad into a number")
    if DIFFERENTIATING.get():
        action, remedy = (own, "Use NumPy's functions, or .item() if you want only the number.") if own else _culprit()
        warnings.warn(f"{action} cuts a gradient, since it turns a tensor into a number. {remedy}", stacklevel=4)


def check_comparison(edges: Sequence[Edge], caller: FrameType) -> None:
    """The code in `caller` compares values, of which those at `edges` require grad.

    A solver that steers by comparisons, as `golden` does, never converts a tensor. Yet its answer has no gradient.
    `newton` and `fminbound` have the gradient of their steps, which is usually the answer's, so they only warn.
    """
    if not _module_name(caller).startswith("scipy.optimize."):
        return
    if edges and (in_compiled_function() or is_transformed(edges)):
        if (caveat := _DIFFERENTIABLE_SOLVERS.get(caller.f_code.co_name)) is None:
            raise _cut_error("searches by comparing tensors that require grad")
        action, remedy = _culprit()
        warnings.warn(f"{user_line()}: {action} gives the gradient of its steps, {caveat}. {remedy}", stacklevel=1)
    innermost().note_requires_grad_read()  # a call in which other values require grad must be checked again


class _collecting(Mode, variables=(_REFUSALS,)):
    """Notes a block's refusals in a dict."""


def _explain_rejection(error: Exception) -> None:
    """Adds a note to the error of a library that was passed a tensor, and rejected it without trying to convert it."""
    steps = list(traceback.walk_tb(error.__traceback__))
    inside = [frame for frame, _ in takewhile(lambda step: _is_array_library(step[0]), reversed(steps))][::-1]
    if not inside or hasattr(error, "__notes__") or not isinstance(error, TypeError | ValueError):
        return
    user, line = steps[-len(inside) - 1]
    is_given_a_tensor = any(isinstance(x, Handle) for x in inside[0].f_locals.values())
    if is_given_a_tensor and not _module_name(user).startswith("stagejit"):
        module, name = _library_call(inside)
        problem = "was given a tensor, which it may not take for a number or an ndarray"
        error.add_note(f"{user.f_code.co_filename}:{line}: {name} {problem}. {remedy_for(module, name)} {_TO_PASS}")


def with_plain_refusals(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `fn`. Where a call within fails because it was refused a conversion, this raises the refusal itself.

    Libraries put errors of their own in its place, as NumPy does with "setting an array element with a sequence".
    """
    refusals: dict[tuple[CodeType, int], Exception] = {}
    try:
        with _collecting(refusals):
            return fn(*args, **kwargs)
    except Exception as error:
        entry = error.__traceback__
        while entry is not None and (entry.tb_frame.f_code, entry.tb_lasti) not in refusals:
            entry = entry.tb_next
        if entry is None:
            _explain_rejection(error)
        if entry is None or error in refusals.values():
            raise
        raise refusals[entry.tb_frame.f_code, entry.tb_lasti].with_traceback(error.__traceback__) from None
