"""Reductions other than the sum."""

import math
from typing import Any

import numpy as np

from stagejit.ir.layout import Span, along
from stagejit.ir.primitive import Apply
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import cast, div, equal, mul, not_equal, or_, where
from stagejit.ops.movement import concatenate, inverse, slice_, transpose
from stagejit.ops.shaping import broadcast, filled, reduction, reshaped, sum_, unreduced


def extreme_elements(ap: Apply, out: Any, x: Any, axes: tuple[int, ...]) -> Any:
    """Which elements of `x` made its `max` or `min`."""
    return ap(or_, ap(equal, x, unreduced(ap, out, x.shape, axes)), ap(not_equal, x, x))


def _extremum_rule(ap: Apply, g: Any, out: Any, x: Any, axes: tuple[int, ...]) -> Any:
    """Ties share the gradient equally, and so do the NaNs that made a result NaN."""
    chosen = extreme_elements(ap, out, x, axes)
    ties = ap(sum_, ap(cast, chosen, dtype=x.dtype), axes=axes)
    return ap(where, chosen, unreduced(ap, ap(div, g, ties), x.shape, axes), 0)


def _times_the_others(ap: Apply, g: Any, x: Any) -> Any:
    """For each row of `x`, `g` times the product of the other rows. Dividing would fail at zeros."""
    rows = x.shape[0]
    if rows <= 1:
        return ap(broadcast, g, shape=x.shape)
    if rows % 2:
        even = ap(concatenate, x, filled(ap, 1, Type(x.dtype, (1, *x.shape[1:]))), axis=0)
        return ap(slice_, _times_the_others(ap, g, even), window=along(x.shape, 0, Span(0, rows)))
    half = rows // 2
    first, second = (ap(slice_, x, window=along(x.shape, 0, Span(start, half))) for start in (0, half))
    other_pairs = _times_the_others(ap, g, ap(mul, first, second))
    return ap(concatenate, ap(mul, other_pairs, second), ap(mul, other_pairs, first), axis=0)


def _product_rule(ap: Apply, g: Any, _out: Any, x: Any, axes: tuple[int, ...]) -> Any:
    order = (*axes, *(axis for axis in range(len(x.shape)) if axis not in axes))
    moved = ap(transpose, x, axes=order)
    rows = reshaped(ap, moved, (math.prod(moved.shape[: len(axes)]), *g.shape))
    return ap(transpose, reshaped(ap, _times_the_others(ap, g, rows), moved.shape), axes=inverse(order))


max_ = reduction("max", np.maximum, "maximum", _extremum_rule, selects=True)
min_ = reduction("min", np.minimum, "minimum", _extremum_rule, selects=True)
prod = reduction("prod", np.multiply, "mul", _product_rule)
