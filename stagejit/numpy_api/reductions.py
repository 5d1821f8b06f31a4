"""Sums, products, extrema and means."""

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stagejit.eager.tape import record
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, converted, operand, shape_of, wrap
from stagejit.ir.primitive import Primitive
from stagejit.ir.types import BOOL, FLOAT64, INT64, supported
from stagejit.numpy_api.arguments import as_array, positions, positions_along, stored
from stagejit.numpy_api.registry import implements
from stagejit.ops.arithmetic import copy
from stagejit.ops.reductions import max_, min_, prod
from stagejit.ops.shaping import reshaped, sum_

_TOTAL_DTYPES = {"b": INT64, "i": INT64, "u": np.dtype(np.uint64)}


def _axes(a: Any, axis: Any) -> tuple[int, ...]:
    if not a.ndim and axis in (0, -1):  # NumPy's reductions accept axis 0 or -1 for a scalar
        return ()
    return tuple(range(a.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, a.ndim)))


def _reduce(primitive: Primitive, a: Any, axis: Any, dtype: Any, keepdims: bool) -> Tensor:
    x, axes = converted(operand(a), supported(np.dtype(dtype))), _axes(a, axis)
    if primitive is prod and x.dtype.kind == "f":
        # The derivative of `prod` halves these axes repeatedly, so their sizes must be made concrete.
        operator.index(math.prod(x.shape[i] for i in axes))
    result = record(primitive, x, axes=axes) if axes else record(copy, x)
    if keepdims:
        result = reshaped(record, result, tuple(1 if i in axes else size for i, size in enumerate(x.shape)))
    return wrap(result)


def _mask(where: Any, a: Any) -> Any:
    if (where := as_array(where)).dtype != BOOL:
        raise TypeError(f"where must be boolean, not {where.dtype}")
    return where if shape_of(where) == shape_of(a) else np.broadcast_to(where, a.shape)


def masked(a: Any, where: Any, fill: Any) -> Any:
    a = as_array(a)
    return a if where is True else np.where(_mask(where, a), a, np.array(fill, a.dtype))


def _start(initial: Any, dtype: Any) -> Any:
    if np.ndim(initial):
        raise ValueError("initial must be a scalar")
    return as_array(initial).astype(dtype)


def _total(primitive: Primitive, ufunc: np.ufunc) -> Callable[..., Any]:
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        a = masked(a, where, ufunc.identity)
        if dtype is None:
            dtype = _TOTAL_DTYPES.get(a.dtype.kind, a.dtype) if out is None else np.result_type(a.dtype, out.dtype)
        result = _reduce(primitive, a, axis, dtype, keepdims)
        return stored(result if initial is None else ufunc(result, _start(initial, dtype)), out)

    return total


def _least_or_most(dtype: np.dtype, is_least: bool) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if is_least else np.iinfo(dtype).max
    return not is_least if dtype.kind == "b" else -np.inf if is_least else np.inf


def _extremum(primitive: Primitive, ufunc: np.ufunc) -> Callable[..., Any]:
    def extremum(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        a = as_array(a)
        if initial is None:
            if where is not True:
                raise ValueError(f"{ufunc.__name__} has no identity, so to use a where mask one has to specify initial")
            return stored(_reduce(primitive, a, axis, a.dtype, keepdims), out)
        start = _start(initial, a.dtype)
        if count_of(a, axis) == 0:
            return stored(_reduce(sum_, a, axis, a.dtype, keepdims) + start, out)
        candidates = masked(a, where, _least_or_most(a.dtype, primitive is max_))
        return stored(ufunc(_reduce(primitive, candidates, axis, a.dtype, keepdims), start), out)

    return extremum


def _truth(primitive: Primitive) -> Callable[..., Tensor]:
    def truth(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Tensor:
        return stored(_reduce(primitive, masked(a, where, primitive is prod), axis, BOOL, keepdims), out)

    return truth


_sum = implements(np.sum)(_total(sum_, np.add))
implements(np.prod)(_total(prod, np.multiply))
_max = implements(np.max, np.amax)(_extremum(max_, np.maximum))
_min = implements(np.min, np.amin)(_extremum(min_, np.minimum))
implements(np.any)(_truth(sum_))
implements(np.all)(_truth(prod))


def _over_first_axis(function: Any) -> Callable[..., Tensor]:
    @wraps(IMPLEMENTATIONS[function])
    def reduce(a: Any, axis: Any = 0, dtype: Any = None, **kwargs: Any) -> Tensor:
        if function in (np.sum, np.prod):
            return IMPLEMENTATIONS[function](a, axis, dtype, **kwargs)
        return IMPLEMENTATIONS[function](a if dtype is None else a.astype(dtype), axis, **kwargs)

    return reduce


for _ufunc, _function in ((np.add, np.sum), (np.multiply, np.prod), (np.maximum, np.max), (np.minimum, np.min)):
    IMPLEMENTATIONS[_ufunc, "reduce"] = _over_first_axis(_function)
IMPLEMENTATIONS[np.logical_or, "reduce"] = _over_first_axis(np.any)
IMPLEMENTATIONS[np.logical_and, "reduce"] = _over_first_axis(np.all)


def count_of(a: Any, axis: Any, keepdims: bool = False, where: Any = True) -> Any:
    """How many elements a reduction takes: a number or, with a mask, an array."""
    if where is True:
        return math.prod(a.shape[position] for position in _axes(a, axis))
    return np.sum(_mask(where, a), axis, keepdims=keepdims)


def divided(total: Any, count: Any) -> Any:
    """`total / count`, in the dtype of `total`."""
    if not isinstance(count, int | float) and total.dtype.kind == "f":
        count = count.astype(total.dtype)
    return (total / count).astype(total.dtype, copy=False)


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    a = as_array(a)
    if dtype is None:
        dtype = a.dtype if a.dtype.kind == "f" else FLOAT64
    return stored(divided(_sum(a, axis, dtype, None, keepdims, where=where), count_of(a, axis, keepdims, where)), out)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    return stored(_max(a, axis, keepdims=keepdims) - _min(a, axis, keepdims=keepdims), out)


def _first_position_of(extremum: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def position(a: Tensor, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
        x = a.detach() if isinstance(a, Tensor) else Tensor(a)
        if axis is None or not x.ndim:
            places = positions(math.prod(shape_of(x))).reshape(x.shape)
        else:
            places = positions_along(shape_of(x), normalize_axis_index(axis, x.ndim))
        found = (x == extremum(x, axis, keepdims=True)) | (x != x)
        return _min(np.where(found, places, np.iinfo(INT64).max), axis, out, keepdims)

    return position


implements(np.argmax)(_first_position_of(_max))
implements(np.argmin)(_first_position_of(_min))
