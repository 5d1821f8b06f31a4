"""Works out which of the user's calls is converting a tensor, so that an error can name it and offer a remedy."""

from __future__ import annotations

import math
import sys
import sysconfig
import traceback
from types import FrameType, FunctionType
from typing import NamedTuple

import numpy as np

from stagejit.eager.call_sites import callee_of, module_of, site_of
from stagejit.eager.remedies import ARRAY_TO_FILL, remedy_for
from stagejit.errors import ARRAY_LIBRARIES, line_of, user_frame

_STORING_METHODS = ("fill", "setitem", "__setitem__")
_INDEXED_BUILDERS = {"RClass": "np.r_", "CClass": "np.c_"}
# When only a method's name is known, these classes are searched for it. Each key is a module in the table of remedies.
_METHOD_OWNERS = {"numpy.ndarray": np.ndarray, "numpy.random": np.random.Generator}
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")


class Diagnosis(NamedTuple):
    """What the user did that led to a conversion, and what to do instead."""

    action: str
    remedy: str


_STORE = Diagnosis("storing into an ndarray", ARRAY_TO_FILL)


def module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_array_library(frame: FrameType) -> bool:
    return module_name(frame).partition(".")[0] in ARRAY_LIBRARIES


def frames_called_by(user: FrameType) -> list[FrameType]:
    """The frames between the user's and the caller's, outermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return frames[: frames.index(user)][::-1]


def library_call(frames: list[FrameType]) -> tuple[str, str]:
    """The module and name of the library function that the user called, skipping decorators and private helpers."""
    public = [x for x in frames if "<" not in x.f_code.co_qualname and "._lib." not in module_name(x)]
    frame = (public or frames)[0]
    name, instance = frame.f_code.co_name, frame.f_locals.get("self")
    if instance is not None:
        instance = getattr(instance, "dist", instance)  # SciPy's frozen distributions hold the one that has the name
        owner = type(instance).__name__.removesuffix("_gen").removesuffix("_frozen")
        name = _INDEXED_BUILDERS.get(owner, owner) if name.startswith("__") else f"{owner}.{name}"
    if module_name(frame) == "numpy._core._methods":  # the parts of ndarray's methods that are written in Python
        return "numpy.ndarray", name.lstrip("_")
    return module_name(frame), name


def diagnose() -> Diagnosis:
    """Explains the conversion under way, from the user's current instruction and the frames that it called."""
    user = user_frame()
    site, callee = site_of(user), callee_of(user)
    frames = [x for x in frames_called_by(user) if is_array_library(x)]
    # The callee's own name is preferred where it is known, since a decorator or a dispatcher hides it from the frames.
    if frames and not (isinstance(callee, FunctionType) and "." not in callee.__qualname__):
        module, name = library_call(frames)
    elif site.kind == "store" or getattr(callee, "__name__", None) == "setitem":
        return _STORE
    elif site.kind == "index":
        return Diagnosis(
            "indexing an ndarray with a tensor",
            "Make the array a tensor: `sj.tensor(array)[t]`, or make it with stagejit.numpy.",
        )
    elif site.kind == "operator" and site.text.endswith("="):
        remedy = f"Write `array = array {site.text[:-1]} t`, or make the array with stagejit.numpy."
        return Diagnosis(f"`array {site.text} t`", remedy)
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
    else:  # the user may have imported the function under another name
        action = site.text if site.text.endswith(name) or name.startswith("_") else f"{site.text} ({name})"
    return Diagnosis(action, remedy_for(module, name))


def reached_from() -> str:
    """If an installed package made the call, a sentence that gives the user's line which called that package."""
    inner = outer = user_frame()
    while outer.f_code.co_filename.startswith(_INSTALLED) and outer.f_back is not None:
        outer = outer.f_back
    site = site_of(outer)
    if outer is inner or module_name(outer).startswith(("stagejit", "<")):
        return ""
    return f" It was reached from {site.text if site.kind == 'call' and site.text else 'the code'} at {line_of(outer)}."


def python_conversion(frame: FrameType) -> str | None:
    """Names the call, such as `float()` or `math.sin`, by which this frame converts a tensor with Python's own means.

    It is None if an array or a library makes the conversion, since the user may then not know of it.
    """
    site, callee = site_of(frame), callee_of(frame)
    method = getattr(callee, "__name__", site.text.rpartition(".")[2])
    if is_array_library(frame) or site.kind == "store" or method in _STORING_METHODS:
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
