"""Linear systems, and the Cholesky and LU factorisations that solve them."""

import operator
import warnings
from typing import Any

import numpy as np
from scipy.linalg import LinAlgWarning

from stagejit.eager.complex_tensor import is_complex, parts_of
from stagejit.eager.interception import is_tracing
from stagejit.eager.tape import record
from stagejit.eager.tensor import operand, wrap
from stagejit.errors import UnsupportedError
from stagejit.numpy_api.arguments import any_tensor, anywhere, as_array, as_tensor, conjugated
from stagejit.numpy_api.complex_rules.linalg import as_complex_rows, as_real, hermitian, rows_paired
from stagejit.numpy_api.decompositions import symmetric_from
from stagejit.numpy_api.linalg import rows_and_columns
from stagejit.ops import factorisations
from stagejit.ops.banded import banded_solve
from stagejit.ops.linalg import solved_by_one
from stagejit.ops.triangular import substituted
from stagejit.scipy.linalg._arguments import as_columns, one_batch, or_scipys, order_of, tensors


def _is_transposed(trans: Any) -> bool:
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1 or 2, or 'N', 'T' or 'C', not {trans!r}")
    return trans not in (0, "N")


def _substituted(a: Any, b: Any, lower: bool, transposed: bool = False) -> Any:
    if is_complex(a):
        a, lower = (a.mT, not lower) if transposed else (a, lower)
        return _complex_substituted(np.tril(a) if lower else np.triu(a), b, lower)
    operands = (operand(a), operand(b)) if a.ndim == 2 else one_batch(a, b)
    return wrap(substituted(record, operands[0], operands[1], bool(lower), transposed))


def _complex_substituted(a: Any, b: Any, lower: bool) -> Any:
    """The real form of a triangular matrix is triangular if its diagonal is real, so each row is first rotated."""
    diagonal: Any = np.linalg.diagonal(a)[..., None]
    moduli = abs(diagonal.detach())
    turns = diagonal.conj() / np.where(moduli == 0, 1, moduli)
    return as_complex_rows(_substituted(as_real(turns * a), rows_paired(*parts_of(turns * b)), lower))


def _with_unit_diagonal(a: Any) -> Any:
    return np.where(np.eye(*rows_and_columns(a.shape), dtype=bool), 1, a)


@or_scipys
def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    """Solves `a @ x = b`, or with `trans` the transposed system, from one triangle of `a`."""
    (a, b), transposed = tensors(a, b, check_finite=check_finite, takes_complex=True), _is_transposed(trans)
    a = conjugated(a) if trans in (2, "C") else a
    size, a = order_of(a), _with_unit_diagonal(a) if unit_diagonal else a
    return as_columns(lambda columns: _substituted(a, columns, lower, transposed), b, size)


