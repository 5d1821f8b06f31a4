"""Functions of a matrix, and equations whose unknown is a matrix."""

from typing import Any

import numpy as np

from stagejit.eager.complex_tensor import is_complex
from stagejit.eager.tape import record
from stagejit.eager.tensor import operand, wrap
from stagejit.numpy_api.complex_rules.linalg import as_complex_rows, as_real
from stagejit.ops import matrix_functions
from stagejit.scipy.linalg._arguments import one_batch, or_scipys, order_of, tensors


def _square(a: Any) -> Any:
    (a,) = tensors(a)
    order_of(a := np.atleast_2d(a))
    return operand(a)


@or_scipys
def expm(A: Any) -> Any:
    """The matrix exponential. Each order of derivatives takes eight times the work of the one before."""
    (a,) = tensors(A, takes_complex=True)
    if is_complex(a):
        return as_complex_rows(expm(as_real(np.atleast_2d(a)))[..., ::2])
    return wrap(record(matrix_functions.expm, _square(a)))


@or_scipys
def sqrtm(A: Any) -> Any:
    """The principal square root. It must be real, and its gradient needs a regular `A`."""
    return wrap(record(matrix_functions.sqrtm, _square(A)))


@or_scipys
def solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    """Solves `a @ x + x @ b = q`."""
    a, b, q = tensors(a, b, q, check_finite=True)
    if q.shape[-2:] != (shape := (order_of(a), order_of(b))):
        raise ValueError(f"q must have the shape {shape}, not {q.shape}")
    return wrap(record(matrix_functions.sylvester, *one_batch(a, b, q)))


@or_scipys
def solve_continuous_lyapunov(a: Any, q: Any) -> Any:
    """Solves `a @ x + x @ a.T = q`."""
    a, q = map(np.atleast_2d, tensors(a, q))
    return solve_sylvester(a, a.mT, q)
