"""Bessel functions of integer order."""

import math
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.special

from stagejit.eager.tensor import IMPLEMENTATIONS
from stagejit.numpy_api.arguments import floating
from stagejit.numpy_api.expansions import (
    DECAY,
    for_each_order,
    integers,
    integral,
    result_dtype,
    series,
    special,
    special_of_order,
)
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.special import direct_special
from stagejit.numpy_api.ufuncs import applied, where
from stagejit.ops.bessel import bessel_j, hankel_coefficients

HIGHEST_ORDER = 100
_HIGHEST_MODIFIED_ORDER = 30  # the series of `iv` grows with the square of the order


def _signed_j(order: int, x: Any) -> Any:
    value = applied(bessel_j, x, degree=abs(order))
    return -value if order < 0 and order % 2 else value


def _jv(order: Any, x: Any) -> Any:
    orders = integers("jv", order, -HIGHEST_ORDER, HIGHEST_ORDER)
    return for_each_order(_signed_j, orders, floating(x).astype(result_dtype(scipy.special.jv, order, x), copy=False))


direct_special(scipy.special.j0, bessel_j, degree=0)
direct_special(scipy.special.j1, bessel_j, degree=1)
IMPLEMENTATIONS[scipy.special.jv] = _jv


@cache
def _i_series(order: int, reach: float) -> list[float]:
    """That of `iv(order, x) / x**order` in the powers of `(x / reach) ** 2`, which keeps the coefficients in range."""
    terms = [1 / (2**order * math.factorial(order))]
    while terms[-1] > 1e-20 * max(terms):
        terms.append(terms[-1] * reach**2 / (4 * len(terms) * (len(terms) + order)))
    return terms


def _modified_i(order: int, x: Any, is_scaled: bool) -> Any:
    order, size = abs(order), abs(x)
    reach = 24 + order**2 / 2
    near = series((x / reach) ** 2, _i_series(order, reach))
    near = near * x**order if order else near
    far = series(-1 / size, hankel_coefficients(order, 40)) / np.sqrt(size) * (2 * np.pi) ** -0.5
    far = where(x < 0, -far, far) if order % 2 else far
    if is_scaled:
        return where(size < reach, near * np.exp(-size), far)
    half = np.exp(size / 2)  # the whole exponential overflows before the result does
    return where(size < reach, near, far * half * half)


def _k_near_zero(order: int, x: Any) -> Any:
    """The series of `k0` or `k1`, which has a logarithm."""
    k, quarter = np.arange(14), x * x / 4
    plain = 1 / (scipy.special.gamma(k + 1) * scipy.special.gamma(k + order + 1))
    harmonic = (scipy.special.digamma(k + 1) + scipy.special.digamma(k + order + 1)) / 2
    total = series(quarter, plain * harmonic) - np.log(x / 2) * series(quarter, plain)
    return 1 / x - x / 2 * total if order else total


def _k_of_first_orders(order: int, x: Any, is_scaled: bool) -> Any:
    """Away from 0 it is the integral of `exp(-x * cosh(t)) * cosh(order * t)`, with `u**2 = x * (cosh(t) - 1)`."""

    def integrand(u: Any, inverse: Any) -> Any:
        ratio = u * u * inverse
        return 2 * np.exp(-(u * u)) * (1 + ratio if order else 1) / np.sqrt(2 + ratio)

    far = integral(integrand, np.array(DECAY**0.5), 1 / x, count=32) / np.sqrt(x)
    near = where(x == 0, np.inf, _k_near_zero(order, x))
    return where(x < 1.5, near * np.exp(x), far) if is_scaled else where(x < 1.5, near, far * np.exp(-x))


def _modified_k(order: int, x: Any, is_scaled: bool) -> Any:
    if abs(order) < 2:
        return _k_of_first_orders(abs(order), x, is_scaled)
    lower, current = (_k_of_first_orders(each, x, is_scaled) for each in (0, 1))
    for k in range(1, abs(order)):
        lower, current = current, lower + 2 * k / x * current
    return current


for _letter, _function in (("i", _modified_i), ("k", _modified_k)):
    for _suffix in ("", "e"):
        _chosen = partial(_function, is_scaled=bool(_suffix))
        _general = getattr(scipy.special, f"{_letter}v{_suffix}")
        special_of_order(_general, -_HIGHEST_MODIFIED_ORDER, _HIGHEST_MODIFIED_ORDER)(_chosen)
        for _order in (0, 1):
            special(getattr(scipy.special, f"{_letter}{_order}{_suffix}"))(partial(_chosen, _order))

implements(np.i0)(lambda x: scipy.special.i0(floating(x)))
