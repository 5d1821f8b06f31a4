"""Exponential, trigonometric and logarithmic integrals: a power series near 0, and a decaying integral further out."""

import math
from functools import partial
from typing import Any

import numpy as np
import scipy.special

from stagejit.numpy_api.expansions import DECAY, bernoulli_numbers, integral, series, special, special_of_order
from stagejit.numpy_api.ufuncs import where


@special_of_order(scipy.special.expn, 0, 100)
def _expn(n: int, x: Any) -> Any:
    if not n:
        return where(x < 0, np.nan, np.exp(-x) / x)
    sign, count = (-1) ** n, 24
    terms = [(-1) ** k / (math.factorial(k) * (n - 1 - k)) if k != n - 1 else 0 for k in range(count)]
    power = x ** (n - 1.0) * (sign / math.factorial(n - 1))
    # At 0, the term with a logarithm has derivatives that are 0 below the order `n - 1`, and infinite from there on.
    at_zero = -sign * x ** (n - 1.5)
    near = series(x, terms) + where(x == 0, at_zero, power * (np.log(x) - scipy.special.digamma(n)))
    length = np.minimum(np.log1p(DECAY / x.detach()), DECAY / (x.detach() + n - 1))
    far = np.exp(-x) * integral(lambda u, x: np.exp((1 - n) * u - x * np.expm1(u)), length, x, count=32)
    return where(x < 1, near, where(x == np.inf, 0, far))


special(scipy.special.exp1)(partial(_expn, 1))


@special(scipy.special.expi)
def _expi(x: Any) -> Any:
    near = np.log(x) + series(x, [np.euler_gamma, *(1 / (k * math.factorial(k)) for k in range(1, 125))])
    half = np.exp(x / 2)
    far = where(x == np.inf, np.inf, half / x * series(1 / x, map(math.factorial, range(40))) * half)
    return where(x < 0, -_expn(1, -x), where(x < 44, near, far))


def _alternating(x: Any, first: int, divisor: Any) -> Any:
    """The sum of `(-x)**k / (j! * divisor(j))` for `j = first + 2 * k`."""
    powers = range(first, first + 36, 2)
    return series(-x, (1 / (math.factorial(j) * divisor(j)) for j in powers))


@special(scipy.special.sici)
def _sici(x: Any) -> tuple[Any, Any]:
    size, square = abs(x), x * x
    inverse, sine, cosine, length = 1 / size, np.sin(size), np.cos(size), np.array(float(DECAY))
    f = inverse * integral(lambda u, r: np.exp(-u) / (1 + (u * r) ** 2), length, inverse)
    g = inverse * inverse * integral(lambda u, r: u * np.exp(-u) / (1 + (u * r) ** 2), length, inverse)
    is_near, is_infinite = size < 4, size == np.inf
    far_sine = np.sign(x.detach()) * (np.pi / 2 - where(is_infinite, 0, f * cosine + g * sine))
    far_cosine = where(is_infinite, where(x < 0, np.nan, 0.0), f * sine - g * cosine)
    near_cosine = np.euler_gamma + np.log(size) - square * _alternating(square, 2, int)
    return where(is_near, x * _alternating(square, 1, int), far_sine), where(is_near, near_cosine, far_cosine)


@special(scipy.special.fresnel)
def _fresnel(x: Any) -> tuple[Any, Any]:
    phase, length = np.pi / 2 * x * x, np.array(DECAY**0.5)
    inverse, scale, sine, cosine = 1 / phase, 2 / np.pi**1.5 / x, np.sin(phase), np.cos(phase)
    f = scale * integral(lambda u, r: np.exp(-u * u) / (1 + (u * u * r) ** 2), length, inverse)
    g = scale * inverse * integral(lambda u, r: u * u * np.exp(-u * u) / (1 + (u * u * r) ** 2), length, inverse)
    near_sine, near_cosine = (x * _alternating(phase * phase, first, lambda j: 2 * j + 1) for first in (1, 0))
    limit, is_near, is_infinite = np.sign(x.detach()) / 2, phase < 4, phase == np.inf
    return (
        where(is_near, phase * near_sine, limit - where(is_infinite, 0, f * cosine + g * sine)),
        where(is_near, near_cosine, limit + where(is_infinite, 0, f * sine - g * cosine)),
    )


@special(scipy.special.spence)
def _spence(x: Any) -> Any:
    """Bernoulli's series in `log(x)` around 1, and Euler's and Landen's reflections elsewhere."""
    is_large, logarithm = x > 4, np.log(x)
    small = where(is_large, 1 / x, x)
    is_small = small < 0.25
    u = -where(is_small, np.log1p(-small), np.log(small))
    coefficients = [1, *(number / (2 * k + 3) for k, number in enumerate(bernoulli_numbers()))]
    dilogarithm = u * (series(u * u, coefficients) - u / 4)
    product = where(small == 0, -np.sqrt(small), np.log(small) * u)  # both are 0 at 0, with an infinite slope
    value = where(is_small, np.pi**2 / 6 + product - dilogarithm, dilogarithm)
    return where(x == np.inf, np.nan, where(is_large, -logarithm * logarithm / 2 - value, value))
