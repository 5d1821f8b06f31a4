"""Relatives of the error function and of the normal distribution."""

import math
from typing import Any

import numpy as np
import scipy.special
from scipy.special import erfcinv, erfcx, ndtr

from stagejit.numpy_api.expansions import DECAY, integral, magnitude, series, special
from stagejit.numpy_api.special import composed_special, direct_special
from stagejit.numpy_api.ufuncs import where
from stagejit.ops import error_functions

direct_special(erfcx, error_functions.erfcx, order=0)
direct_special(scipy.special.erfinv, error_functions.erfinv)
direct_special(erfcinv, error_functions.erfcinv)
composed_special(scipy.special.ndtri, lambda p: 0 - erfcinv(2 * p) * math.sqrt(2))  # negating would give -0.0 at 0.5


def _log_ndtr(x: Any) -> Any:
    left = np.log(erfcx(x * -(0.5**0.5)) / 2) - x * (x / 2)
    return where(x < 0, left, np.log1p(-ndtr(-x)))


composed_special(scipy.special.log_ndtr, _log_ndtr)


@special(scipy.special.dawsn)
def _dawsn(x: Any) -> Any:
    square, inverse = x * x, 1 / x
    near = x * np.exp(-square) * series(square, (1 / (math.factorial(k) * (2 * k + 1)) for k in range(130)))
    far = inverse * series(inverse * inverse, (math.prod(range(1, 2 * k, 2)) / 2 ** (k + 1) for k in range(44)))
    return where(square < 46, near, far)


@special(scipy.special.owens_t)
def _owens_t(h: Any, a: Any) -> Any:
    """Its defining integral, after an identity that brings `a` below 1."""
    size, slope = magnitude(h), magnitude(a)
    is_steep = slope > 1
    other = where(slope == np.inf, np.inf, size * slope)
    height, end = where(is_steep, other, size), where(is_steep, 1 / slope, slope)
    cutoff = (2 * DECAY) ** 0.5 / height.detach()
    length = where(end > cutoff, cutoff, end)
    area = integral(lambda t, h: np.exp(-((h * t) ** 2) / 2) / (1 + t * t), length, height, count=32)
    direct = where(height > 40, 0, area * np.exp(-(height * height) / 2) / (2 * np.pi))
    first, second = ndtr(-size), ndtr(-other)
    value = where(is_steep, (first + second) / 2 - first * second - direct, direct)
    return where(a < 0, -value, value)
