"""The logarithm of the gamma function, and its derivatives."""

import math
from functools import cache
from typing import Any

import numpy as np
import scipy.special
from numpy.polynomial import Polynomial

from stagejit.ir.primitive import Example, Primitive
from stagejit.ops.arithmetic import by_squaring, mul
from stagejit.ops.elementwise import elementwise, type_with_order
from stagejit.ops.formulas import body_of, evaluation_of, polynomial

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
_STIRLING = [number / (k * (k - 1)) for k, number in _BERNOULLI.items()]
_STIRLING_FROM = 9

# Taylor's series of gammaln(2 + t) / t, whose terms shrink fourfold at |t| = 1/2.
_NEAR_TWO = [1 - np.euler_gamma, *((-1) ** k * scipy.special.zetac(k) / k for k in range(2, 28))]


def _gammaln_formula(x: Any) -> Any:
    """Steps to the series at 2, which keeps the zeros at 1 and 2 accurate, or else takes Stirling's."""
    reflected = x < -0.5
    z = np.where(reflected, -x, x)
    whole = np.rint(z)
    t, is_large = z - whole, whole >= _STIRLING_FROM
    steps = np.where(whole < 1, abs(z) * (z + 1), np.where(whole < 2, z, 1))
    for k in range(1, _STIRLING_FROM - 2):
        steps = np.where(whole >= k + 2, steps * (z - k), steps)
    logarithm, inverse = np.log(np.where(is_large, z, steps)), 1 / z
    near = t * polynomial(t, _NEAR_TWO[: 12 if x.dtype.itemsize == 4 else None])
    series = inverse * polynomial(inverse * inverse, _STIRLING) + (math.log(2 * math.pi) - 1) / 2
    direct = np.where(is_large, (z - 0.5) * (logarithm - 1) + series, near + np.where(whole < 2, -logarithm, logarithm))
    mirrored = np.where(t == 0, np.inf, -np.log(abs(np.sin(np.pi * t)) * z / np.pi) - direct)
    return np.where(abs(x) == np.inf, x, np.where(reflected, mirrored, direct))


def _polygamma_of_positive(z: Any, order: int) -> Any:
    """The first terms of `order! * sum((z + k) ** -(order + 1))`, and Euler and Maclaurin's sum of the others."""
    scale = math.factorial(order) ** (1 / (order + 1))  # inside the powers, so that they overflow only with the result
    count = 10 + order // 2
    inverse = 1 / (z + count)
    weights = [number * math.comb(k + order, k) / (k + order) for k, number in _BERNOULLI.items()]
    rest = inverse * (0.5 + inverse * polynomial(inverse * inverse, weights))
    if order:
        total = (rest + 1 / order) * scale * by_squaring(np.multiply, scale * inverse, order)
    else:
        total = rest - np.log(z + count)
    for k in reversed(range(count)):
        total = total + by_squaring(np.multiply, scale / (z + k if k else z), order + 1)
    return total if order % 2 else -total


@cache
def _cotangent_derivative(order: int) -> Polynomial:
    """That of `pi * cot(pi * x)`, as a polynomial in this very function."""
    return _cotangent_derivative(order - 1).deriv() * Polynomial([-(np.pi**2), 0, -1]) if order else Polynomial([0, 1])


def _polygamma_formula(x: Any, order: int) -> Any:
    direct = _polygamma_of_positive(np.where(x < 0, 1 - x, x), order)
    t = x - np.rint(x)
    cotangent = np.pi * np.sin(np.pi * (0.5 - abs(t))) / np.sin(np.pi * t)  # exactly 0 halfway between poles
    periodic = polynomial(cotangent * cotangent, _cotangent_derivative(order).coef.tolist()[1 - order % 2 :: 2])
    result = np.where(x < 0, -direct - periodic if order % 2 else direct - periodic * cotangent, direct)
    if not order:
        return np.where((x < 0) & (t == 0), np.nan, result)
    return np.where((x <= 0) & (x == np.rint(x)), np.inf if order % 2 else -np.inf, result)


def _evaluate_polygamma(x: np.ndarray, order: int) -> np.ndarray:
    """SciPy's functions lose digits at negative arguments."""
    formula = evaluation_of(_polygamma_formula)
    if order:
        return formula(x, order=order)
    digamma, negative = scipy.special.digamma(x), x < 0
    return np.where(negative, formula(x, order=0), digamma) if negative.any() else digamma


polygamma: Primitive = elementwise(
    "polygamma",
    _evaluate_polygamma,
    lambda ap, g, _out, x, order: ap(mul, g, ap(polygamma, x, order=order + 1)),
    body=body_of(_polygamma_formula),
    infer=type_with_order,
    has_poles=True,
    cost=120,
    examples=(Example(((3, 5),), {"order": 0}, 0.8, 3.0),),
)
gammaln = elementwise(
    "gammaln",
    scipy.special.gammaln,
    lambda g, _out, x: g * polygamma(x, order=0),
    body=body_of(_gammaln_formula),
    domain=(0.5, 3.0),
    cost=120,
)
