"""Decides when turning a tensor into a number or an ndarray is refused, because it would silently cut a gradient."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np

from stagejit.eager.call_sites import module_of, site_of
from stagejit.eager.context import DIFFERENTIATING, GRAD_ENABLED
from stagejit.eager.diagnosis import (
    Diagnosis,
    diagnose,
    frames_called_by,
    is_array_library,
    library_call,
    module_name,
    python_conversion,
    reached_from,
)
from stagejit.eager.engine import history
from stagejit.eager.handle import Handle
from stagejit.eager.interception import in_compiled_function, innermost
from stagejit.eager.remedies import CUSTOM_FUNCTION, ON_DATA, remedy_for
from stagejit.eager.tape import Edge, TapeNode, Var
from stagejit.errors import (
    ConversionError,
    TracingError,
    UnsupportedError,
    line_of,
    user_frame,
    user_line,
)
from stagejit.modes import Mode

# The tape's nodes for the arguments of every transform whose function is running. It is shared by all threads, and
# not a context variable, since such a function may start a thread.
TRANSFORMED: set[TapeNode] = set()

# The errors that we raised while a library's code was running, keyed by the user's instruction that called the library.
_REFUSALS: ContextVar[dict[tuple[CodeType, int], Exception] | None] = ContextVar("refusals", default=None)
_Error = TypeVar("_Error", bound=Exception)

# While a `Function` runs, the values that it has turned into numbers or ndarrays.
CONVERTED: ContextVar[list[Var] | None] = ContextVar("converted", default=None)

# SciPy's solvers that compute their answer from the tensors, and so give a gradient. The key is the function that makes
# the comparisons, and the value says when that gradient misleads.
_DIFFERENTIABLE_SOLVERS = {
    "newton": "which is 0 if it starts at the root",
    "_minimize_scalar_bounded": "which is the minimum's only if the last of them fit a parabola",
}
_TO_PASS = "If no gradient is wanted, pass t.item() or t.numpy()."
_TO_CUT = "If no gradient is wanted, call .detach() on the tensor first."


class listing_conversions(Mode, variables=(CONVERTED,)):
    """Appends to a list each value that a block turns into numbers or an ndarray."""


def noted(refusal: _Error) -> _Error:
    """Remembers an error that is about to be raised, so that `with_plain_refusals` finds it if a library hides it."""
    if (refusals := _REFUSALS.get()) is not None:
        user = user_frame()
        refusals[user.f_code, user.f_lasti] = refusal
    return refusal


def _cut_error(what: str) -> ConversionError:
    diagnosis = diagnose()
    message = (
        f"{line_of(user_frame())}: {diagnosis.action} {what}, "
        f"which would cut its gradient.{reached_from()} {diagnosis.remedy} {_TO_CUT}"
    )
    return noted(ConversionError(message))


def array_cuts_gradient() -> ConversionError:
    return _cut_error("turns a tensor that requires grad into an ndarray")


def array_leaves_trace() -> TracingError:
    explicit = Diagnosis(".numpy()", "Compute with the tensor itself, or move this code into an sj.Function.")
    action, remedy = explicit if site_of(user_frame()).text.endswith(".numpy") else diagnose()
    message = (
        f"{action} turns a traced tensor into an ndarray, which would freeze its value into the compiled function, "
        f"or drop its batch under vmap.{reached_from()} {remedy}"
    )
    return noted(TracingError(message))


def unsupported(function: str, is_scipys: bool = False) -> UnsupportedError:
    """The error for a NumPy function that tensors lack. The user may have called it only through another function."""
    user, problem = user_frame(), f"{function} is not supported on stagejit tensors"
    if not any(map(is_array_library, frames_called_by(user))):
        remedy = remedy_for("scipy.special", function.split()[-1]) if is_scipys else f"{CUSTOM_FUNCTION} {ON_DATA}"
        return UnsupportedError(f"{line_of(user)}: {problem}. {remedy}")
    action, remedy = diagnose()
    return UnsupportedError(f"{line_of(user)}: {action} can't take tensors, since {problem}. {remedy}")


def no_derivative(function: Any) -> Exception:
    """The error for a function that can only compute on a tensor's data, and was given one that requires grad."""
    module, name = module_of(function), getattr(function, "__name__", "this function")
    remedy = remedy_for(module, name) if module.startswith(("numpy.random", "scipy")) else CUSTOM_FUNCTION
    problem = f"{name} is not supported on a tensor that requires grad, since it has no derivative here"
    return UnsupportedError(f"{user_line()}: {problem}. {remedy} {_TO_CUT}")


