"""Least squares of full rank."""

import operator
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from stagejit.eager.tensor import Tensor
from stagejit.errors import UnsupportedError
from stagejit.ir.types import FLOAT64
from stagejit.numpy_api.arguments import anywhere, as_array, as_tensor, floating
from stagejit.numpy_api.registry import implements, require_default

_EPSILON = float(np.finfo(FLOAT64).eps)


def _whitening(a: Any) -> Any:
    """A matrix `w` for which the columns of `a @ w` are orthonormal, if those of `a` are independent."""
    largest = abs(a).max((-2, -1), keepdims=True)
    w = np.eye(a.shape[-1]) / (largest + (largest == 0))
    # Forming `b.T @ b` loses half of the digits, so one pass divides the condition number by only about 1e7.
    for _ in range(2):
        b = a @ w
        values, vectors = np.linalg.eigh(b.mT @ b)
        w = w @ vectors / np.sqrt(abs(values) + _EPSILON * np.maximum(values[..., -1:], 1))[..., None, :]
    return w


def _of_tall(a: Any, tolerance: Any, name: str) -> tuple[Any, Any]:
    """`_pseudo_inverse` for a matrix with at least as many rows as columns.

    It uses `pinv(a) = w @ pinv(a @ w)`, which holds for any constant invertible `w`. With the whitening matrix for `w`,
    the normal equations of `a @ w` are well conditioned.
    """
    w = _whitening(a.detach())
    b = a @ w
    estimates = np.linalg.svdvals((b.mT @ a).detach())
    if anywhere(estimates[..., -1] <= np.maximum(tolerance, _EPSILON) * estimates[..., 0]):
        raise UnsupportedError(
            f"{name} of a tensor needs full rank, but a singular value is below the cutoff. "
            "Drop the dependent columns, or add a ridge term and use np.linalg.solve."
        )
    factor = np.linalg.cholesky(b.mT @ b)
    orthonormal = np.linalg.solve(factor, b.mT)
    return w @ np.linalg.solve(factor.mT, orthonormal), orthonormal @ a


def _pseudo_inverse(a: Any, tolerance: Any, name: str) -> tuple[Any, Any]:
    """The pseudo-inverse in float64, and a square matrix that has the same singular values as `a`."""
    a = a.astype(FLOAT64, copy=False)
    if a.size == 0:
        return a.mT.copy(), a[..., :0, :0]
    if a.shape[-2] >= a.shape[-1]:
        return _of_tall(a, tolerance, name)
    inverse, square = _of_tall(a.mT, tolerance, name)
    return inverse.mT, square


@implements(np.linalg.pinv)
def _pinv(a: Tensor, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Tensor:
    require_default("pinv", hermitian=(hermitian, False))
    if (a := floating(a)).ndim < 2:
        raise LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    rtol = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps) if rtol is None else rtol
    return _pseudo_inverse(a, rtol if rcond is None else rcond, "pinv")[0].astype(a.dtype, copy=False)


def _solved(a: Any, b: Any, rcond: Any, name: str) -> tuple[Any, Any]:
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise LinAlgError(f"Incompatible dimensions: {a.shape} and {b.shape}")
    inverse, square = _pseudo_inverse(a, max(a.shape) * _EPSILON if rcond is None else rcond, name)
    return inverse @ b, square


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, Any, int, Any]:
    a, b = floating(as_tensor(a, b)), floating(b)
    x, square = _solved(a, b, rcond, "lstsq")
    residuals = np.atleast_1d(((a @ x - b) ** 2).sum(0))[: None if a.shape[0] > a.shape[1] else 0]
    dtype = np.result_type(a.dtype, b.dtype)
    x, residuals, values = (each.astype(dtype, copy=False) for each in (x, residuals, np.linalg.svdvals(square)))
    return x, residuals, square.shape[0], values


@implements(np.polyfit)
def _polyfit(
    x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: bool = False
) -> Tensor:
    require_default("polyfit", full=(full, False), cov=(cov, False))
    beside = next(each for each in (x, y, w) if isinstance(each, Tensor))
    x, y = floating(as_tensor(x, beside)), floating(y)
    if operator.index(deg) < 0:
        raise ValueError("expected deg >= 0")
    if x.ndim != 1 or x.size == 0 or y.shape[:1] != x.shape or y.ndim > 2 or (w is not None and np.shape(w) != x.shape):
        raise TypeError("expected a vector x that isn't empty, and y and w of the same length")
    if x.size <= deg:
        raise UnsupportedError("polyfit of a tensor needs more points than its degree")
    a: Any = np.vander(x, deg + 1)
    if w is not None:
        a, y = a * as_array(w)[:, None], (y.T * as_array(w)).T
    scale = np.linalg.norm(a.detach(), axis=0)  # scaling the columns affects only the cutoff, and not the fit
    scale = scale + (scale == 0)
    rcond = x.size * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    return (_solved(a / scale, y, rcond, "polyfit")[0].T / scale).T.astype(np.result_type(a.dtype, y.dtype), copy=False)
