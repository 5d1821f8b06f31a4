"""Special functions with SciPy's signatures, differentiable to any order.

Each takes tensors, and gives SciPy's own result when no argument is one. The elementwise functions but
`polygamma` are SciPy's ufuncs themselves.
"""

import operator
from typing import Any

import numpy as np
import scipy.special
from scipy.special import digamma, erf, erfc, expit, gammaln, log_expit, logit, ndtr, xlog1py, xlogy

from stagejit.eager.tensor import Tensor
from stagejit.errors import UnsupportedError
from stagejit.modes import errstate
from stagejit.numpy_api.arguments import as_array, floating, holds_tensor
from stagejit.numpy_api.special import log_sum_exp
from stagejit.numpy_api.ufuncs import applied, promoted, tensors_of, weak_operand, where
from stagejit.ops import gamma
from stagejit.ops.elementwise import checked_order
from stagejit.ops.transcendental import gap

__all__ = [
    "digamma",
    "erf",
    "erfc",
    "expit",
    "gammaln",
    "log_expit",
    "log_softmax",
    "logit",
    "logsumexp",
    "ndtr",
    "polygamma",
    "softmax",
    "xlog1py",
    "xlogy",
]

_Axes = int | tuple[int, ...] | None


def polygamma(n: Any, x: Any) -> Any:
    """The `n`th derivative of `digamma`. With a tensor, `n` is one integer, and float32 stays float32."""
    if not holds_tensor(x):
        return scipy.special.polygamma(n, x)
    if np.ndim(n):
        raise UnsupportedError("the order of polygamma of a tensor must be one integer")
    return applied(gamma.polygamma, floating(x), order=checked_order(operator.index(n)))


def logsumexp(a: Any, axis: _Axes = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    """`log(sum(b * exp(a)))` without overflow. With `return_sign`, that of the sum's magnitude, and its sign."""
    if not holds_tensor([a, b]):
        return scipy.special.logsumexp(a, axis, b, keepdims, return_sign)
    if b is None and not return_sign:
        return log_sum_exp(floating(a), axis, keepdims)
    given = [weak_operand(as_array(x) if holds_tensor(x) else x) for x in (a, 1 if b is None else b)]
    a, b = map(floating, tensors_of(promoted(given)))
    with errstate(divide="ignore", invalid="ignore"):
        shift, total = _shifted_sum(a, b, axis)
        results = shift + np.log(abs(total) if return_sign else total), np.sign(where(shift == -np.inf, 0, total))
    result, sign = results if keepdims or not total.ndim else (x.squeeze(axis) for x in results)
    return (result, sign) if return_sign else result


def _shifted_sum(a: Tensor, b: Tensor, axis: _Axes) -> tuple[Any, Any]:
    counted = where(b == 0, -np.inf, a.detach())
    shift = counted.max(axis, keepdims=True) if counted.size else counted.sum(axis, keepdims=True) - np.inf
    exponent = applied(gap, a, shift)
    # A term of weight 0 adds nothing, even if it is infinite. A finite term is kept, for its derivative by the weight.
    exponent = where((b != 0) | (exponent < np.log(np.finfo(a.dtype).max) - 1), exponent, -np.inf)
    return shift, (b * np.exp(exponent)).sum(axis, keepdims=True)


def softmax(x: Any, axis: _Axes = None) -> Any:
    """`exp(x) / sum(exp(x))` over `axis`, or over all of `x`, without overflow."""
    if not holds_tensor(x):
        return scipy.special.softmax(x, axis)
    x = floating(x)
    terms = np.exp(x - x.detach().max(axis, keepdims=True))  # the result doesn't depend on the shift, at any order
    return terms / terms.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: _Axes = None) -> Any:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    if not holds_tensor(x):
        return scipy.special.log_softmax(x, axis)
    x = floating(x)
    top = x.detach().max(axis, keepdims=True)
    shifted = x - where(np.isfinite(top), top, 0)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