def stand_in_for_sparse(caller: FrameType | None, is_scalar: bool) -> np.ndarray | None:
    """What a tensor converts to, if `caller` is SciPy's code for a sparse matrix times that tensor. Otherwise None.

    SciPy has no protocol for handing a product over. It converts the operand only to see whether it is like an array,
    and leaves the operator to an operand that gives a 0-d array of objects.
    """
    if caller is None or not module_name(caller).startswith("scipy.sparse._"):
        return None
    if (name := caller.f_code.co_name) == "dot":  # this would refuse such an operand, and goes on to `@` with any other
        return np.empty(0)
    in_sparse = takewhile(lambda step: module_name(step[0]).startswith("scipy.sparse._"), traceback.walk_stack(caller))
    is_scaling = is_scalar and any(frame.f_code.co_name in ("__mul__", "__truediv__") for frame, _ in in_sparse)
    return np.empty((), object) if is_scaling or name == "_matmul_dispatch" else None


def sparse_operand() -> UnsupportedError:
    return UnsupportedError(f"{user_line()}: a tensor can't meet a sparse array. {remedy_for('scipy.sparse', '')}")


def may_be_differentiating() -> bool:
    """Whether a conversion could be refused at all. This quick test spares plain eager code the checks below."""
    return bool(TRANSFORMED or in_compiled_function()) and GRAD_ENABLED.get()


def is_transformed(edges: Sequence[Edge]) -> bool:
    """Whether a running transform is taking a gradient through any of these values."""
    arguments = TRANSFORMED.copy()
    return bool(arguments) and not arguments.isdisjoint(history(edges, min(node.order for node in arguments)))


def check_number(edge: Edge | None, caller: FrameType, is_explicit: bool) -> None:
    """Raises or warns if the code in `caller` would cut a gradient by turning the value at `edge` into a number.

    `is_explicit` means that it called `.item()` or `.tolist()`. A conversion that the user wrote is allowed, since it
    may be meant to stop the gradient. One that a library makes is refused.
    """
    if is_explicit and not is_array_library(caller):
        return
    if edge is None:
        if in_compiled_function() and python_conversion(caller) is None:
            innermost().note_requires_grad_read()  # a call in which the value does require grad must be refused
        return
    own = python_conversion(caller)
    if own is None and (in_compiled_function() or is_transformed([edge])):
        raise _cut_error("turns a tensor that requires grad into a number")
    if DIFFERENTIATING.get():
        action, remedy = (own, "Use NumPy's functions, or .item() if you want only the number.") if own else diagnose()
        warnings.warn(f"{action} cuts a gradient, since it turns a tensor into a number. {remedy}", stacklevel=4)


def check_array_api_number(caller: FrameType) -> None:
    """Raises if the code in `caller` turns a tensor that requires grad into a number for an Array API function.

    The plain tape allows such a conversion elsewhere. Here the result would be a tensor with only part of its gradient.
    SciPy always names the namespace in which it computes `xp`.
    """
    for frame, _ in takewhile(lambda step: is_array_library(step[0]), traceback.walk_stack(caller)):
        if getattr(frame.f_locals.get("xp"), "__name__", None) == "stagejit.numpy":
            raise _cut_error("turns a tensor that requires grad into a number")


def check_comparison(edges: Sequence[Edge], caller: FrameType) -> None:
    """Raises or warns if `caller` is one of SciPy's solvers, and compares values that require grad, at `edges`.

    A solver that steers by comparisons, as `golden` does, never converts a tensor, and yet its answer has no gradient.
    `newton` and `fminbound` give the gradient of their steps, which is usually that of the answer, so they only warn.
    """
    if not module_name(caller).startswith("scipy.optimize."):
        return
    if edges and (in_compiled_function() or is_transformed(edges)):
        if (caveat := _DIFFERENTIABLE_SOLVERS.get(caller.f_code.co_name)) is None:
            raise _cut_error("searches by comparing tensors that require grad")
        action, remedy = diagnose()
        warnings.warn(f"{user_line()}: {action} gives the gradient of its steps, {caveat}. {remedy}", stacklevel=1)
    innermost().note_requires_grad_read()  # a call in which other values require grad must be checked again


class _collecting(Mode, variables=(_REFUSALS,)):
    """Collects in a dict the errors that are `noted` during a block."""


def _explain_rejection(error: Exception) -> None:
    """Adds a note to the error of a library that was passed a tensor, and rejected it without trying to convert it."""
    steps = list(traceback.walk_tb(error.__traceback__))
    inside = [frame for frame, _ in takewhile(lambda step: is_array_library(step[0]), reversed(steps))][::-1]
    if not inside or hasattr(error, "__notes__") or not isinstance(error, TypeError | ValueError):
        return
    user, line = steps[-len(inside) - 1]
    is_given_a_tensor = any(isinstance(x, Handle) for x in inside[0].f_locals.values())
    if is_given_a_tensor and not module_name(user).startswith("stagejit"):
        module, name = library_call(inside)
        problem = "was given a tensor, which it may not take for a number or an ndarray"
        error.add_note(f"{user.f_code.co_filename}:{line}: {name} {problem}. {remedy_for(module, name)} {_TO_PASS}")


def with_plain_refusals(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `fn`. If a library call in it fails because we refused a conversion, our error is raised in its place.

    Libraries hide that error behind their own, as NumPy does with "setting an array element with a sequence".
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
