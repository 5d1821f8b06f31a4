"""Eigenvalues and eigenvectors of Hermitian matrices.

The real form of such a matrix has each eigenvalue twice, so its eigenvectors have no derivatives. They give only the
values here, and the derivatives come from the usual formula for a Hermitian matrix.
"""

from typing import Any

import numpy as np

from stagejit.eager.complex_tensor import joined
from stagejit.eager.function import Function, traceable
from stagejit.eager.tensor import Tensor
from stagejit.numpy_api.complex_rules.linalg import as_complex_rows, as_real, hermitian
from stagejit.numpy_api.complex_rules.table import rule
from stagejit.numpy_api.linalg import EighResult, names_upper


def _agree(first: Any, second: Any, dtype: np.dtype) -> Any:
    """At (i, j), whether `first[i]` and `second[j]` are the same eigenvalue to within rounding."""
    rounding = 4 * float(np.finfo(dtype).eps + first.shape[-1] * np.finfo(np.float64).eps)
    largest = abs(first).max(-1, keepdims=True, initial=0)[..., None]
    return abs(first[..., None] - second[..., None, :]) <= rounding * largest


def _eigenpairs(a: Any) -> tuple[Any, Any]:
    """The real form gives twice as many vectors as each eigenspace needs, and any half of them may be dependent.

    So each vector is an arbitrary mixture of those for its eigenvalue. Two passes then make the vectors orthonormal.
    """
    doubled, columns = np.linalg.eigh(as_real(a))
    values, size = doubled[..., ::2], a.shape[-1]
    places = np.arange(2 * size * size).reshape(2 * size, size)
    is_own = _agree(doubled, values, values.dtype) | (np.arange(2 * size)[:, None] // 2 == np.arange(size))
    vectors = as_complex_rows(columns @ (is_own * np.sin(1.0 + places * places)))
    for _ in range(2):
        vectors = np.linalg.solve(np.linalg.cholesky(vectors.mT.conj() @ vectors), vectors.mT.conj()).mT.conj()
    return values, vectors


@traceable
class _HermitianEigenpairs(Function):
    """Its derivatives hold only for results that don't depend on the phase of each vector."""

    @staticmethod
    def forward(ctx: Any, real: Tensor, imag: Tensor) -> Any:
        values, vectors = _eigenpairs(joined(real, imag, dtype=np.dtype(np.float64)))
        results = [x.astype(real.dtype) for x in (values, *vectors._parts)]
        ctx.save_for_backward(*results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, by_values: Any, *by_vectors: Any) -> Any:
        values, *parts = ctx.saved_tensors
        vectors, diagonal = joined(*parts), np.eye(values.shape[-1], dtype=bool)
        is_repeated = _agree(values.detach(), values.detach(), values.dtype)
        gaps = np.where(diagonal, 1, np.where(is_repeated, np.nan, values[..., None, :] - values[..., None]))
        turned = vectors.mT.conj() @ joined(*by_vectors)
        inner = (turned - turned.mT.conj()) * (~diagonal / (2 * gaps)) + by_values[..., None] * diagonal
        return (vectors @ inner @ vectors.mT.conj())._parts


@traceable
class _HermitianEigenvalues(Function):
    """Unlike the vectors, these have a gradient even where some of them are repeated."""

    @staticmethod
    def forward(ctx: Any, real: Tensor, imag: Tensor) -> Any:
        ctx.save_for_backward(real, imag)
        return np.linalg.eigvalsh(as_real(joined(real, imag)))[..., ::2].copy()

    @staticmethod
    def backward(ctx: Any, by_values: Any) -> Any:
        vectors = joined(*_HermitianEigenpairs.apply(*ctx.saved_tensors)[1:])
        return ((vectors * by_values[..., None, :]) @ vectors.mT.conj())._parts


@rule(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    return _HermitianEigenvalues.apply(*hermitian(a, names_upper(UPLO))._parts)


@rule(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> Any:
    """The largest element of each vector is made real and positive, which leaves no dependence on its phase."""
    parts = hermitian(a, names_upper(UPLO))._parts
    values, vectors = _HermitianEigenvalues.apply(*parts), joined(*_HermitianEigenpairs.apply(*parts)[1:])
    if a.shape[-1]:
        largest = np.take_along_axis(vectors, np.argmax(abs(vectors.detach()), -2, keepdims=True), -2)
        vectors = vectors * np.sign(largest).conj()
    return EighResult(values, vectors)
