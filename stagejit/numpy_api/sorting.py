"""Sorting and order statistics. Every sort is stable, which decides where the gradient goes at a tie."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stagejit.eager.tensor import Tensor, operand
from stagejit.ir.types import FLOAT64, INT64
from stagejit.numpy_api.arguments import anywhere, as_array, as_tensor, known, stored
from stagejit.numpy_api.on_data import tensors_in
from stagejit.numpy_api.registry import implements, require_default
from stagejit.numpy_api.scans import along_axis
from stagejit.numpy_api.taking import with_axis
from stagejit.ops import sequences

# For each method, maps a quantile's fractional position among the sorted elements to the position that is read.
_POSITIONS: dict[str, Callable[[Any], Any]] = {
    "linear": lambda at: at,
    "midpoint": lambda at: (np.floor(at) + np.ceil(at)) / 2,
    "lower": np.floor,
    "higher": np.ceil,
    "nearest": np.rint,
}


@implements(np.argsort)
def _argsort(
    a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> Any:
    require_default("sort", order=(order, None))
    np.empty(0).sort(kind=kind, stable=stable)  # NumPy checks these
    if kind is not None and descending is not None:
        raise ValueError("`kind` and `descending` can't be given at the same time. Use only one of them.")
    a, axis = with_axis(a, axis)
    if descending:  # negating the keys keeps ties in order and NaN last, which reversing the result would not
        a = -a.detach() if a.dtype.kind == "f" else ~a
    return along_axis(sequences.argsort, operand(a), axis)


@implements(np.sort)
def _sort(
    a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> Any:
    a, axis = with_axis(a, axis if axis is None else normalize_axis_index(axis, a.ndim))
    return np.take_along_axis(a, _argsort(a, axis, kind, order, stable=stable, descending=descending), axis)


def _partition_by(sort: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Implements a partition by a full sort, since a sorted array is partitioned at every position."""

    def partition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Tensor:
        a, axis = with_axis(a, axis)
        np.zeros(operator.index(a.shape[axis]), bool).partition(known(kth), kind=kind)  # type: ignore[call-overload]
        return sort(a, axis, order=order)

    return partition


implements(np.partition)(_partition_by(_sort))
implements(np.argpartition)(_partition_by(_argsort))


def _sorted_over(a: Any, axis: Any, keepdims: bool) -> Any:
    """Merges the given axes into one last axis, and sorts along it."""
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    kept = [1 if each in axes else size for each, size in enumerate(a.shape) if keepdims or each not in axes]
    moved = np.moveaxis(a, axes, range(-len(axes), 0))
    return _sort(moved.reshape(*kept, math.prod(a.shape[each] for each in axes)))


def _unless_nan(statistic: Any, largest: Any) -> Any:
    return np.where(np.isnan(largest), largest, statistic) if largest.dtype.kind == "f" else statistic


@implements(np.median)
def _median(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    """`overwrite_input` is ignored, since it allows the input to be overwritten but doesn't require it."""
    rows = _sorted_over(a, axis, keepdims)
    count = rows.shape[-1]
    middle = rows[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    return stored(_unless_nan(middle, rows[..., -1]) if count else middle, out)


def _quantile_of(name: str, whole: int) -> Callable[..., Tensor]:
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Any = None,
    ) -> Tensor:
        require_default(name, method=(method, *_POSITIONS), weights=(weights, None))
        rows = np.moveaxis(_sorted_over(as_tensor(a, q), axis, keepdims), -1, 0)
        is_weak, q = isinstance(q, int | float) and not isinstance(q, np.generic), as_array(q)
        if not np.all((q >= 0) & (q <= whole)):
            raise ValueError(f"{name.capitalize()}s must be in the range [0, {whole}]")
        last = rows.shape[0] - 1
        at = as_tensor(_POSITIONS[method](as_tensor(q, rows).astype(FLOAT64) / whole * last), rows)
        is_an_end = method == "linear" and whole == 1 and q.dtype.kind != "f"  # NumPy then keeps the dtype
        if is_an_end or method not in ("linear", "midpoint"):
            result = rows[at.astype(INT64)]
        else:
            above = np.minimum(at.astype(INT64) + 1, last)
            below, dtype = np.maximum(above - 1, 0), np.result_type(rows.dtype, 1.0 if is_weak else (q / 1).dtype)
            low, high = (rows[each] if rows.dtype.kind == "f" else rows[each].astype(dtype) for each in (below, above))
            share = (at - below).astype(dtype).reshape(at.shape + (1,) * (rows.ndim - 1))
            result = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
        return stored(_unless_nan(result, rows[-1]), out)

    return quantile


implements(np.quantile)(_quantile_of("quantile", 1))
implements(np.percentile)(_quantile_of("percentile", 100))


def _nan_quantile_of(name: str, whole: int) -> Callable[..., Tensor]:
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Tensor:
        require_default(name, method=(method, *_POSITIONS))
        if (a := as_tensor(a, q)).dtype.kind != "f":
            return _quantile_of(name, whole)(a, q, axis, out, method=method, keepdims=keepdims)
        is_weak, q = isinstance(q, int | float) and not isinstance(q, np.generic), as_array(q)
        if anywhere(~((q >= 0) & (q <= whole))):
            raise ValueError(f"the argument q of {name} must be in the range [0, {whole}]")
        rows = _sorted_over(a, axis, keepdims)[(None,) * q.ndim]  # the NaNs come last
        last = np.maximum((rows == rows).sum(-1, keepdims=True) - 1, 0)
        at = _POSITIONS[method](q.reshape(q.shape + (1,) * (rows.ndim - q.ndim)).astype(FLOAT64) / whole * last)
        above = np.minimum(at.astype(INT64) + 1, last)
        below = np.maximum(above - 1, 0)
        low, high = (np.take_along_axis(rows, each, -1) for each in (below, above))
        share = (at - below).astype(a.dtype if is_weak else np.result_type(a.dtype, q.dtype))
        between = low + (high - low) * share
        is_infinite = ~np.isfinite(between)  # an infinite neighbour mustn't spoil an element that is hit exactly
        result: Any = np.where(is_infinite & (share == 0), low, np.where(is_infinite & (share == 1), high, between))
        return stored(result[..., 0].copy(), out)

    return quantile


implements(np.nanquantile)(_nan_quantile_of("nanquantile", 1))
implements(np.nanpercentile)(_nan_quantile_of("nanpercentile", 100))


@implements(np.nanmedian)
def _nanmedian(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    return np.nanquantile(a, 0.5, axis, out, keepdims=keepdims)


@implements(np.lexsort)
def _lexsort(keys: Any, axis: int = -1) -> Any:
    beside = next(tensors_in([keys]))
    first, *others = np.broadcast_arrays(*[as_tensor(key, beside) for key in keys])
    order = _argsort(first, axis)
    for key in others:  # each sort is stable, so the earlier keys break the ties of the later ones
        order = np.take_along_axis(order, _argsort(np.take_along_axis(key, order, axis), axis), axis)
    return order
