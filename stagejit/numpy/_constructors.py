"""The functions that make an array from sizes, numbers or lists, in which NumPy never looks for a tensor."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from stagejit.eager.dynamic import Dynamic
from stagejit.eager.interception import is_tracing
from stagejit.eager.tensor import TAKE_LIKE, Tensor, implemented
from stagejit.numpy._functions import holds_dynamic, implemented_or_on_data, named_like
from stagejit.numpy_api.arguments import anywhere, real_or_complex
from stagejit.numpy_api.on_data import as_tensors, tensors_in

_MODULE = "stagejit.numpy"
_FROM_DATA = (np.array, np.asarray, np.asanyarray)


def _with_tensors_for_numbers(value: Any) -> Any:
    """Makes a tensor of each run-time number in a nested list, since NumPy would fix it at its present value."""
    if type(value) is Dynamic:
        return real_or_complex(value)
    return [_with_tensors_for_numbers(x) for x in value] if isinstance(value, list | tuple) else value


def _constructor(function: Any) -> Callable[..., Any]:
    def construct(*args: Any, like: Any = None, device: str | None = None, **kwargs: Any) -> Any:
        if function in _FROM_DATA and is_tracing() and holds_dynamic(args[:1]):
            args = _with_tensors_for_numbers(args[0]), *args[1:]
        given = [*args, *kwargs.values()]
        has_tensor = next(tensors_in(given), None) is not None
        if has_tensor or kwargs.get("copy") is False or (is_tracing() and holds_dynamic(given)):
            options = {name: x for name, x in kwargs.items() if name != "subok"}  # a tensor has no subclass to keep
            result = implemented_or_on_data(partial(implemented, function, *args, **options), function, args, kwargs)
        else:
            result = as_tensors(function(*args, **kwargs))
        device = like.device if device is None and isinstance(like, Tensor) else device
        if device is None or isinstance(result, np.ndarray):
            return result
        return (result[0].to(device), result[1]) if isinstance(result, tuple) else result.to(device)

    return named_like(function, construct, _MODULE, function.__name__)


_ORIGINALS: list[Any] = [*TAKE_LIKE, np.linspace, np.logspace, np.geomspace]
CONSTRUCTORS = {x.__name__: _constructor(x) for x in _ORIGINALS}


def _replaces(original: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        CONSTRUCTORS[original.__name__] = named_like(original, function, _MODULE, original.__name__)
        return function

    return register


@_replaces(np.ascontiguousarray)
def _ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return CONSTRUCTORS["array"](a, dtype, copy=None, order="C", ndmin=1, like=like)


@_replaces(np.asfortranarray)
def _asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return CONSTRUCTORS["array"](a, dtype, copy=None, order="F", ndmin=1, like=like)


@_replaces(np.asarray_chkfinite)
def _asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Any:
    result = CONSTRUCTORS["asarray"](a, dtype, order)
    if result.dtype.kind in "fc" and anywhere(~np.isfinite(result)):
        raise ValueError("array must not contain infs or NaNs")
    return result


@_replaces(np.fromiter)
def _fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, *, like: Any = None) -> Any:
    items = list(iter if count < 0 else islice(iter, count))
    if len(items) < count or next(tensors_in(items), None) is None:
        return CONSTRUCTORS["asarray"](np.fromiter(items, dtype, count), like=like)
    return CONSTRUCTORS["array"](items, np.dtype(dtype).base, like=like)
