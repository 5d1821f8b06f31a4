"""Bessel functions of the first kind and integer order, cylindrical and spherical.

Each obeys a recurrence in the order, which is stable upwards where `abs(x)` exceeds the order. Elsewhere it is run
downwards from an arbitrary start, and the result is normalised (Miller's algorithm). Derivatives are sums of
neighbouring orders, so they need no special case at 0.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from stagejit.ir.graph import Value
from stagejit.ir.primitive import Apply, Example, Primitive
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import by_squaring, mul, neg, sub
from stagejit.ops.elementwise import elementwise
from stagejit.ops.formulas import body_of, polynomial

HIGHEST_DEGREE = 128  # beyond it, the downward recurrence overflows in float32


def hankel_coefficients(order: int, count: int) -> list[float]:
    """Those of the powers of `1 / x` in the expansions of all Bessel functions for large `x`."""
    coefficients = [1.0]
    for k in range(1, count):
        coefficients.append(coefficients[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return coefficients


def _downwards(x: Any, offset: float, reach: int) -> list[Any]:
    """For `abs(x) < reach`, a common multiple of each `J(k + offset, x)` divided by its leading power of `x`."""
    start = reach + math.ceil((6 if x.dtype.itemsize == 4 else 10) * reach ** (1 / 3)) + 6
    square, values = x * x, [1.0, 1.0]
    for k in range(start, 0, -1):
        values.append(values[-1] - square * (0.25 / ((k + offset) * (k + offset + 1))) * values[-2])
    return values[::-1]


def _upwards(x: Any, offset: float, degree: int, zeroth: Any, first: Any) -> Any:
    lower, current, inverse = zeroth, first, 1 / x
    for k in range(1, degree):
        lower, current = current, 2 * (k + offset) * inverse * current - lower
    return current if degree else zeroth


def _times_power(value: Any, x: Any, degree: int, divisor: int) -> Any:
    """`value * x**degree / divisor`. The divisor goes inside the power, which would otherwise overflow."""
    return value * by_squaring(np.multiply, x * divisor ** (-1 / degree), degree) if degree else value


def _cylindrical_formula(x: Any, degree: int) -> Any:
    reach, count = (10, 10) if x.dtype.itemsize == 4 else (22, 24)
    reach = max(reach, degree)
    values = _downwards(x, 0, reach)
    total = 0.0  # of J(0) + J(2) + J(4) + ..., which fixes the multiple: twice it, less J(0), is 1
    for k in reversed(range(0, len(values), 2)):
        total = values[k] + x * x * (0.25 / ((k + 1) * (k + 2))) * total
    near = _times_power(values[degree] / (2 * total - values[0]), x, degree, 2**degree * math.factorial(degree))

    size = abs(x)
    inverse, sine, cosine = 1 / size, np.sin(size), np.cos(size)

    def hankel(order: int, in_phase: Any, in_quadrature: Any) -> Any:
        series, variable = hankel_coefficients(order, count), -(inverse * inverse)
        even, odd = polynomial(variable, series[::2]), inverse * polynomial(variable, series[1::2])
        return (even * in_phase - odd * in_quadrature) * np.sqrt(inverse) * math.pi**-0.5

    first = hankel(1, sine - cosine, -(sine + cosine))
    far = _upwards(x, 0, degree, hankel(0, sine + cosine, sine - cosine), np.where(x < 0, -first, first))
    return np.where(size < reach, near, far)


def _spherical_formula(x: Any, degree: int) -> Any:
    values, sine, cosine = _downwards(x, 0.5, degree + 1), np.sin(x), np.cos(x)
    # The multiple follows from `j0 - x * j1 = cos(x)` and `x * j0 = sin(x)`.
    multiple = (values[0] - x * x * values[1] / 3) * cosine + x * values[0] * sine
    near = _times_power(values[degree] / multiple, x, degree, math.prod(range(1, 2 * degree + 2, 2)))
    far = _upwards(x, 0.5, degree, sine / x, (sine / x - cosine) / x)
    return np.where(abs(x) < degree + 1, near, np.where(abs(x) == np.inf, 0, far))


def _type(x: Value, degree: int) -> Type:
    if not 0 <= degree <= HIGHEST_DEGREE:
        raise ValueError(f"a Bessel function's order plus that of its derivative must be at most {HIGHEST_DEGREE}")
    return x.type


def _bessel(name: str, function: Callable[..., Any], formula: Callable[..., Any], offset: float) -> Primitive:
    def evaluate(x: np.ndarray, degree: int) -> np.ndarray:
        value = function(degree, abs(x).astype(np.float64)).astype(np.result_type(x, np.float32))
        return np.where(np.signbit(x), -value, value) if degree % 2 else value

    def rule(ap: Apply, g: Any, _out: Any, x: Any, degree: int) -> Any:
        above = ap(primitive, x, degree=degree + 1)
        if not degree:
            return ap(mul, g, ap(neg, above))
        below, share = ap(primitive, x, degree=degree - 1), degree / (2 * (degree + offset))
        return ap(mul, g, ap(sub, ap(mul, below, share), ap(mul, above, 1 - share)))

    examples = (Example(((3, 5),), {"degree": 0}, -4.0, 4.0),)
    primitive = elementwise(name, evaluate, rule, body=body_of(formula), infer=_type, cost=300, examples=examples)
    return primitive


bessel_j = _bessel("bessel_j", scipy.special.jv, _cylindrical_formula, 0)
spherical_j = _bessel("spherical_j", scipy.special.spherical_jn, _spherical_formula, 0.5)
