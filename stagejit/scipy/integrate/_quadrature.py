"""The integral of a function, by Gauss's rule on subintervals that are halved where the error is greatest.

The subintervals are those of a variable that runs from 0 to 1, and slows down towards both ends. That makes the
integrand milder where it has a singularity at an end, and covers an infinite range. They must suit the derivatives
too, so a tangent, the *probe*, is integrated beside the value.
"""

import math
import operator
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss, legroots, legvander
from scipy.integrate import IntegrationWarning

from stagejit.eager.context import GradMode, is_differentiable
from stagejit.eager.interception import is_intercepted, is_tracing
from stagejit.eager.tape import next_order
from stagejit.eager.tensor import Tensor
from stagejit.func import fori_loop, vmap, while_loop
from stagejit.ops.checks import FAILURES
from stagejit.scipy._solving import (
    as_real_tensor,
    delivered_like_scipy,
    or_raise,
    refuse_given,
    watched_for_jumps,
    with_arguments,
)
from stagejit.scipy.integrate._probing import probe_tangents
from stagejit.stages.tangent import NoForwardRuleError
from stagejit.tracing.implicit import searching

_ORDER = 10


def _rule(*given: float) -> np.ndarray:
    """The nodes and the weights, on the unit interval, of the most accurate rule that has the `given` nodes."""
    at_given = legvander(2 * np.array(given) - 1, _ORDER)
    free = slice(_ORDER - len(given), _ORDER)
    coefficients = np.eye(_ORDER + 1)[-1]
    coefficients[free] = np.linalg.solve(at_given[:, free], -at_given[:, -1])
    nodes = legroots(coefficients)
    return np.stack([(nodes + 1) / 2, np.linalg.solve(legvander(nodes, _ORDER - 1).T, np.eye(_ORDER)[0])])


# Gauss's rule on each half of the unit interval gives the estimate.
_NODES, _WEIGHTS = leggauss(_ORDER)
_HALF_NODES, _HALF_WEIGHTS = np.concatenate([_NODES + 1, _NODES + 3]) / 4, np.tile(_WEIGHTS, 2) / 4
# Its difference from a rule on the whole interval bounds the error. Between Gauss's outer node and the end, a kink
# would go unseen. So that rule has a node right beside each end, except where the integral ends and may be singular.
_BESIDE = 1e-8
_CHECKING_RULES = np.array([[_rule(_BESIDE, 1 - _BESIDE), _rule(_BESIDE)], [_rule(1 - _BESIDE), _rule()]])
_BITS = 2 ** np.arange(len(_HALF_NODES))
# The probe's tolerance is this much looser than the value's. Its relative part is never below the least error, and the
# integral fails only if it misses the greater one.
_PROBE_SLACK, _LEAST_PROBE_ERROR, _MOST_PROBE_ERROR = 30, 1e-10, 1e-4
_NARROWEST_PROBED = 2.0**-14  # so that rounding errors in the probe can't drive a node onto a singularity

_Integrand = Callable[[Tensor], Tensor]  # at many points of the unit interval, times the slope of the real variable


class _Partition(NamedTuple):
    """The first `count` items of each array describe a subinterval."""

    starts: Any
    widths: Any
    values: Any
    errors: Any
    probe_sizes: Any
    probe_errors: Any
    # A bit for each node at which the value is 0 and the probe NaN, as with 1 / exp(1000). Derivatives leave those out.
    overflows: Any
    count: Any


def _at_each(function: Callable[[Any], Any], points: Tensor) -> Any:
    """Eagerly the function gets one number at a time, as from SciPy, and so may branch on it."""

    def value(x: Tensor) -> Tensor:
        return as_real_tensor(function(x.copy()), np.float64).reshape(())

    return vmap(value)(points) if is_tracing() else np.stack(list(map(value, points)))


def _on_unit_interval(function: Callable[[Any], Any], a: Any, b: Any) -> _Integrand:
    from_infinity, to_infinity = (np.where(np.isinf(x), np.sign(x.detach()), 0) for x in (a, b))
    # An infinite end is replaced by the other, from which the variable then runs off.
    a = np.where(np.isinf(a), np.where(np.isinf(b), 0, b), a)
    b = np.where(np.isinf(b), a, b)

    def integrand(t: Tensor) -> Tensor:
        done, left, speed = t * t * (3 - 2 * t), (1 - t) ** 2 * (1 + 2 * t), 6 * t * (1 - t)
        before, after = np.where(from_infinity, done, 1), np.where(to_infinity, left, 1)
        # It is measured from the nearer end, so that rounding doesn't put a point on that end.
        x = np.where(t < 0.5, a + (b - a) * done, b - (b - a) * left)
        x = x + (to_infinity * done / after + from_infinity * left / before)
        return _at_each(function, x) * (b - a + (to_infinity / after**2 - from_infinity / before**2)) * speed

    return integrand


