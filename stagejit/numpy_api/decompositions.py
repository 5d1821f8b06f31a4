"""`np.linalg`'s SVD, QR and general eigenvalues, and the rank and the condition number."""

import math
import operator
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from stagejit.eager.complex_tensor import joined
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, shape_of, wrap
from stagejit.numpy_api.arguments import as_array, floating
from stagejit.numpy_api.linalg import check_square, rows_and_columns, square_matrices
from stagejit.numpy_api.registry import implements, require_default
from stagejit.ops import factorisations, general_eigen, singular

# NumPy doesn't export the named tuples that it returns.
_SVDResult: Any = type(np.linalg.svd(np.empty((0, 0))))
_QRResult: Any = type(np.linalg.qr(np.empty((0, 0))))
_EigResult: Any = type(np.linalg.eig(np.empty((0, 0))))


def symmetric_from(a: Any, lower: bool = True) -> Any:
    """The symmetric matrix for which one triangle of `a` stands."""
    check_square(shape_of(a))
    below = np.tri(rows_and_columns(a.shape)[0], dtype=bool)
    return np.where(below if lower else below.T, a, a.mT)


def _identities(like: Any, rows: int, columns: int) -> Any:
    return np.zeros_like(like, shape=(*like.shape[:-2], rows, columns)) + np.eye(rows, columns, dtype=like.dtype)


def sides(a: Any) -> tuple[Any, int]:
    """As `rows_and_columns`, but the rows of a tall matrix may stay symbolic, as the number of data points often is."""
    if a.ndim >= 2 and a.shape[-2] > (columns := operator.index(a.shape[-1])):
        return a.shape[-2], columns
    return rows_and_columns(a.shape)


@implements(np.linalg.svdvals)
def _svdvals(x: Tensor, /) -> Tensor:
    sides(x)
    return wrap(record(singular.svdvals, operand(floating(x))))


def _symmetric_svd(a: Any) -> Any:
    values, vectors = np.linalg.eigh(a)
    order = np.argsort(abs(values), axis=-1)[..., ::-1]
    values, u = np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[..., None, :], -1)
    return _SVDResult(u, abs(values), np.where(values[..., None, :] < 0, -u, u).mT)


@implements(np.linalg.svd)
def _svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    x, (rows, columns) = floating(a), rows_and_columns(a.shape) if full_matrices and compute_uv else sides(a)
    if not compute_uv:
        return _svdvals(symmetric_from(x) if hermitian else x)
    if hermitian:
        return _symmetric_svd(x)
    if 0 in (rows, columns):
        u, v = (_identities(x, size, size if full_matrices else 0) for size in (rows, columns))
        return _SVDResult(u, _svdvals(x), v.mT)
    return _SVDResult(*map(wrap, record(singular.svd, operand(x), full=bool(full_matrices) and rows != columns)))


@implements(np.linalg.qr)
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r", "raw", "full", "f", "economic", "e"):
        raise ValueError(f"Unrecognized mode '{mode}'")
    require_default("qr", mode=(mode, "reduced", "complete", "r"))
    x, (rows, columns) = floating(a), rows_and_columns(a.shape)
    size, full = min(rows, columns), mode == "complete" and rows > columns
    q: Any
    r: Any
    if size == 0:
        q, r = _identities(x, rows, rows if full else 0), x[..., :0, :]
    else:
        q, r = map(wrap, record(factorisations.qr, operand(x[..., :size]), full=full))
    if columns > rows > 0:
        r = np.concatenate([r, q.mT @ x[..., size:]], axis=-1)
    if full:
        r = np.concatenate([r, np.zeros_like(x[..., size:, :])], axis=-2)
    return r if mode == "r" else _QRResult(q, r)


@implements(np.linalg.eig)
def _eig(a: Tensor) -> Any:
    """The results are complex even if every eigenvalue is real, since a dtype can't depend on data."""
    real, imaginary, real_vectors, imaginary_vectors = map(wrap, record(general_eigen.eig, square_matrices(a)))
    return _EigResult(joined(real, imaginary), joined(real_vectors, imaginary_vectors))


@implements(np.linalg.eigvals)
def _eigvals(a: Tensor) -> Tensor:
    return _eig(a).eigenvalues


@implements(np.linalg.matrix_rank)
def _matrix_rank(A: Tensor, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if rtol is not None and tol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if A.ndim < 2:
        return np.any(A != 0).astype(np.int64)
    values = _svd(A.detach(), compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return (values > as_array(tol)[..., None]).sum(-1)
    share = max(A.shape[-2:]) * float(np.finfo(values.dtype).eps) if rtol is None else as_array(rtol)[..., None]
    return (values > share * values[..., :1]).sum(-1)


@implements(np.linalg.cond)
def _cond(x: Tensor, p: Any = None) -> Any:
    a = floating(x)
    if 0 in rows_and_columns(a.shape):
        raise LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        values = _svdvals(a)
        above, below = (values[..., at] for at in ((-1, 0) if p == -2 else (0, -1)))
        return np.where(below == 0, math.inf, above / np.where(below == 0, 1, below))
    is_singular = np.linalg.slogdet(a.detach()).sign == 0
    regular = np.where(is_singular[..., None, None], np.eye(a.shape[-1], dtype=a.dtype), a)
    norms = [np.linalg.matrix_norm(each, ord=p) for each in (regular, np.linalg.inv(regular))]
    return np.where(is_singular, math.inf, norms[0] * norms[1])
