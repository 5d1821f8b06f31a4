"""Least squares and the pseudo-inverse, at any rank."""

import operator
import warnings
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, wrap
from stagejit.ir.types import FLOAT64
from stagejit.numpy_api.arguments import anywhere, as_array, as_tensor, floating, holds_tensor
from stagejit.numpy_api.decompositions import sides, symmetric_from
from stagejit.numpy_api.registry import implements, require_default
from stagejit.ops import singular

_EPSILON = float(np.finfo(FLOAT64).eps)


def pseudo_inverse(a: Any, rtol: Any, atol: Any = 0.0, combine: Any = np.add) -> tuple[Any, Any, Any]:
    """The pseudo-inverse in float64, the rank, and the singular values.

    Those up to the cutoff count as zero. `combine` makes that from the absolute tolerance and the relative one.
    """
    noise = 8 * max(sides(a)) * float(np.finfo(a.dtype).eps)
    a = a.astype(FLOAT64, copy=False)
    values: Any = np.linalg.svd(a, full_matrices=False).S
    if 0 in a.shape[-2:]:
        return a.mT.copy(), (values > 0).sum(-1), values
    sizes = values.detach()[..., None, :]
    relative, absolute = (as_array(x)[..., None, None] for x in (rtol, atol))
    is_kept = sizes > combine(absolute, relative * sizes[..., :1])
    rank = is_kept.sum(-1, keepdims=True)
    if rank.shape[:-2] != a.shape[:-2]:
        a = np.broadcast_to(a, rank.shape[:-2] + a.shape[-2:])
    if not holds_tensor([rtol, atol]) and relative.ndim == 2 and rtol <= noise and not np.any(atol):
        return wrap(record(singular.pseudo_inverse, operand(a), operand(rank))), rank[..., 0, 0], values
    # The usual derivative assumes that the dropped singular values are zero. Where they aren't, they turn the kept
    # singular vectors, so the derivative must go through those. At rank 0 either way adds nothing, at any order.
    exact_rank = rank * (is_kept | (sizes <= noise * sizes[..., :1])).all(-1, keepdims=True)
    exact = record(singular.pseudo_inverse, operand(a), operand(exact_rank))
    truncated = singular.truncated_inverse(record, operand(a), operand(rank - exact_rank))
    return wrap(exact) + wrap(truncated), rank[..., 0, 0], values


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Tensor:
    a = floating(a)
    rtol = max(sides(a)) * float(np.finfo(a.dtype).eps) if rtol is None else rtol
    inverse = pseudo_inverse(symmetric_from(a) if hermitian else a, rtol if rcond is None else rcond)[0]
    return inverse.astype(a.dtype, copy=False)


def _solved(a: Any, b: Any, rcond: Any) -> tuple[Any, Any, Any]:
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise LinAlgError(f"Incompatible dimensions: {a.shape} and {b.shape}")
    rcond = max(sides(a)) * _EPSILON if rcond is None else rcond
    inverse, rank, values = pseudo_inverse(a, rcond if 0 <= rcond < 1 else _EPSILON / 2)  # as LAPACK reads it
    return inverse @ b, rank, values


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, Any, Any, Any]:
    a, b = floating(as_tensor(a, b)), floating(b)
    x, rank, values = _solved(a, b, rcond)
    has_residuals = a.shape[0] > a.shape[1] and not anywhere(rank < a.shape[1])
    residuals = np.atleast_1d(((a @ x - b) ** 2).sum(0))[: None if has_residuals else 0]
    dtype = np.result_type(a.dtype, b.dtype)
    x, residuals, values = (each.astype(dtype, copy=False) for each in (x, residuals, values))
    return x, residuals, rank.astype(np.int32), values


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
    a: Any = np.vander(x, deg + 1)
    if w is not None:
        a, y = a * as_array(w)[:, None], (y.T * as_array(w)).T
    scale = np.linalg.norm(a, axis=0)  # below full rank, it decides which of the best fits is the shortest
    scale = scale + (scale == 0)
    rcond = x.size * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    coefficients, rank, _ = _solved(a / scale, y, rcond)
    if anywhere(rank <= deg):
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=4)
    return (coefficients.T / scale).T.astype(np.result_type(a.dtype, y.dtype), copy=False)
