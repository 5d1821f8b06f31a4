"""Norms of vectors and matrices. At zero, where a norm has a kink, its own derivatives are 0."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stagejit.eager.tensor import Tensor
from stagejit.ir.types import FLOAT64
from stagejit.numpy_api.arguments import floating, has_gradient
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.ufuncs import with_cusp

_Axes = tuple[int, ...]


def power_off_zero(x: Any, exponent: Any) -> Any:
    """`x ** exponent`, except that a zero gives zero and gets no gradient.

    It is written with arithmetic, because `where` would start a cotangent mask, which costs more.
    """
    is_zero = (x == 0).astype(x.dtype)
    return (x + is_zero) ** exponent * (1 - is_zero)


def _extreme(magnitudes: Any, axes: _Axes, order: float) -> Any:
    if order < 0:
        return magnitudes.min(axes, keepdims=True)
    is_empty = any(magnitudes.shape[axis] == 0 for axis in axes)
    return (magnitudes.sum if is_empty else magnitudes.max)(axes, keepdims=True)


def _of_vectors(x: Any, order: Any, axes: _Axes) -> Any:
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    is_variable = has_gradient(order)
    order = order.astype(x.dtype).reshape(()) if is_variable else 2.0 if order is None else float(order)
    if abs(order) == math.inf:
        return _extreme(abs(x), axes, order)
    if order == 0 or (order == 1 and not is_variable):
        return (abs(x) if order else x**0 * (x != 0)).sum(axes, keepdims=True)
    if order < 0:
        total = power_off_zero(abs(x), order).sum(axes, keepdims=True)
        has_zero = (x == 0).any(axes, keepdims=True).astype(x.dtype)
        return (total + has_zero) ** (1 / order) * (1 - has_zero)
    base = np.where(x < 0, -x, x) if is_variable else x  # the derivative by the order takes its logarithm
    terms = base**order if order % 2 == 0 else power_off_zero(abs(x), order)  # an even power is smooth at zero
    return with_cusp(power_off_zero(terms.sum(axes, keepdims=True), 1 / order), x)


def _spectral(x: Any, order: Any) -> Any:
    """A matrix norm that is defined by singular values. It reduces the last two axes, and keeps them with size 1."""
    if order == 2:  # the largest singular value stays accurate when it is squared
        wide = (x if x.shape[-2] <= x.shape[-1] else x.mT).astype(FLOAT64, copy=False)
        largest = np.linalg.eigvalsh(wide @ wide.mT)[..., None, -1:].sum(-1, keepdims=True)
        return power_off_zero(largest, 0.5).astype(x.dtype, copy=False)
    values = np.linalg.svdvals(x)[..., None, :]
    return values.sum(-1, keepdims=True) if order == "nuc" else values.min(-1, keepdims=True)


def _of_matrices(x: Any, order: Any, axes: _Axes) -> Any:
    if axes[0] == axes[1]:
        raise ValueError("Duplicate axes given.")
    if order in (None, "fro", "f"):
        return _of_vectors(x, 2, axes)
    if order in (2, -2, "nuc"):
        return np.moveaxis(_spectral(np.moveaxis(x, axes, (-2, -1)), order), (-2, -1), axes)
    if order not in (1, -1, math.inf, -math.inf):
        raise ValueError("Invalid norm order for matrices.")
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    return _extreme(abs(x).sum(summed, keepdims=True), (compared,), order)


def _shaped(kept: Any, axes: _Axes, keepdims: bool) -> Tensor:
    return kept if keepdims else kept.squeeze(axes)


@implements(np.linalg.vector_norm)
def _vector_norm(x: Tensor, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return _shaped(_of_vectors(floating(x), ord, axes), axes, keepdims)


@implements(np.linalg.norm)
def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    if axis is None and ord is None:
        return _vector_norm(x, keepdims=keepdims)
    if not (axis is None or isinstance(axis, tuple) or hasattr(axis, "__int__")):
        raise TypeError("'axis' must be None, an integer or a tuple of integers")
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (int(axis),)
    if len(given) not in (1, 2):
        raise ValueError("Improper number of dimensions to norm.")
    axes = tuple(normalize_axis_index(each, x.ndim) for each in given)
    return _shaped((_of_vectors if len(axes) == 1 else _of_matrices)(floating(x), ord, axes), axes, keepdims)


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    return _norm(x, ord, (-2, -1), keepdims)