def _probed(integrand: _Integrand, points: Tensor, is_differentiated: bool) -> tuple[Any, Any]:
    """The integrand and the probe, which is its derivative in one direction of all that it depends on."""
    start = next_order()
    with GradMode(is_differentiated):
        values = integrand(points)
    probe = np.zeros_like(values)
    with suppress(NoForwardRuleError):
        (probe,) = probe_tangents([values], start, 1, {})
    return values.detach(), probe


def _estimate(integrand: _Integrand, start: Any, width: Any, is_differentiated: bool) -> list[Any]:
    """A subinterval's item of each array in a `_Partition`."""

    nodes, weights = np.where(start + width == 1, *np.where(start == 0, *_CHECKING_RULES[::-1])[::-1])

    def with_error(values: Any) -> tuple[Any, Any]:
        fine, coarse = width * (values[:20] * _HALF_WEIGHTS).sum(), width * (values[20:] * weights).sum()
        return fine, abs(fine - coarse)

    values, probe = _probed(integrand, start + width * np.concatenate([_HALF_NODES, nodes]), is_differentiated)
    overflows = np.where((values == 0) & np.isnan(probe), 1, 0)[:20]
    probe = np.where(np.isfinite(probe), probe, 0)
    probe_error = np.where(width > _NARROWEST_PROBED, with_error(probe)[1], 0)
    return [start, width, *with_error(values), with_error(abs(probe))[0], probe_error, (overflows * _BITS).sum()]


def _integral(integrand: _Integrand, epsabs: float, epsrel: float, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """The value, its error, and whether that is within the tolerance."""
    slots, is_differentiated = np.arange(limit), is_differentiable()

    def has_converged(partition: _Partition) -> Any:
        return partition.errors.sum() <= np.maximum(epsabs, epsrel * abs(partition.values.sum()))

    def suits_probe(partition: _Partition, tolerance: float) -> Any:
        allowed = np.maximum(epsabs, max(epsrel, tolerance) * partition.probe_sizes.sum())
        return partition.probe_errors.sum() <= _PROBE_SLACK * allowed

    def goes_on(partition: _Partition) -> Any:
        is_done = has_converged(partition) & suits_probe(partition, _LEAST_PROBE_ERROR)
        return ~is_done & (partition.count < limit) & np.isfinite(partition.errors.sum())

    def with_worst_halved(partition: _Partition) -> _Partition:
        worst = np.argmax(np.where(has_converged(partition), partition.probe_errors, partition.errors))
        width = partition.widths[worst] / 2

        def with_half(side: Any, arrays: list[Any]) -> list[Any]:
            start, is_here = partition.starts[worst] + side * width, slots == np.where(side, partition.count, worst)
            items = _estimate(integrand, start, width, is_differentiated)
            return [np.where(is_here, new, old) for new, old in zip(items, arrays)]

        return _Partition._make([*fori_loop(0, 2, with_half, list(partition[:-1])), partition.count + 1])

    with searching():
        first = _estimate(integrand, Tensor(0.0), Tensor(1.0), is_differentiated)
        whole = _Partition._make([*(np.where(slots == 0, x, 0) for x in first), 1])
        partition = while_loop(goes_on, with_worst_halved, whole)
    # If the whole integral is 0, a NaN is more likely a true singularity than an overflow.
    overflows = np.where(partition.values.any(), partition.overflows, 0)

    def add_subinterval(index: Any, total: Any) -> Any:
        start, width = partition.starts[index], partition.widths[index]
        values = np.where(overflows[index] // _BITS % 2, 0, integrand(start + width * _HALF_NODES))
        return total + width * (values * _HALF_WEIGHTS).sum()

    total = fori_loop(0, partition.count, add_subinterval, Tensor(0.0))
    return total, partition.errors.sum().detach(), has_converged(partition) & suits_probe(partition, _MOST_PROBE_ERROR)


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
    bounds = [as_real_tensor(x, np.float64).reshape(()) for x in (a, b)]
    if points is not None:
        if any(isinstance(x, float) and math.isinf(x) for x in (a, b)):
            raise ValueError("Infinity inputs cannot be used with break points.")
        direction = np.where(bounds[1] < bounds[0], -1.0, 1.0)
        breaks = np.sort(direction * as_real_tensor(points, np.float64).ravel())
        bounds[1:1] = direction * np.clip(breaks, direction * bounds[0], direction * bounds[1])
    function, pieces = with_arguments(func, args), len(bounds) - 1
    if points is None:
        function = watched_for_jumps(function, "Give its place in `points`.")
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
