"""The gamma, beta and zeta functions."""

import math
from typing import Any

import numpy as np
import scipy.special
from scipy.special import gammaln

from stagejit.numpy_api.expansions import bernoulli_numbers, series, special
from stagejit.numpy_api.ufuncs import where

STIRLING_FROM = 10


def stirling_error(x: Any) -> Any:
    """`gammaln(x) - (x - 0.5) * log(x) + x - log(2 * pi) / 2`, for `x` from `STIRLING_FROM` on."""
    inverse = 1 / x
    coefficients = [number * math.factorial(2 * k) for k, number in enumerate(bernoulli_numbers()[:10])]
    return inverse * series(inverse * inverse, coefficients)


def log_rising(x: Any, step: Any) -> Any:
    """`gammaln(x + step) - gammaln(x)`. For large `x`, Stirling's series lets the leading terms cancel exactly."""
    end = x + step
    large = (x - 0.5) * np.log1p(step / x) + step * (np.log(end) - 1) + (stirling_error(end) - stirling_error(x))
    return where((x >= STIRLING_FROM) & (end >= STIRLING_FROM) & (end < np.inf), large, gammaln(end) - gammaln(x))


def _is_pole(x: Any) -> Any:
    return (x <= 0) & (x == np.floor(x))


def _sign(x: Any) -> Any:
    """That of `gamma(x)`, away from its poles."""
    return where((x < 0) & (np.floor(x / 2) * 2 != np.floor(x)), -1.0, 1.0)


def _sin_pi(x: Any) -> Any:
    """`sin(pi * x)`, with exact zeros."""
    whole = np.rint(x.detach())
    return np.sin(np.pi * (x - whole)) * where(np.floor(whole / 2) * 2 == whole, 1.0, -1.0)


def _sine_times_exp(x: Any, exponent: Any) -> Any:
    """`sin(pi * x) / pi * exp(exponent)`, which is 0 at the integers even if the exponential overflows."""
    return _sin_pi(x) / np.pi * np.exp(where((x == np.floor(x)) & (exponent > 709), 709, exponent))


def _rounded(value: Any, is_integer: Any) -> Any:
    """Removes the rounding error from a value that is known to be an integer, and keeps its derivatives."""
    fixed = value.detach()
    return value + where(is_integer & (abs(fixed) < np.inf), np.rint(fixed) - fixed, 0)


@special(scipy.special.gammasgn)
def _gammasgn(x: Any) -> Any:
    return where(x == 0, np.copysign(1, x.detach()), where(_is_pole(x), np.nan, abs(np.sign(x)) * _sign(x)))


@special(scipy.special.gamma)
def gamma(x: Any) -> Any:
    return _rounded(np.exp(gammaln(x)) * _gammasgn(x.detach()), x == np.floor(x))


@special(scipy.special.rgamma)
def _rgamma(x: Any) -> Any:
    """The reflection formula is smooth through the zeros."""
    is_reflected = x < 0.5
    logarithm = gammaln(where(is_reflected, 1 - x, x))
    return where(abs(x) == np.inf, 0, where(is_reflected, _sine_times_exp(x, logarithm), np.exp(-logarithm)))


special(scipy.special.loggamma)(lambda x: where(x < 0, np.nan, gammaln(x)))


@special(scipy.special.betaln)
def betaln(a: Any, b: Any) -> Any:
    small, large = where(a < b, a, b), where(a < b, b, a)
    value = where(_is_pole(a) & _is_pole(b), np.inf, gammaln(small) - log_rising(large, small))
    return where((large == np.inf) & (small > 0), -np.inf, value)


@special(scipy.special.beta)
def _beta(a: Any, b: Any) -> Any:
    size = np.exp(betaln(a, b))
    return where(_is_pole(a) | _is_pole(b), size, size * (_sign(a) * _sign(b) * _sign(a + b)))


@special(scipy.special.poch)
def _poch(z: Any, m: Any) -> Any:
    """For a negative `z` both gamma functions are reflected, so that their poles cancel or become a zero."""
    end = z + m
    is_negative, ends_negative, is_whole = z < 0.5, end < 0.5, m == np.floor(m)
    is_mirrored = is_negative & ends_negative
    size = np.exp(log_rising(where(is_mirrored, 1 - end, z), m))
    parity = where(np.floor(m / 2) * 2 == m, 1.0, -1.0)
    # At a pole of both, the ratio has a limit along `z` only, so there the derivative by `m` is NaN.
    sines = where(is_whole & _is_pole(z), parity * (1 + np.sqrt(m - m)), _sin_pi(z) / _sin_pi(end))
    crossing = _sine_times_exp(z, gammaln(1 - z) + gammaln(end))
    value = where(is_mirrored, size * sines, where(is_negative, crossing, size * _sign(end)))
    value = where(_is_pole(end) & ~_is_pole(z), np.inf, value)
    return _rounded(value, is_whole & (m >= 0) & (z == np.floor(z)))


@special(scipy.special.binom)
def binom(n: Any, k: Any) -> Any:
    few = where(2 * k > n, n - k, k)
    inside = np.exp(log_rising(n - few + 1, few) - gammaln(few + 1))
    value = where(few > -0.5, inside, -_sin_pi(few) / np.pi * _beta(-few, n + 1))
    return where(_is_pole(n + 1), np.nan, _rounded(value, (n == np.floor(n)) & (k == np.floor(k))))


def hurwitz_zeta(s: Any, q: Any) -> Any:
    """The first terms of `sum((q + k) ** -s)`, and Euler and Maclaurin's sum of the others."""
    count, numbers = 12, np.array(bernoulli_numbers()[:9])
    first = np.exp(-s[..., None] * np.log(q[..., None] + np.arange(count))).sum(-1)
    end = q + count
    # The coefficients are the rising factorials of `s`, each a polynomial in it.
    rising, correction = np.polynomial.Polynomial([0, 1]), 0.0
    for k, number in enumerate(numbers):
        correction = correction + series(s, number * rising.coef) * end ** (-2.0 * k - 1)
        rising *= np.polynomial.Polynomial.fromroots([-2 * k - 1, -2 * k - 2])
    rest = np.exp((1 - s) * np.log(end)) / (s - 1) + np.exp(-s * np.log(end)) * (0.5 + correction)
    return first + where(s > 1e4, 0, rest)


def riemann_zeta(s: Any) -> Any:
    """Riemann's functional equation serves for negative `s`, where the terms of the sum would cancel."""
    is_reflected = s < -0.25
    t = np.minimum(where(is_reflected, 1 - s, s), 2000)
    direct = hurwitz_zeta(t, np.array(1.0))
    factor = 2 * np.pi * _sine_times_exp(s / 2, gammaln(t) - t * math.log(2 * math.pi))
    return where(is_reflected, factor * direct, direct)
