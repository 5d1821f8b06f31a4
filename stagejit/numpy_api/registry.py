"""Registers an implementation of a NumPy function."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from stagejit.eager.tensor import IMPLEMENTATIONS
from stagejit.errors import UnsupportedError

_Function = TypeVar("_Function", bound=Callable[..., Any])


def implements(*keys: Any) -> Callable[[_Function], _Function]:
    """Registers the decorated function as the implementation of the NumPy functions `keys` for tensors.

    A call with an argument that the implementation doesn't take raises `UnsupportedError`, which names the argument.
    """

    def register(function: _Function) -> _Function:
        IMPLEMENTATIONS.update(dict.fromkeys(keys, checking_arguments(function, keys[0])))
        return function

    return register


def checking_arguments(function: Callable[..., Any], key: Any) -> Callable[..., Any]:
    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            _check_arguments(function, getattr(key, "__name__", str(key)), args, kwargs)
            raise

    return checked


def _check_arguments(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"this call of {name} is not supported on stagejit tensors: {error}") from None


def require_default(name: str, **arguments: tuple[Any, ...]) -> None:
    """Raises for an unsupported value of an argument. Each keyword is the tuple `(given, *supported values)`."""
    for argument, (value, *allowed) in arguments.items():
        if not any(value is each or (isinstance(value, str) and value == each) for each in allowed):
            raise UnsupportedError(f"this value of the argument {argument} of {name} is not supported")
