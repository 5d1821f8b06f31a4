"""Searches in a sorted table, and interpolation in one."""

import math
from typing import Any

import numpy as np

from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, converted, wrap
from stagejit.ir.types import FLOAT64
from stagejit.numpy_api.arguments import array_operand, as_array, as_tensor
from stagejit.numpy_api.registry import implements
from stagejit.ops import sequences
from stagejit.ops.shaping import reshaped


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    a = as_array(a)
    if a.ndim != 1:
        raise ValueError("the array that is searched must be one-dimensional")
    if sorter is not None:
        if np.shape(sorter) != a.shape:
            raise ValueError("sorter.size must equal a.size")
        a = np.take(as_tensor(a, sorter), sorter)
    table, keys = array_operand(a), array_operand(v)
    dtype = np.promote_types(table.dtype, keys.dtype)
    flat = reshaped(record, converted(keys, dtype), (math.prod(keys.shape),))
    places = record(sequences.searchsorted, converted(table, dtype), flat, right=side == "right")
    return wrap(reshaped(record, places, keys.shape))


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    bins, side = as_array(bins), "left" if right else "right"
    if bins.ndim != 1 or not np.any(bins[1:] < bins[:-1]):
        return _searchsorted(bins, x, side)
    if np.any(bins[1:] > bins[:-1]):
        raise ValueError("bins must be monotonically increasing or decreasing")
    return bins.shape[0] - _searchsorted(bins[::-1], x, side)


def _periodic(xp: Any, fp: Any, period: Any) -> tuple[Any, Any]:
    """Sorts the samples within one period, and extends them by one point of the neighbouring period at each end."""
    order = np.argsort(xp % period)
    xp, fp = (xp % period)[order], fp[order]
    return np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    """At a knot, the derivatives are those of the segment to its right. The last knot uses the segment to its left."""
    beside = next(each for each in (x, xp, fp) if isinstance(each, Tensor))
    x, xp, fp = (as_tensor(each, beside).astype(FLOAT64, copy=False) for each in (x, xp, fp))
    if xp.ndim != 1 or fp.ndim != 1:
        raise ValueError("Data points must be 1-D sequences")
    if xp.shape != fp.shape:
        raise ValueError("fp and xp are not of the same length")
    if xp.shape[0] == 0:
        raise ValueError("array of sample points is empty")
    if period is not None:
        if period == 0:
            raise ValueError("period must be a non-zero value")
        x, left, right = x % abs(period), None, None
        xp, fp = _periodic(xp, fp, abs(period))
    knot = np.maximum(_searchsorted(xp, x, "right") - 1, 0)
    end = np.minimum(knot + 1, xp.shape[0] - 1)
    start = np.maximum(end - 1, 0)
    low, high, run, beyond, at_knot = fp[start], fp[end], xp[end] - xp[start], x - xp[knot], fp[knot]
    rise = high - low
    linear = rise / (run + (run == 0)) * (run != 0) * beyond + at_knot
    inside = np.where(np.isfinite(rise) | np.isnan(x), linear, np.where(beyond == 0, at_knot, low + high))
    left, right = fp[0] if left is None else left, fp[-1] if right is None else right
    return np.where(x < xp[0], left, np.where(x > xp[-1], right, inside))
