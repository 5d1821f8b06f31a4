"""The integral of a function, by Gauss's rule on subintervals that are halved where the error is greatest.

The subintervals are those of a variable that runs from 0 to 1, and slows down towards both ends. That makes the
integrand milder where it has a singularity at an end, and covers an infinite range.
"""

import math
import operator
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import IntegrationWarning

from stagejit.eager.interception import is_intercepted, is_tracing
from stagejit.eager.tensor import Tensor
from stagejit.func import fori_loop, vmap, while_loop
from stagejit.ops.checks import FAILURES
from stagejit.scipy._solving import as_real_tensor, delivered_like_scipy, or_raise, refuse_given, with_arguments
from stagejit.tracing.implicit import searching

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)
# The rule on each half of the unit interval, whose sum is the estimate. Its difference from the rule on the whole
# interval bounds the error.
_HALF_NODES, _HALF_WEIGHTS = np.concatenate([_NODES + 1, _NODES + 3]) / 4, np.tile(_WEIGHTS, 2) / 4

_Integrand = Callable[[Tensor], Tensor]  # at many points of the unit interval, times the slope of the real variable


class _Partition(NamedTuple):
    """The first `count` items of each array describe a subinterval."""

    starts: Any
    widths: Any
    values: Any
    errors: Any
    count: Any


def _at_each(function: Callable[[Any], Any], points: Tensor) -> Any:
    """Eagerly the function gets one number at a time, as from SciPy, and so may branch on it."""

    def value(x: Tensor) -> Tensor:
        return as_real_tensor(function(x.copy()), np.float64).reshape(())

    return vmap(value)(points) if is_tracing() else np.stack(list(map(value, points)))


def _infinity_of(bound: Any) -> float:
    """The sign of an infinite bound, and 0 for any other. A tensor counts as finite."""
    return 0 if isinstance(bound, Tensor) else 1 if bound == math.inf else -1 if bound == -math.inf else 0


def _on_unit_interval(function: Callable[[Any], Any], a: Any, b: Any) -> _Integrand:
    from_infinity, to_infinity = _infinity_of(a), _infinity_of(b)

    def integrand(t: Tensor) -> Tensor:
        done, left, speed = t * t * (3 - 2 * t), (1 - t) ** 2 * (1 + 2 * t), 6 * t * (1 - t)
        if from_infinity and to_infinity:
            x, slope = to_infinity * (1 / left - 1 / done), (to_infinity - from_infinity) / 2 * (left**-2 + done**-2)
        elif to_infinity:
            x, slope = a + to_infinity * done / left, to_infinity / left**2
        elif from_infinity:
            x, slope = b + from_infinity * left / done, -from_infinity / done**2
        else:  # measured from the nearer end, so that rounding doesn't put a point on it
            x, slope = np.where(t < 0.5, a + (b - a) * done, b - (b - a) * left), b - a
        return _at_each(function, x) * slope * speed

    return integrand


def _estimate(integrand: _Integrand, start: Any, width: Any) -> tuple[Any, Any]:
    """The integral over a subinterval, and its error."""
    values = integrand(start + width * np.concatenate([_HALF_NODES, (_NODES + 1) / 2]))
    fine, coarse = width * (values[:20] * _HALF_WEIGHTS).sum(), width * (values[20:] * _WEIGHTS).sum() / 2
    return fine, abs(fine - coarse)


def _integral(integrand: _Integrand, epsabs: float, epsrel: float, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """The value, its error, and whether that is within the tolerance."""
    slots = np.arange(limit)

    def has_converged(partition: _Partition) -> Any:
        return partition.errors.sum() <= np.maximum(epsabs, epsrel * abs(partition.values.sum()))

    def with_worst_halved(partition: _Partition) -> _Partition:
        worst = np.argmax(partition.errors)
        width = partition.widths[worst] / 2

        def with_half(side: Any, arrays: list[Any]) -> list[Any]:
            start, is_here = partition.starts[worst] + side * width, slots == np.where(side, partition.count, worst)
            return [
                np.where(is_here, new, old)
                for new, old in zip((start, width, *_estimate(integrand, start, width)), arrays)
            ]

        starts, widths, values, errors = fori_loop(0, 2, with_half, list(partition[:4]))
        return _Partition(starts, widths, values, errors, partition.count + 1)

    with searching():
        is_first = Tensor(slots == 0)
        value, error = (np.where(is_first, x, 0) for x in _estimate(integrand, Tensor(0.0), Tensor(1.0)))
        partition = while_loop(
            lambda each: ~has_converged(each) & (each.count < limit) & np.isfinite(each.errors.sum()),
            with_worst_halved,
            _Partition(np.zeros(limit), is_first * 1.0, value, error, 1),
        )

    def add_subinterval(index: Any, total: Any) -> Any:
        start, width = partition.starts[index], partition.widths[index]
        return total + width * (integrand(start + width * _HALF_NODES) * _HALF_WEIGHTS).sum()

    total = fori_loop(0, partition.count, add_subinterval, Tensor(0.0))
    return total, partition.errors.sum().detach(), has_converged(partition)


def quad(
    func: Callable[..., Any],
    a: Any,
    b: Any,
    args: Any = (),
    full_output: int = 0,
    epsabs: float = 1.49e-8,
    epsrel: float = 1.49e-8,
    limit: int = 50,
    points: Any = None,
    weight: Any = None,
    wvar: Any = None,
    wopts: Any = None,
    maxp1: int = 50,
    limlst: int = 50,
    complex_func: bool = False,
) -> tuple[Any, Any]:
    """The integral of `func` from `a` to `b`, and a bound on its error. Give the places of any jumps as `points`."""
    refuse_given("quad", full_output=full_output, weight=weight, wvar=wvar, wopts=wopts, complex_func=complex_func)
    refuse_given("quad", maxp1=maxp1 != 50, limlst=limlst != 50)
    if operator.index(limit) < 1 or (epsabs <= 0 and epsrel < 50 * np.finfo(float).eps):
        raise ValueError(
            "limit must be positive, and so must epsabs, unless epsrel exceeds 50 times the machine's epsilon"
        )
    bounds = [x if _infinity_of(x) else as_real_tensor(x, np.float64).reshape(()) for x in (a, b)]
    if points is not None:
        if _infinity_of(a) or _infinity_of(b):
            raise ValueError("Infinity inputs cannot be used with break points.")
        direction = np.where(bounds[1] < bounds[0], -1.0, 1.0)
        breaks = np.sort(direction * as_real_tensor(points, np.float64).ravel())
        bounds[1:1] = direction * np.clip(breaks, direction * bounds[0], direction * bounds[1])
    function, pieces = with_arguments(func, args), len(bounds) - 1
    results = [
        _integral(_on_unit_interval(function, *ends), epsabs / pieces, epsrel, limit) for ends in pairwise(bounds)
    ]
    values, errors, flags = (np.stack(each) for each in zip(*results))
    total, converged = values.sum(), flags.all()
    if is_intercepted():
        total = or_raise(total, converged, "quadrature")
    elif not converged:
        warnings.warn(FAILURES["quadrature"][1], IntegrationWarning, stacklevel=2)
    total, error = delivered_like_scipy((total, errors.sum()), a, b, args)
    return total, error