@or_scipys
def cholesky(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """The upper or the `lower` Cholesky factor, from that triangle of `a`."""
    (a,) = tensors(a, check_finite=check_finite, takes_complex=True)
    return np.linalg.cholesky(np.atleast_2d(a), upper=not lower)


@or_scipys
def cho_factor(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Any, bool]:
    """The Cholesky factor and `lower`, for `cho_solve`. The factor's other triangle is zero."""
    return cholesky(a, lower, check_finite=check_finite), lower


@or_scipys
def cho_solve(c_and_lower: tuple[Any, Any], b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Any:
    """Solves `a @ x = b`, given the Cholesky factor of `a`."""
    factor, flags = c_and_lower
    if (lower := bool(np.all(flags))) != bool(np.any(flags)):  # for a stack, SciPy's `cho_factor` gives an array
        raise ValueError("the factors of a stack must be all lower or all upper")
    factor, b = tensors(factor, b, check_finite=check_finite, takes_complex=True)
    first, second = (factor, conjugated(factor)) if lower else (conjugated(factor), factor)
    return as_columns(
        lambda x: _substituted(second, _substituted(first, x, lower, not lower), lower, lower), b, order_of(factor)
    )


def _order(swaps: Any) -> Any:
    return wrap(record(factorisations.pivot_order, operand(swaps)))


def _rows(x: Any, order: Any) -> Any:
    if order.ndim == 1:
        return x[..., order, :]
    rank = max(x.ndim, order.ndim + 1)
    x, order = (each[(None,) * (rank - each.ndim)] for each in (x, order[..., None]))
    return np.take_along_axis(x, order, -2)


def lu_packed(a: Any) -> tuple[Any, Any]:
    """The packed factors, and a pivot for every row."""
    rows, columns = rows_and_columns(a.shape)
    if 0 in (rows, columns):
        return a.copy(), np.zeros_like(a, np.int32, shape=a.shape[:-1]) + np.arange(rows, dtype=np.int32)
    packed, swaps = map(wrap, record(factorisations.lu, operand(a[..., :rows])))
    if columns <= rows:
        return packed, swaps
    rest = _substituted(_with_unit_diagonal(packed), _rows(a[..., rows:], _order(swaps)), True)
    return np.concatenate([packed, rest], axis=-1), swaps


@or_scipys
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Any, Any]:
    """Both LU factors in one matrix, and the pivots, for `lu_solve`."""
    packed, swaps = lu_packed(*tensors(a, check_finite=check_finite))
    if not is_tracing() and anywhere(np.linalg.diagonal(packed) == 0):
        warnings.warn("A diagonal element is exactly zero. Singular matrix.", LinAlgWarning, stacklevel=3)
    return packed, swaps[..., : min(packed.shape[-2:])]


@or_scipys
def lu_solve(
    lu_and_piv: tuple[Any, Any], b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    """Solves `a @ x = b`, or with `trans` the transposed system, given `lu_factor(a)`."""
    packed, swaps = lu_and_piv[0], as_array(lu_and_piv[1])
    (packed, b), transposed = tensors(packed, b, beside=swaps), _is_transposed(trans)
    (b,), size = tensors(b, check_finite=check_finite), order_of(packed)
    if swaps.dtype.kind not in "iu" or swaps.shape[-1:] != (size,):
        raise ValueError(f"the pivots must be {size} integers, as lu_factor gives them")
    order, low = _order(as_tensor(swaps, packed).astype(np.int32, copy=False)), _with_unit_diagonal(packed)

    def solved(x: Any) -> Any:
        if transposed:
            return _rows(_substituted(low, _substituted(packed, x, False, True), True, True), np.argsort(order))
        return _substituted(packed, _substituted(low, _rows(x, order), True), False)

    return as_columns(solved, b, size)


def lu_unpacked(packed: Any, swaps: Any) -> tuple[Any, Any, Any]:
    """The `p`, `l` and `u` of `a = p @ l @ u`, given a pivot for every row."""
    size = min(rows_and_columns(packed.shape))
    permutation = wrap(factorisations.permutation_matrix(record, operand(swaps), packed.dtype))
    return (
        permutation,
        wrap(factorisations.unit_lower(record, operand(packed[..., :size]))),
        np.triu(packed[..., :size, :]),
    )


@or_scipys
def lu(
    a: Any, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple[Any, ...]:
    """The `p`, `l` and `u` of `a = p @ l @ u`."""
    packed, swaps = lu_packed(*tensors(a, check_finite=check_finite))
    permutation, low, upper = lu_unpacked(packed, swaps)
    if not (permute_l or p_indices):
        return permutation, low, upper
    indices = np.argsort(_order(swaps)).astype(np.int32)
    return (_rows(low, indices), upper) if permute_l else (indices, low, upper)


def _banded(bands: Any, b: Any, below: int, transposed: bool = False) -> Any:
    attrs: Any = {"below": below, "transposed": transposed}
    if bands.ndim == 2 < b.ndim:
        return wrap(solved_by_one(record, operand(bands), operand(b), banded_solve, **attrs))
    return wrap(record(banded_solve, *one_batch(bands, b), **attrs))


@or_scipys
def solve_banded(
    l_and_u: tuple[int, int],
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    """Solves a banded system whose matrix has `a[i, j] = ab[u + i - j, j]`. It and its derivatives take linear time."""
    (below, above), (ab, b) = map(operator.index, l_and_u), tensors(ab, b, check_finite=check_finite)
    count, size = rows_and_columns(ab.shape)
    if min(below, above) < 0 or below + above + 1 != count:
        raise ValueError(f"invalid values for the number of lower and upper diagonals: l+u+1 does not equal {count}")
    return as_columns(lambda columns: _banded(ab, columns, below), b, size)


def _solver(a: Any, assume_a: str | None, lower: bool, transposed: bool = False) -> Any:
    """The function that solves for columns. It reads only the elements that the structure `assume_a` calls for."""
    if is_complex(a) and assume_a in ("diagonal", "tridiagonal"):
        raise UnsupportedError(f"assume_a={assume_a!r} takes only real matrices")
    match assume_a:
        case "pos" | "positive definite":
            factor = cho_factor(a, lower, check_finite=False)
            return lambda b: cho_solve(factor, b, check_finite=False)
        case "her" | "hermitian" if is_complex(a):
            return lambda b: np.linalg.solve(hermitian(a, not lower), b)
        case "upper triangular" | "lower triangular":
            return lambda b: _substituted(a, b, assume_a == "lower triangular", transposed)
        case "diagonal":
            return lambda b: _banded(np.linalg.diagonal(a)[..., None, :], b, 0)
        case "tridiagonal":
            columns = np.arange(a.shape[-1])
            bands = a[..., (columns + np.arange(-1, 2)[:, None]).clip(0, len(columns) - 1), columns]
            return lambda b: _banded(bands, b, 1, bool(transposed))
        case "sym" | "symmetric" | "her" | "hermitian":
            return lambda b: np.linalg.solve(symmetric_from(a, lower), b)
        case None | "gen" | "general" | "banded":
            return lambda b: np.linalg.solve(a.mT if transposed else a, b)
    raise ValueError(f"{assume_a} is not a recognized matrix structure")


@or_scipys
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Any:
    """Solves `a @ x = b`. `assume_a` names a structure that decides which elements are read, such as `"pos"`."""
    a, b = tensors(a, b, check_finite=check_finite, takes_complex=True)
    if transposed and is_complex(a):
        raise UnsupportedError("transposed takes only real matrices; pass a.T or a.conj().T")
    size = order_of(a := np.atleast_2d(a))
    return as_columns(_solver(a, assume_a, lower, bool(transposed)), np.atleast_1d(b), size)


@or_scipys
def inv(
    a: Any, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: str | None = None, lower: bool = False
) -> Any:
    """The inverse. `assume_a` is as for `solve`."""
    (a,) = tensors(a, check_finite=check_finite, takes_complex=True)
    identity = any_tensor(np.eye(order_of(a), dtype=a.dtype), a)
    return _solver(a, assume_a, lower)(identity)


@or_scipys
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """The determinant, in float64 or complex128."""
    (a,) = tensors(a, check_finite=check_finite, takes_complex=True)
    return np.linalg.det(a.astype(np.result_type(a.dtype, np.float64), copy=False))
