"""Eigenvalues, singular values and QR, and what is computed from them, on top of `np.linalg`'s."""

import operator
from typing import Any

import numpy as np

from stagejit.numpy_api.arguments import anywhere, conjugated
from stagejit.numpy_api.decompositions import sides, symmetric_from
from stagejit.numpy_api.least_squares import pseudo_inverse
from stagejit.numpy_api.registry import require_default
from stagejit.scipy.linalg._arguments import as_columns, or_scipys, order_of, tensors
from stagejit.scipy.linalg._solvers import cholesky, solve_triangular


def _standard_problem(a: Any, b: Any, lower: bool, type: int, check_finite: bool) -> tuple[Any, Any]:
    """A symmetric matrix with the eigenvalues of the pair, and the lower Cholesky factor of `b`, or None."""
    if type not in (1, 2, 3):
        raise ValueError('"type" keyword only accepts 1, 2, and 3.')
    a, *others = tensors(*([a] if b is None else [a, b]), check_finite=check_finite, takes_complex=b is None)
    if any(order_of(x) != order_of(a) for x in (a, *others)):
        raise ValueError(f"wrong b dimensions {others[0].shape}, should be {a.shape}")
    if not others:
        return a if lower else conjugated(a.mT), None
    a, low = symmetric_from(a, lower), cholesky(others[0] if lower else others[0].mT, True, check_finite=False)
    if type != 1:
        return low.mT @ a @ low, low
    for _ in range(2):
        a = solve_triangular(low, a, lower=True, check_finite=False).mT
    return a, low


def _subset(name: str, by_index: Any, by_value: Any, driver: str | None, size: int) -> slice:
    require_default(name, subset_by_value=(by_value, None), driver=(driver, None, "evd", "gvd"))
    first, last = (0, size - 1) if by_index is None else map(operator.index, by_index)
    if by_index is not None and not 0 <= first <= last < size:
        raise ValueError(f"Requested eigenvalue indices are not valid. Valid range is [0, {size - 1}] and start <= end")
    return slice(first, last + 1)


@or_scipys
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    """Eigenvalues and eigenvectors of a symmetric `a`, or of the pair `a` and `b`. It refuses `subset_by_value`."""
    a, low = _standard_problem(a, b, lower, type, check_finite)
    chosen = _subset("eigh", subset_by_index, subset_by_value, driver, order_of(a))
    if eigvals_only:
        return np.linalg.eigvalsh(a)[..., chosen]
    values, vectors = (x[..., chosen] for x in np.linalg.eigh(a))
    if low is not None:
        vectors = low @ vectors if type == 3 else solve_triangular(low, vectors, "T", True, check_finite=False)
    return values, vectors


@or_scipys
def eigvalsh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    """The eigenvalues of `eigh` alone."""
    a, _ = _standard_problem(a, b, lower, type, check_finite)
    return np.linalg.eigvalsh(a)[..., _subset("eigvalsh", subset_by_index, subset_by_value, driver, order_of(a))]


@or_scipys
def eig(
    a: Any,
    b: Any = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    """The complex eigenvalues and right eigenvectors. It refuses `b`, `left` and `homogeneous_eigvals`."""
    require_default(
        "eig", b=(b, None), left=(bool(left), False), homogeneous_eigvals=(bool(homogeneous_eigvals), False)
    )
    (a,) = tensors(a, check_finite=check_finite)
    return tuple(np.linalg.eig(a)) if right else np.linalg.eigvals(a)


@or_scipys
def eigvals(
    a: Any, b: Any = None, overwrite_a: bool = False, check_finite: bool = True, homogeneous_eigvals: bool = False
) -> Any:
    """The eigenvalues of `eig` alone."""
    return eig(a, b, right=False, check_finite=check_finite, homogeneous_eigvals=homogeneous_eigvals)


@or_scipys
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """The singular value decomposition, by `"gesdd"` only."""
    require_default("svd", lapack_driver=(lapack_driver, "gesdd"))
    (a,) = tensors(a, check_finite=check_finite)
    return tuple(np.linalg.svd(a, full_matrices)) if compute_uv else np.linalg.svdvals(a)


@or_scipys
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """The singular values, in descending order."""
    return svd(a, compute_uv=False, check_finite=check_finite)


@or_scipys
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Any, ...]:
    """The QR factorisation. It refuses `pivoting`, `lwork` and the mode `"raw"`."""
    if mode not in ("full", "qr", "r", "economic", "raw"):
        raise ValueError("Mode argument should be one of ['full', 'r', 'economic', 'raw']")
    require_default(
        "qr", mode=(mode == "raw", False), pivoting=(bool(pivoting), False), lwork=(lwork in (None, -1), True)
    )
    (a,) = tensors(a, check_finite=check_finite)
    if mode != "r":
        return tuple(np.linalg.qr(a, "reduced" if mode == "economic" else "complete"))
    r: Any = np.linalg.qr(a, "r")
    return (np.concatenate([r, np.zeros_like(a[..., r.shape[-2] :, :])], axis=-2),)


@or_scipys
def pinv(a: Any, *, atol: Any = None, rtol: Any = None, return_rank: bool = False, check_finite: bool = True) -> Any:
    """The pseudo-inverse, at any rank."""
    (a,) = tensors(a, check_finite=check_finite)
    atol = 0.0 if atol is None else atol
    rtol = max(sides(a)) * float(np.finfo(a.dtype).eps) if rtol is None else rtol
    if anywhere(atol < 0) or anywhere(rtol < 0):
        raise ValueError("atol and rtol values must be positive.")
    inverse, rank, _ = pseudo_inverse(a, rtol, atol)
    inverse = inverse.astype(a.dtype, copy=False)
    return (inverse, rank) if return_rank else inverse


@or_scipys
def pinvh(
    a: Any, atol: Any = None, rtol: Any = None, lower: bool = True, return_rank: bool = False, check_finite: bool = True
) -> Any:
    """The pseudo-inverse of a symmetric matrix, from one triangle."""
    symmetric = symmetric_from(tensors(a, check_finite=check_finite)[0], lower)
    return pinv(symmetric, atol=atol, rtol=rtol, return_rank=return_rank, check_finite=False)


@or_scipys
def lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Any, Any, Any, Any]:
    """The shortest least-squares solution, its residues, the rank and the singular values. It refuses `"gelsy"`."""
    require_default("lstsq", lapack_driver=(lapack_driver, None, "gelsd", "gelss"))
    a, b = tensors(a, b, check_finite=check_finite)
    (rows, columns), epsilon = sides(a), float(np.finfo(a.dtype).eps)
    inverse, rank, values = pseudo_inverse(a, epsilon if cond is None else cond if 0 <= cond < 1 else epsilon / 2)
    x = as_columns(lambda each: inverse @ each, b, rows).astype(a.dtype, copy=False)
    if rows > columns and not anywhere(rank < columns):
        residues = as_columns(lambda each: ((a @ (inverse @ each) - each) ** 2).sum(-2), b, rows)
    else:
        residues = values[..., :0]
    return x, residues.astype(a.dtype, copy=False), rank, values.astype(a.dtype, copy=False)


@or_scipys
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True) -> Any:
    """The norm of a vector or a matrix, as in `np.linalg.norm`."""
    return np.linalg.norm(tensors(a, check_finite=check_finite, takes_complex=True)[0], ord, axis, keepdims)
