"""Entropies and power transforms, whose plain formulas cancel or divide by zero at their most used points."""

import math
from typing import Any

import numpy as np
import scipy.special

from stagejit.numpy_api.expansions import series, special
from stagejit.numpy_api.special import composed_special
from stagejit.numpy_api.ufuncs import where


def _entr(x: Any) -> Any:
    """At 0 the square root stands in, which is also 0 and has an infinite slope."""
    return where(x < 0, -np.inf, where(x == 0, np.sqrt(x), -x * np.log(x)))


composed_special(scipy.special.entr, _entr)


@special(scipy.special.rel_entr)
def _rel_entr(x: Any, y: Any) -> Any:
    ratio = x / y
    logarithm = where((ratio > 0.5) & (ratio < 2), np.log1p((x - y) / y), np.log(x) - np.log(y))
    return where((x != x) | (y != y), np.nan, _on_quadrant(x * logarithm, x, y))


def _on_quadrant(value: Any, x: Any, y: Any) -> Any:
    return where((x > 0) & (y > 0), value, where((x == 0) & (y >= 0), -np.sqrt(x), np.inf))


@special(scipy.special.kl_div)
def _kl_div(x: Any, y: Any) -> Any:
    entropy = _rel_entr(x, y)
    return where((x < 0) | (y < 0), entropy, entropy + (y - x))


@special(scipy.special.exprel)
def _exprel(x: Any) -> Any:
    far = where(x == np.inf, np.inf, np.expm1(x) / x)
    return where(abs(x) < 1, series(x, (1 / math.factorial(k + 1) for k in range(24))), far)


def _power_transform(logarithm: Any, exponent: Any) -> Any:
    """`expm1(exponent * logarithm) / exponent`, which is smooth through an exponent of 0."""
    product = exponent * logarithm
    limit = where(exponent == 0, logarithm, np.expm1(product) / exponent)
    return where(abs(product) < 1, logarithm * _exprel(product), limit)


special(scipy.special.boxcox)(lambda x, exponent: _power_transform(np.log(x), exponent))
special(scipy.special.boxcox1p)(lambda x, exponent: _power_transform(np.log1p(x), exponent))
