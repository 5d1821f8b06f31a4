"""`np.linalg`, apart from the norms, least squares and what `decompositions.py` has."""

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from stagejit.eager.tape import record
from stagejit.eager.tensor import IMPLEMENTATIONS, Tensor, converted, operand, shape_of, wrap
from stagejit.ir.types import FLOAT64, Shape, broadcast_shapes
from stagejit.numpy_api.arguments import as_array, floating, stored
from stagejit.numpy_api.registry import implements
from stagejit.ops import eigen
from stagejit.ops import linalg as ops
from stagejit.ops.arithmetic import stop_gradient
from stagejit.ops.movement import flipped
from stagejit.ops.shaping import broadcast, reshaped
from stagejit.ops.triangular import cholesky

# NumPy doesn't export the named tuples that it returns.
EighResult: Any = type(np.linalg.eigh(np.empty((0, 0))))
SlogdetResult: Any = type(np.linalg.slogdet(np.empty((0, 0))))


def rows_and_columns(shape: Shape) -> tuple[int, int]:
    if len(shape) < 2:
        raise LinAlgError(f"{len(shape)}-dimensional array given. Array must be at least two-dimensional")
    # The derivative rules hold identity matrices as constants, so `operator.index` makes a symbolic size concrete.
    return operator.index(shape[-2]), operator.index(shape[-1])


def check_square(shape: Shape) -> None:
    if operator.ne(*rows_and_columns(shape)):
        raise LinAlgError("Last 2 dimensions of the array must be square")


def square_matrices(a: Any) -> Any:
    x = operand(floating(a))
    check_square(x.shape)
    return x


def with_batch(x: Any, batch: Shape) -> Any:
    return x if x.shape[:-2] == batch else record(broadcast, x, shape=batch + x.shape[-2:])


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Tensor:
    a, b = square_matrices(a), operand(floating(b))
    if a.dtype != b.dtype:
        a, b = converted(a, FLOAT64), converted(b, FLOAT64)
    if not b.shape or b.shape[-2:][0] != a.shape[-1]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} have a mismatch in their core dimension")
    if len(a.shape) == 2 < len(b.shape):
        return wrap(ops.solved_by_one(record, a, b))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    columns = reshaped(record, b, (*b.shape, 1)) if len(b.shape) == 1 else b
    solution = record(ops.solve, with_batch(a, batch), with_batch(columns, batch))
    return wrap(reshaped(record, solution, batch + b.shape[-2:]))


@implements(np.linalg.inv)
def _inv(a: Tensor) -> Tensor:
    return wrap(ops.inverted(record, square_matrices(a)))


@implements(np.linalg.det)
def _det(a: Tensor) -> Tensor:
    return wrap(record(ops.det, square_matrices(a)))


@implements(np.linalg.slogdet)
def _slogdet(a: Tensor) -> Any:
    sign, logarithm = record(ops.slogdet, square_matrices(a))
    return SlogdetResult(wrap(record(stop_gradient, sign)), wrap(logarithm))


@implements(np.linalg.cholesky)
def _cholesky(a: Tensor, /, *, upper: bool = False) -> Tensor:
    if upper:
        return wrap(flipped(record, record(cholesky, flipped(record, square_matrices(a)))))
    return wrap(record(cholesky, square_matrices(a)))


def names_upper(triangle: str) -> bool:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return triangle.upper() == "U"


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Tensor, UPLO: str = "L") -> Tensor:
    return wrap(
        record(eigen.eigvalsh, flipped(record, square_matrices(a)) if names_upper(UPLO) else square_matrices(a))
    )


@implements(np.linalg.eigh)
def _eigh(a: Tensor, UPLO: str = "L") -> Any:
    return EighResult(*map(wrap, record(eigen.eigh_upper if names_upper(UPLO) else eigen.eigh, square_matrices(a))))


@implements(np.linalg.matrix_power)
def _matrix_power(a: Tensor, n: int) -> Tensor:
    check_square(shape_of(a))
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError("exponent must be an integer") from None
    if n <= 0:
        return _matrix_power(_inv(a), -n) if n else np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    if n == 1:
        return a
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Sequence[Any], *, out: Any = None) -> Tensor:
    arrays = list(map(as_array, arrays))
    if len(arrays) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(arrays) == 2:
        return stored(IMPLEMENTATIONS[np.dot](*arrays), out)
    for position, x in enumerate(arrays):
        if x.ndim != 2 and (x.ndim != 1 or 0 < position < len(arrays) - 1):
            raise LinAlgError(f"{x.ndim}-dimensional array given. Array must be two-dimensional")
    first, *_, last = arrays
    sizes = [math.prod(first.shape[:-1]), *(x.shape[0] for x in arrays[1:]), math.prod(last.shape[1:])]

    @cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The fewest multiplications that the product of `arrays[start:stop]` takes, and the split that achieves it."""
        splits = [
            (cheapest(start, at)[0] + cheapest(at, stop)[0] + sizes[start] * sizes[at] * sizes[stop], at)
            for at in range(start + 1, stop)
        ]
        return min(splits, default=(0, start))

    def product(start: int, stop: int) -> Any:
        split = cheapest(start, stop)[1]
        return arrays[start] if split == start else product(start, split) @ product(split, stop)

    return stored(product(0, len(arrays)), out)


@implements(np.linalg.outer)
def _outer(x1: Any, x2: Any, /) -> Tensor:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"Input arrays must be one-dimensional, but they are {x1.ndim=} and {x2.ndim=}.")
    return IMPLEMENTATIONS[np.outer](x1, x2)


@implements(np.linalg.cross)
def _cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ValueError("Both input arrays must be (arrays of) 3-dimensional vectors")
    return IMPLEMENTATIONS[np.cross](x1, x2, axis=axis)


@implements(np.linalg.trace)
def _trace(x: Tensor, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return IMPLEMENTATIONS[np.trace](x, offset, -2, -1, dtype)


@implements(np.linalg.diagonal)
def _diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    return IMPLEMENTATIONS[np.diagonal](x, offset, -2, -1)
