"""Process-wide settings of libraries, such as `np.geterr()`.

The search can't reach where they are stored, so the guard calls the library's getter again and compares the answer.
"""

import abc
import decimal
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any

from stagejit.closure.captured.libraries import Author, author_of_class, author_of_module, package_of

Getter = Callable[[], Any]

_BUILTIN_GETTERS = {
    *("getpid", "getcwd", "getrecursionlimit", "get_ident"),
    *("get_default_dtype", "get_num_threads", "is_grad_enabled"),
}
_PYTHON_GETTERS = {"geterr", "get_printoptions", "current_thread"}


def ask(getter: Getter) -> Any:
    return getter()


def _decimal_rounding() -> tuple[int, str]:
    context = decimal.getcontext()
    return context.prec, context.rounding


def _jax_enable_x64() -> bool:
    return sys.modules["jax"].config.jax_enable_x64


def implied_by(module: Any) -> Getter | None:
    """The getter of a setting that this module reads from C, where the watcher sees no call."""
    package = "" if author_of_module(module) is Author.USER else package_of(module)
    if package == "torch":
        return sys.modules["torch"].get_default_dtype
    if package == "jax":
        return _jax_enable_x64
    return _decimal_rounding if package == "decimal" else None


def is_getter(builtin: BuiltinFunctionType) -> bool:
    return builtin.__name__ in _BUILTIN_GETTERS and builtin.__module__ is not None


def getter_behind(frame: FrameType) -> Getter | None:
    """The getter to guard, if the library function that is starting in `frame` reads a setting."""
    name = frame.f_code.co_qualname
    if name in ("ABCMeta.__instancecheck__", "ABCMeta.__subclasscheck__"):
        # Each `register` changes the token. Only a user's own classes are worth a retrace for that.
        return abc.get_cache_token if author_of_class(frame.f_locals["cls"]) is Author.USER else None
    return frame.f_globals.get(name) if name in _PYTHON_GETTERS else None
