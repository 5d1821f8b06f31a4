"""Linear algebra on complex matrices.

Most of it works on the real matrix in which each element `a + 1j * b` is the block `[[a, -b], [b, a]]`, since that has
the same sums, products and inverses.
"""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stagejit.eager.complex_tensor import is_complex, joined
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, shape_of
from stagejit.modes import errstate
from stagejit.numpy_api.arguments import has_gradient
from stagejit.numpy_api.complex_rules.table import as_operand, as_they_are, complex_tensors, patched, refused, rule
from stagejit.numpy_api.linalg import SlogdetResult, check_square

as_they_are(np.linalg.multi_dot)

_ROUNDING_ERRORS = 64


def rows_paired(real: Any, imag: Any) -> Any:
    *batch, rows, columns = real.shape
    return np.stack([real, imag], -2).reshape((*batch, 2 * rows, columns))


def as_real(a: Any) -> Any:
    check_square(shape_of(a))
    real, imag = a._parts
    blocks = np.stack([rows_paired(real, imag), rows_paired(-imag, real)], -1)
    return blocks.reshape((*a.shape[:-2], 2 * a.shape[-1], 2 * a.shape[-1]))


def as_complex_rows(x: Any) -> Any:
    return joined(x[..., ::2, :], x[..., 1::2, :])


def hermitian(a: Any, is_upper: bool) -> Any:
    """The matrix that one triangle of `a` stands for."""
    check_square(shape_of(a))
    below = np.triu(a, 1).mT.conj() if is_upper else np.tril(a, -1)
    return below + below.mT.conj() + np.tril(np.triu(a.real))


@rule(np.linalg.solve)
def _solve(a: Any, b: Any) -> Tensor:
    is_real = not is_complex(a := as_operand(a))
    whole, b = complex_tensors(a, b)
    if is_real:
        return joined(*[np.linalg.solve(whole.real, part) for part in b._parts])
    if not b.ndim or shape_of(b)[-2:][0] != shape_of(whole)[-1]:
        raise ValueError(f"solve: shapes {whole.shape} and {b.shape} have a mismatch in their core dimension")
    columns = b[:, None] if b.ndim == 1 else b
    solution = as_complex_rows(np.linalg.solve(as_real(whole), rows_paired(*columns._parts)))
    return solution[..., 0] if b.ndim == 1 else solution


@rule(np.linalg.inv)
def _inv(a: Any) -> Tensor:
    check_square(shape_of(a))
    return _solve(a, np.eye(a.shape[-1], dtype=a.dtype))


@rule(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Tensor:
    return IMPLEMENTATIONS[np.linalg.matrix_power](*(_inv(a), -n) if n < 0 else (a, n))


@rule(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    lower = as_complex_rows(np.linalg.cholesky(as_real(hermitian(a, upper)))[..., ::2])
    return lower.mT.conj() if upper else lower


def _pivots(a: Any) -> tuple[Any, Any]:
    """The pivots of Gaussian elimination along a last axis, each negated if rows were swapped for it.

    It also gives the scale of the terms that were summed for each.
    The real form of a matrix loses the phase of its determinant, so this takes one step of the graph for each row.
    """
    check_square(shape_of(a))
    pivots = [np.ones_like(a, shape=(*a.shape[:-2], 1))]
    scales, sizes = [pivots[0].real], abs(a.detach())
    for size in range(operator.index(a.shape[-1]), 0, -1):
        best = np.argmax(abs(a[..., :1].detach()), -2, keepdims=True)
        row, row_sizes = (np.take_along_axis(x, best, -2) for x in (a, sizes))
        is_swapped = np.arange(1, size)[:, None] == best
        others, other_sizes = (np.where(is_swapped, x[..., :1, :], x[..., 1:, :]) for x in (a, sizes))
        scales.append(row_sizes[..., 0, :1])
        pivots.append(np.where(best == 0, row[..., :1], -row[..., :1])[..., 0])
        with errstate(divide="ignore", invalid="ignore"):
            factors = others[..., :1] / row[..., :1]
        # After a column of zeros the value is still right, and the derivatives are NaN.
        factors = joined(*[patched(part, row[..., :1] == 0, 0) for part in factors._parts])
        a = others[..., 1:] - factors * row[..., 1:]
        sizes = other_sizes[..., 1:] + abs(factors.detach()) * row_sizes[..., 1:]
    return np.concatenate(pivots, -1), np.concatenate(scales, -1)


@rule(np.linalg.det)
def _det(a: Any) -> Tensor:
    """With two pivots that are only rounding errors, higher derivatives would be too, so all of them are NaN."""
    pivots, scales = _pivots(a)
    determinant = pivots.prod(-1)
    is_lost = (abs(pivots.detach()) < _ROUNDING_ERRORS * np.finfo(a.dtype).eps * scales).sum(-1) >= 2
    spoiler = np.where(is_lost, np.nan, np.ones((), scales.dtype))
    return joined(*[patched(part * spoiler, is_lost, part.detach()) for part in determinant._parts])


@rule(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    pivots, _ = _pivots(a)
    with errstate(divide="ignore"):
        return SlogdetResult(np.sign(pivots).prod(-1), np.log(pivots).real.sum(-1))


def _norm(function: Any, x: Any, order: Any, axis: Any, keepdims: bool, is_of_matrices: bool) -> Any:
    if is_of_matrices and order in (2, -2, "nuc"):
        raise refused(f"the matrix norm of order {order!r}")
    is_euclidean = not has_gradient(order) and order in ((None, "fro", "f") if is_of_matrices else (None, 2))
    if is_euclidean:  # the sum of squares is smooth where one is 0
        axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
        norm = np.linalg.vector_norm(np.stack(x._parts, -1), axis=(*axes, x.ndim), keepdims=keepdims)
        return norm.squeeze(-1) if keepdims else norm
    return function(abs(x), ord=order, axis=axis, keepdims=keepdims)


@rule(np.linalg.vector_norm)
def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    return _norm(np.linalg.vector_norm, x, ord, axis, keepdims, False)


@rule(np.linalg.norm)
def _any_norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    count = x.ndim if axis is None else len(axis) if isinstance(axis, tuple) else 1
    if count not in (1, 2) and not (axis is None and ord is None):
        raise ValueError("Improper number of dimensions to norm.")
    return _norm(np.linalg.norm, x, ord, axis, keepdims, count == 2)


@rule(np.linalg.matrix_norm)
def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    return _any_norm(x, ord, (-2, -1), keepdims)
