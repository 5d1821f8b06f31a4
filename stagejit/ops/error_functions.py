"""The scaled complementary error function, and the inverses of `erf` and `erfc`."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import scipy.special
from numpy.polynomial.chebyshev import cheb2poly

from stagejit.ir.primitive import Example, Primitive
from stagejit.ops.arithmetic import by_squaring, mul
from stagejit.ops.elementwise import elementwise, type_with_order
from stagejit.ops.formulas import body_of, evaluation_of, polynomial
from stagejit.ops.transcendental import exp

_ROOT_PI = math.sqrt(math.pi)


def _erfcx_formula(x: Any, order: int) -> Any:
    """The derivatives obey `y[n + 1] = 2 * x * y[n] + 2 * n * y[n - 1]`, which cancels for positive `x`.

    There the recurrence is run backwards, from an arbitrary start that it soon forgets (Miller's algorithm).
    """
    edge = 2 if order < 3 else 1.25
    lower, near = 2 / _ROOT_PI, np.exp(x * x) * scipy.special.erfc(x)
    for n in range(order):
        lower, near = near, 2 * x * near + (2 * n * lower if n else -lower)
    inverse = 1 / x
    step = 0.5 * inverse * inverse
    digits = 18 if x.dtype.itemsize == 4 else 38  # in base e
    above, current = 0.0, 1.0
    for n in range(math.ceil((digits / edge / 8**0.5 + order**0.5) ** 2) + 14, -1, -1):
        if n == order:
            wanted = current
        above, current = current, current + (n + 1) * above * step
    scale = math.factorial(order) ** (1 / (order + 1))
    far = wanted / current * by_squaring(np.multiply, scale * inverse, order + 1) * ((-1) ** order / _ROOT_PI)
    return np.where(x < edge, near, far)


def _evaluate_erfcx(x: np.ndarray, order: int) -> np.ndarray:
    return evaluation_of(_erfcx_formula)(x, order=order) if order else scipy.special.erfcx(x)


# A derivative of `exp(x * x) * erfc(x)`.
erfcx: Primitive = elementwise(
    "erfcx",
    _evaluate_erfcx,
    lambda ap, g, _out, x, order: ap(mul, g, ap(erfcx, x, order=order + 1)),
    body=body_of(_erfcx_formula),
    infer=type_with_order,
    cost=150,
    examples=(Example(((3, 5),), {"order": 0}, -0.5, 4.0),),
)


@cache
def _fit(function: Callable[[np.ndarray], np.ndarray], low: float, high: float, count: int) -> list[float]:
    """The polynomial that meets `function` at Chebyshev's points, in a variable that runs from -1 to 1."""
    odd = 2 * np.arange(count) + 1
    cosines = np.cos(np.outer(np.arange(count), odd) % (4 * count) * (np.pi / (2 * count)))
    values = function(low + (high - low) * (cosines[1] + 1) / 2)
    middle = values[count // 2]  # taken out first, so that the sums round less
    series = cosines @ (values - middle) * (2 / count)
    return cheb2poly([series[0] / 2 + middle, *series[1:]]).tolist()


def _fitted(function: Callable[[np.ndarray], np.ndarray], x: Any, low: float, high: float, count: int) -> Any:
    coefficients = _fit(function, low, high, count * 5 // 11 if x.dtype.itemsize == 4 else count)
    return polynomial((x - (high + low) / 2) * (2 / (high - low)), coefficients)


def _root(depth: np.ndarray) -> np.ndarray:
    """`erfinv(p)`, where `depth` is `-log(1 - p * p)`."""
    p = np.sqrt(-np.expm1(-depth))
    tail = scipy.special.ndtri_exp(-depth - np.log(2 + 2 * p)) / -math.sqrt(2)
    return np.where(p < 0.8, scipy.special.erfinv(p), tail)


def _central_ratio(depth: np.ndarray) -> np.ndarray:
    return _root(depth) / np.sqrt(-np.expm1(-depth))


def _tail_ratio(log_depth: np.ndarray) -> np.ndarray:
    return _root(np.exp(log_depth)) / np.exp(log_depth / 2)


def _inverse_formula(p: Any, one_minus_square: Any) -> Any:
    """Takes `1 - p * p` separately, since in the tails `p` itself has rounded to 1."""
    depth = -np.log(one_minus_square)
    central = p * _fitted(_central_ratio, depth, 0, 5, 24)
    tail = np.sqrt(depth) * _fitted(_tail_ratio, np.minimum(np.log(depth), 6.7), 1.6, 6.7, 44)
    return np.where(depth < 5, central, np.where(p < 0, -tail, tail))


def _inverse(name: str, sign: int, evaluate: Callable[..., Any], formula: Callable[..., Any], centre: int) -> Primitive:
    return elementwise(
        name,
        evaluate,
        lambda g, out, _x: g * (exp(out * out) * (sign * _ROOT_PI / 2)),
        body=body_of(formula),
        domain=(centre - 0.6, centre + 0.6),
        cost=150,
    )


# The evaluations and the formulas are written so that they give a zero the same sign.
erfinv = _inverse(
    "erfinv",
    1,
    lambda p: np.copysign(scipy.special.erfinv(p), p),
    lambda p: _inverse_formula(p, (1 - p) * (1 + p)),
    centre=0,
)
erfcinv = _inverse(
    "erfcinv",
    -1,
    lambda q: np.copysign(scipy.special.erfcinv(q), 1.0 - q),
    lambda q: _inverse_formula(1 - q, q * (2 - q)),
    centre=1,
)
