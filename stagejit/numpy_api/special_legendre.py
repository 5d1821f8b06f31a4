"""Associated Legendre functions of integer degree and order, which may be arrays."""

from typing import Any

import numpy as np
import scipy.special
from scipy.special import gammaln

from stagejit.eager.tensor import IMPLEMENTATIONS
from stagejit.numpy_api.expansions import in_float64, integers, result_dtype
from stagejit.numpy_api.ufuncs import where

HIGHEST_DEGREE = 150  # beyond it, the functions that aren't normalised overflow


def degrees_and_orders(name: str, n: Any, m: Any) -> Any:
    return np.broadcast_arrays(integers(name, n, 0, HIGHEST_DEGREE), integers(name, m, -HIGHEST_DEGREE, HIGHEST_DEGREE))


def polynomial_part(n: np.ndarray, m: np.ndarray, x: Any, is_normalised: bool) -> Any:
    """The function divided by `(1 - x * x) ** (abs(m) / 2)`, with Condon and Shortley's phase.

    If it `is_normalised`, its square has the integral 1 over [-1, 1].
    """
    order = np.minimum(abs(m), n)
    lower, current = 0.0, 1.0 + 0 * np.sign(x)
    for step in range(1, int((n - order).max(initial=0)) + 1):
        degree = order + step
        higher = (2 * degree - 1) / step * x * current - (degree + order - 1) / step * lower
        lower, current = current, higher if np.all(degree <= n) else where(degree <= n, higher, current)
    start = np.cumprod(abs(2.0 * np.arange(HIGHEST_DEGREE + 1) - 1))[order]  # 1 * 3 * ... * (2 * order - 1)
    root = np.exp((gammaln(n - order + 1) - gammaln(n + order + 1)) / 2)
    scale = start * root * np.sqrt(n + 0.5) if is_normalised else np.where(m < 0, start * root * root, start)
    return current * np.where(abs(m) > n, 0, scale * np.where((m > 0) & (m % 2 == 1), -1, 1))


def associated(n: np.ndarray, m: np.ndarray, x: Any, is_normalised: bool = False) -> Any:
    value = polynomial_part(n, m, x, is_normalised)
    if not m.any():
        return value
    # The product is accurate near 1, but its derivative cancels near 0.
    base = where(abs(x) < 0.5, 1 - x * x, (1 - x) * (1 + x))
    return value * base ** np.where(abs(m) > n, 0, abs(m) / 2)


def _lpmv(m: Any, v: Any, x: Any) -> Any:
    degree = integers("lpmv", v, -HIGHEST_DEGREE, HIGHEST_DEGREE)
    n, order = degrees_and_orders("lpmv", np.maximum(degree, -1 - degree), m)

    def compute(x: Any) -> Any:
        return where((abs(x) > 1) & (order != 0) | (-order > n), np.nan, associated(n, order, x))

    return in_float64(compute, result_dtype(scipy.special.lpmv, m, v, x), x)


IMPLEMENTATIONS[scipy.special.lpmv] = _lpmv
