"""What the special functions are composed from: series, quadrature, and their entry in the table of ufuncs.

A composition computes all of its branches everywhere, and selects with `where`, which keeps the infinities and NaNs of
the other branches out of every derivative. It works in float64 and rounds at the end, as SciPy does.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import scipy.special

from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, operand
from stagejit.errors import UnsupportedError
from stagejit.ir.types import FLOAT64
from stagejit.modes import errstate
from stagejit.numpy_api.arguments import as_array, known
from stagejit.numpy_api.special import float_dtype
from stagejit.numpy_api.ufuncs import applied, as_dtype, given_dtype, tensors_of, weak_operand, where
from stagejit.ops.polynomials import power_series

_Function = Callable[..., Any]

# An integral to infinity is cut off where the integrand has fallen by this power of e.
DECAY = 44


def in_float64(function: _Function, dtype: np.dtype, *inputs: Any) -> Any:
    """Calls `function` on float64 tensors, and converts its results to `dtype`."""
    values = [weak_operand(x) for x in inputs]
    if dtype.kind != "f":
        raise UnsupportedError(f"this special function takes real tensors only, not {dtype.name}")
    with errstate(all="ignore"):  # SciPy's ufuncs give no floating-point warnings
        result = function(*tensors_of([as_dtype(x, FLOAT64) for x in values]))
        if isinstance(result, tuple):
            return tuple(each.astype(dtype, copy=False) for each in result)
        return result.astype(dtype, copy=False)


def result_dtype(ufunc: np.ufunc, *inputs: Any) -> np.dtype:
    return float_dtype(ufunc, *[given_dtype(weak_operand(x)) for x in inputs])


def special(ufunc: np.ufunc) -> Callable[[_Function], _Function]:
    """Implements one of SciPy's ufuncs by a function of float64 tensors."""

    def register(function: _Function) -> _Function:
        IMPLEMENTATIONS[ufunc] = lambda *inputs: in_float64(function, result_dtype(ufunc, *inputs), *inputs)
        return function

    return register


def integers(name: str, orders: Any, low: int, high: int) -> np.ndarray:
    """The values of an order or a degree, on which the length of a recurrence depends. A trace guards them."""
    orders = as_array(orders)
    if isinstance(orders, Tensor) and operand(orders).edge:
        raise UnsupportedError(f"{name} is not differentiable by its order or degree; detach that")
    values = np.asarray(known(orders))
    if not np.all((values == np.rint(values)) & (low <= values) & (values <= high)):
        raise UnsupportedError(f"{name} of a tensor takes only orders that are integers from {low} to {high}")
    return values.astype(np.int64)


def for_each_order(function: _Function, orders: np.ndarray, x: Tensor) -> Any:
    """`function(order, x)` for an array of orders, which broadcasts against `x`."""
    first, *others = np.unique(orders).tolist() or [0]
    result = function(first, x)
    for order in others:
        result = where(orders == order, function(order, x), result)
    return result * np.ones(orders.shape, x.dtype) if orders.ndim and not others else result


def special_of_order(ufunc: np.ufunc, low: int, high: int) -> Callable[[_Function], _Function]:
    """As `special`, for a function of one integer from `low` to `high`, and one tensor."""

    def register(function: _Function) -> _Function:
        def call(order: Any, x: Any) -> Any:
            orders = integers(ufunc.__name__, order, low, high)
            return in_float64(lambda x: for_each_order(function, orders, x), result_dtype(ufunc, order, x), x)

        IMPLEMENTATIONS[ufunc] = call
        return function

    return register


def series(x: Tensor, coefficients: Iterable[float]) -> Any:
    """The polynomial with these coefficients. The constant term comes first."""
    return applied(power_series, x, coefficients=tuple(map(float, coefficients)))


def magnitude(x: Tensor) -> Any:
    """`abs(x)`, but with the derivatives of `x` at 0, for reflecting a function that is smooth there."""
    return where(x < 0, -x, x)


@cache
def _gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]. A rule from a library has too few digits near 0, where our integrands are large."""
    angles = np.pi * (np.arange(count) + 0.75) / (count + 0.5)
    k = np.arange(count + 1)
    terms = np.array([math.comb(2 * i, i) * math.comb(2 * (count - i), count - i) / 4**count for i in k.tolist()])
    for _ in range(6):  # Newton's method on the Legendre polynomial, as a sum of cosines of the angle
        phases = np.outer(angles, count - 2 * k)
        slopes = np.sin(phases) @ (terms * (2 * k - count))
        angles = angles - np.cos(phases) @ terms / slopes
    return np.sin(angles / 2) ** 2, 1 / slopes**2


def integral(integrand: _Function, length: Any, *parameters: Any, count: int = 48) -> Any:
    """The integral of `integrand(u, *parameters)` from 0 to `length`, for each element.

    The nodes lie along a new axis, so that compiled code is one loop over them.
    """
    nodes, weights = _gauss_legendre(count)
    values = integrand(length[..., None] * nodes, *[x[..., None] for x in parameters])
    return (values * weights).sum(-1) * length


@cache
def bernoulli_numbers() -> list[float]:
    """`B(k) / k!` for the even `k` from 2 on."""
    return [(-1) ** (k + 1) * 2 * scipy.special.zeta(2 * k) / (2 * math.pi) ** (2 * k) for k in range(1, 16)]
