"""The table of rules for complex operands, the dispatch to them, and the promotion that they share."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import BoundArguments, Signature, signature
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import issparse

from stagejit.devices import library_of
from stagejit.eager.complex_tensor import ComplexTensor, is_complex, joined, part_dtype
from stagejit.eager.conversions import unsupported
from stagejit.eager.dynamic import Dynamic, current
from stagejit.eager.handle import read
from stagejit.eager.tape import with_data
from stagejit.eager.tensor import IMPLEMENTATIONS, SCALINGS, Tensor, store, wrap
from stagejit.errors import UnsupportedError, user_line
from stagejit.numpy_api.arguments import any_tensor, holds_tensor, real_or_complex
from stagejit.numpy_api.registry import checking_arguments

RULES: dict[Any, Callable[..., Any]] = {}  # with the keys of `IMPLEMENTATIONS`

_Function = TypeVar("_Function", bound=Callable[..., Any])


def rule(*keys: Any) -> Callable[[_Function], _Function]:
    """Registers the decorated function for calls of the NumPy functions `keys` that involve complex numbers."""

    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(keys, checking_arguments(function, keys[0])))
        return function

    return register


def as_they_are(*keys: Any) -> None:
    """Declares that the implementations for real tensors hold for complex ones, being made of functions that do."""
    for key in keys:
        RULES[key] = lambda *args, _key=key, **kwargs: IMPLEMENTATIONS[_key](*args, **kwargs)


def refused(name: str) -> UnsupportedError:
    return UnsupportedError(f"{user_line()}: {name} is not supported on complex tensors; use their .real and .imag")


def _call(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if key == "ufunc":
        return _call_ufunc(*args)
    if key in (*SCALINGS, np.matmul) and any(map(issparse, args)):  # that code takes complex operands itself
        return IMPLEMENTATIONS[key](*args) if key is np.matmul else IMPLEMENTATIONS["sparse"](key, *args)
    if key in RULES:
        return RULES[key](*args, **kwargs)
    name = ".".join([key[0].__name__, key[1]]) if isinstance(key, tuple) else key.__name__
    raise refused(name) if key in IMPLEMENTATIONS else unsupported(name)


IMPLEMENTATIONS["complex"] = _call


def _call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if method == "outer":
        x, y = map(as_operand, inputs)
        method, inputs = "__call__", (np.reshape(x, np.shape(x) + (1,) * np.ndim(y)), y)
    options = dict(kwargs)
    out, *_ = options.pop("out", (None,))
    if method != "__call__":
        result = _call((ufunc, method), tuple(inputs), options)
    else:
        if (dtype := options.pop("dtype", None)) is not None:
            inputs = [as_complex(x, part_dtype(dtype), beside(inputs, out)) for x in inputs]
        if options and ufunc.signature is None:
            raise refused(f"the argument {next(iter(options))} of {ufunc.__name__}")
        inputs = list(map(as_operand, inputs))
        if not (any(map(is_complex, inputs)) and holds_tensor(inputs)):  # only `out` is complex, or a tensor
            result = ufunc(*inputs, **options)
            result = any_tensor(result, out) if isinstance(out, Tensor) else result
        else:
            result = _call(ufunc, tuple(inputs), options)
    return result if out is None else store(out, result, ufunc)


@cache
def _signature(key: Any) -> Signature:
    return signature(IMPLEMENTATIONS[key])


def bound(key: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> BoundArguments:
    """The arguments of a call, by the names that the implementation for real tensors gives them."""
    try:
        return _signature(key).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"this call of {key.__name__} is not supported on stagejit tensors: {error}") from None


def as_operand(value: Any) -> Any:
    """The value as a tensor, an ndarray or a Python number, which may be complex."""
    if isinstance(value, Tensor | np.ndarray | int | float | complex) or type(value) is Dynamic:
        return value
    if library_of(value):
        return Tensor(value)
    return real_or_complex(value) if holds_tensor(value) else np.asarray(value)


def beside(*values: Any) -> Tensor:
    """The first tensor among the values, which may nest. Arrays and numbers are moved to its device."""
    for x in values:
        if isinstance(x, Tensor):
            return x
        if holds_tensor(x):
            return beside(*x)
    return Tensor(0.0)


def common_part_dtype(operands: Sequence[Any]) -> np.dtype:
    """The dtype of the parts of the complex dtype that NumPy would promote these results of `as_operand` to."""
    return part_dtype(np.result_type(1j, *[x.dtype if hasattr(x, "dtype") else current(x) for x in operands]))


def as_complex(value: Any, dtype: np.dtype, like: Tensor) -> Any:
    """The value as a complex tensor whose parts have `dtype`. One that is so already is returned as it is."""
    value = as_operand(value)
    if type(value) is ComplexTensor:
        return value if value._parts[0].dtype == dtype else joined(*value._parts, dtype=dtype)
    if isinstance(value, Tensor):
        return joined(value, 0.0, dtype=dtype)
    made = Tensor(value, np.result_type(dtype, 1j))
    return made if made.device == like.device else made.to(like.device)


def complex_tensors(*values: Any) -> list[Any]:
    """The values as complex tensors of their common dtype."""
    operands = list(map(as_operand, values))
    dtype, like = common_part_dtype(operands), beside(operands)
    return [as_complex(x, dtype, like) for x in operands]


def patched(x: Any, condition: Any, value: Any) -> Any:
    """The real tensor `x`, with another value where the formula for it breaks down, but with its own derivatives."""
    return wrap(with_data(read(x), read(np.where(condition, value, x.detach())).data))
