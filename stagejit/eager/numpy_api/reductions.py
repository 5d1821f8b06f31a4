"""Sums, products, extrema and statistics."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stagejit.eager.numpy_api.registry import implements, require_default
from stagejit.eager.numpy_api.ufuncs import where
from stagejit.eager.tape import record
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, converted, operand, wrap
from stagejit.ir.primitive import Primitive
from stagejit.ir.types import BOOL, FLOAT64, INT64, supported
from stagejit.ops.arithmetic import copy
from stagejit.ops.reductions import max_, min_, prod
from stagejit.ops.shaping import reshaped, sum_

_TOTAL_DTYPES = {"b": INT64, "i": INT64, "u": np.dtype(np.uint64)}


def _axes(a: Tensor, axis: Any) -> tuple[int, ...]:
    if not a.shape and axis in (0, -1):  # NumPy's reductions let these name the absent axis of a scalar
        return ()
    return tuple(range(a.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, a.ndim)))


def _reduce(primitive: Primitive, a: Tensor, axis: Any, dtype: Any, out: Any, keepdims: bool) -> Tensor:
    if out is not None:
        require_default(primitive.name, out=(out, None))
    x, axes = converted(operand(a), supported(np.dtype(dtype))), _axes(a, axis)
    if primitive is prod and x.dtype.kind == "f":
        operator.index(math.prod(x.shape[i] for i in axes))  # its derivative halves these axes, so they are fixed
    result = record(primitive, x, axes=axes) if axes else record(copy, x)
    if keepdims:
        result = reshaped(record, result, tuple(1 if i in axes else size for i, size in enumerate(x.shape)))
    return wrap(result)


def _total(primitive: Primitive) -> Callable[..., Tensor]:
    def total(a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
        dtype = _TOTAL_DTYPES.get(a.dtype.kind, a.dtype) if dtype is None else dtype
        return _reduce(primitive, a, axis, dtype, out, keepdims)

    return total


def _extremum(primitive: Primitive, dtype: np.dtype | None = None) -> Callable[..., Tensor]:
    def extremum(a: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
        return _reduce(primitive, a, axis, a.dtype if dtype is None else dtype, out, keepdims)

    return extremum


_sum = implements(np.sum)(_total(sum_))
_prod = implements(np.prod)(_total(prod))
_max = implements(np.max, np.amax)(_extremum(max_))
_min = implements(np.min, np.amin)(_extremum(min_))
implements(np.any)(_extremum(sum_, BOOL))
implements(np.all)(_extremum(prod, BOOL))


def _over_first_axis(function: Any) -> Callable[..., Tensor]:
    return lambda a, axis=0, **kwargs: IMPLEMENTATIONS[function](a, axis, **kwargs)


for _ufunc, _function in ((np.add, np.sum), (np.multiply, np.prod), (np.maximum, np.max), (np.minimum, np.min)):
    IMPLEMENTATIONS[_ufunc, "reduce"] = _over_first_axis(_function)


def _count(a: Tensor, axis: Any) -> int:
    return math.prod(a.shape[position] for position in _axes(a, axis))


@implements(np.mean)
def _mean(a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    if dtype is None:
        dtype = a.dtype if a.dtype.kind == "f" else FLOAT64
    return (_sum(a, axis, dtype, out, keepdims) / _count(a, axis)).astype(dtype, copy=False)


@implements(np.var)
def _var(
    a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    deviation = a - _mean(a, axis, dtype, keepdims=True)
    return _sum(deviation**2, axis, dtype, out, keepdims) / (1.0 * max(_count(a, axis) - ddof, 0))


@implements(np.std)
def _std(
    a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False
) -> Any:
    return np.sqrt(_var(a, axis, dtype, out, ddof, keepdims))


def _first_position_of(extremum: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def position(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        x = a.detach()
        operator.index(_count(x, axis))  # the positions are a constant
        if axis is None:
            places = np.arange(x.size).reshape(x.shape)
        else:
            axis = normalize_axis_index(axis, x.ndim)
            places = np.arange(x.shape[axis]).reshape((x.shape[axis],) + (1,) * (x.ndim - axis - 1))
        found = (x == extremum(x, axis, keepdims=True)) | (x != x)
        return _min(where(found, places, places.size), axis, keepdims=keepdims)

    return position


implements(np.argmax)(_first_position_of(_max))
implements(np.argmin)(_first_position_of(_min))
