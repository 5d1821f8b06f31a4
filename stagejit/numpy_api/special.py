"""SciPy's ufuncs on tensors, and the sums of exponentials."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.special

from stagejit.eager.tape import record
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, converted, operand, wrap
from stagejit.ir.primitive import Primitive
from stagejit.modes import errstate
from stagejit.numpy_api.ufuncs import applied, as_dtype, given_dtype, tensors_of, weak_operand, where
from stagejit.ops import gamma, transcendental


@cache
def float_dtype(ufunc: np.ufunc, *given: Any) -> np.dtype:
    """The result dtype of one of SciPy's ufuncs, found by calling it on a sample, in place of `resolve_dtypes`."""
    result = ufunc(*[each(1) if isinstance(each, type) else np.ones(1, each) for each in given])
    return (result[0] if isinstance(result, tuple) else result).dtype


def direct_special(ufunc: np.ufunc, primitive: Primitive, **attrs: Any) -> None:
    """Implements one of SciPy's ufuncs by one primitive."""

    def call(x: Any) -> Tensor:
        x = operand(x)
        return wrap(record(primitive, converted(x, float_dtype(ufunc, x.dtype)), **attrs))

    IMPLEMENTATIONS[ufunc] = call


def composed_special(ufunc: np.ufunc, function: Callable[..., Any]) -> None:
    """Implements one of SciPy's ufuncs by a function of tensors, which have the dtype of the result."""

    def call(*inputs: Any) -> Tensor:
        values = [weak_operand(x) for x in inputs]
        dtype = float_dtype(ufunc, *map(given_dtype, values))
        with errstate(all="ignore"):  # SciPy's ufuncs give no floating-point warnings
            return function(*tensors_of([as_dtype(x, dtype) for x in values]))

    IMPLEMENTATIONS[ufunc] = call


def _times_logarithm(logarithm: np.ufunc, pole: float, x: Tensor, y: Tensor) -> Any:
    """`x * logarithm(y)`, which is 0 where `x` is 0.

    `y` is replaced there only if its logarithm isn't finite, so that the derivative by `x` stays right elsewhere.
    """
    return x * logarithm(where((x == 0) & ((y <= pole) | (y == np.inf)), pole + 1, y))


def _logit(p: Tensor) -> Tensor:
    centred = 2 * p - 1
    is_central = abs(centred) < 0.5  # where the two logarithms would cancel
    return where(is_central, 2 * np.arctanh(where(is_central, centred, 0)), np.log(p) - np.log1p(-p))


direct_special(scipy.special.expit, transcendental.sigmoid)
direct_special(scipy.special.erf, transcendental.erf)
direct_special(scipy.special.erfc, transcendental.erfc)
direct_special(scipy.special.gammaln, gamma.gammaln)
direct_special(scipy.special.digamma, gamma.polygamma, order=0)
composed_special(scipy.special.xlogy, partial(_times_logarithm, np.log, 0))
composed_special(scipy.special.xlog1py, partial(_times_logarithm, np.log1p, -1))
composed_special(scipy.special.logit, _logit)
composed_special(scipy.special.ndtr, lambda x: scipy.special.erfc(x * -(0.5**0.5)) / 2)
composed_special(scipy.special.log_expit, lambda x: -np.logaddexp(0, -x))


def log_sum_exp(a: Tensor, axis: Any, keepdims: bool) -> Any:
    """The maximum plus `log1p` of the other terms, which keeps small terms and their derivatives accurate."""
    if a.size == 0:
        return a.sum(axis, keepdims=keepdims) - np.inf
    top = a.max(axis, keepdims=True)
    is_top = a == top
    is_alone = is_top.sum(axis, a.dtype, keepdims=True) == 1
    others = where(is_top & is_alone, 0, np.exp(applied(transcendental.gap, a, top))).sum(axis, keepdims=True)
    result = top + np.log1p(where(is_alone, others, others - 1))
    return result if keepdims or not a.ndim else result.squeeze(axis)
