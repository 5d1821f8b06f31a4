"""Products of vectors, matrices and tensors."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from scipy.sparse import issparse

from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, converted, shape_of, wrap
from stagejit.ir.types import BOOL, INT64, Shape, broadcast_shapes, with_rank
from stagejit.numpy_api.arguments import array_operand, as_array, stored
from stagejit.numpy_api.einsum import contract
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.sparse import sparse_product
from stagejit.numpy_api.ufuncs import promoted
from stagejit.ops.contraction import matmul
from stagejit.ops.shaping import broadcast, reshaped


def _stacked(x: Any, batch: Shape) -> Any:
    matrix = x.shape[-2:]
    if x.shape[:-2] != batch:
        x = record(broadcast, x, shape=batch + matrix)
    return reshaped(record, x, (math.prod(batch), *matrix))


def _product(x: Any, y: Any) -> Any:
    if not x.shape or not y.shape:
        raise ValueError("matmul: an operand does not have enough dimensions")
    inner = x.shape[-1]
    if inner != y.shape[-2:][0]:
        raise ValueError(f"matmul: shapes {x.shape} and {y.shape} have a mismatch in their core dimension")
    if len(x.shape) == len(y.shape) == 2:
        return record(matmul, x, y)
    columns = y.shape[1:][-1:]
    if len(y.shape) <= 2:  # the leading axes of x are flattened into the rows of one matrix product
        rows = reshaped(record, x, (math.prod(x.shape[:-1]), inner))
        result = record(matmul, rows, reshaped(record, y, (inner, math.prod(columns))))
        return reshaped(record, result, x.shape[:-1] + columns)
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    matrices = reshaped(record, x, (1, inner)) if len(x.shape) == 1 else x
    result = record(matmul, _stacked(matrices, batch), _stacked(y, batch))
    return reshaped(record, result, batch + x.shape[-2:-1] + columns)


@implements(np.matmul, np.linalg.matmul)
def _matmul(x: Any, y: Any) -> Tensor:
    if type(x) is not Tensor and issparse(x):
        return sparse_product(x, y, is_on_left=True)
    if type(y) is not Tensor and issparse(y):
        return sparse_product(y, x, is_on_left=False)
    x, y = array_operand(x), array_operand(y)
    if x.dtype != y.dtype:
        x, y = promoted([x, y])
    if x.dtype.kind == "b":
        return wrap(converted(_product(converted(x, INT64), converted(y, INT64)), BOOL))
    return wrap(_product(x, y))


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    a, b = as_array(a), as_array(b)
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    first, second = normalize_axis_tuple(first, a.ndim), normalize_axis_tuple(second, b.ndim)
    if [shape_of(a)[axis] for axis in first] != [shape_of(b)[axis] for axis in second]:
        raise ValueError(f"shape-mismatch for sum: axes {first} of {a.shape} and axes {second} of {b.shape}")
    left = tuple(range(a.ndim))
    right = tuple(first[second.index(axis)] if axis in second else a.ndim + axis for axis in range(b.ndim))
    return contract([a, b], [left, right], tuple(label for label in left + right if label not in first))


@implements(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Tensor:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        return stored(_tensordot(a, b, 0), out)
    return stored(_tensordot(a, b, (-1, -2)) if b.ndim > 2 else _matmul(a, b), out)


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Tensor:
    a, b = as_array(a), as_array(b)
    return _tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Tensor:
    return _matmul(as_array(a).reshape(-1), as_array(b).reshape(-1))


@implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Tensor:
    return stored(as_array(a).reshape(-1, 1) * as_array(b).reshape(-1), out)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Tensor:
    a, b = as_array(a), as_array(b)
    pairs = list(zip(with_rank(shape_of(a), b.ndim), with_rank(shape_of(b), a.ndim)))
    left = a.reshape([n for size, _ in pairs for n in (size, 1)])
    right = b.reshape([n for _, size in pairs for n in (1, size)])
    return (left * right).reshape(list(map(math.prod, pairs)))


def _along_core(subscripts: str, x: Any, y: Any, axis_of_y: int = -1) -> Any:
    """An `einsum` that broadcasts the leading axes, but requires the summed axis to have one size in both operands."""
    x, y = as_array(x), as_array(y)
    if not x.ndim or y.ndim < -axis_of_y or shape_of(x)[-1] != shape_of(y)[axis_of_y]:
        raise ValueError(f"shapes {x.shape} and {y.shape} have a mismatch in their core dimension")
    return np.einsum(subscripts, x, y)


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    return _along_core("...i,...i", *(np.moveaxis(as_array(x), axis, -1) for x in (x1, x2)))


if hasattr(np, "matvec"):  # from NumPy 2.2
    implements(np.matvec)(lambda x1, x2, /: _along_core("...ij,...j", x1, x2))
    implements(np.vecmat)(lambda x1, x2, /: _along_core("...i,...ij", x1, x2, -2))


@implements(np.cross)
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(as_array(a), axisa, -1), np.moveaxis(as_array(b), axisb, -1)
    if a.shape[-1] not in (2, 3) or b.shape[-1] not in (2, 3):
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    u, v = ([x[..., i] if i < x.shape[-1] else 0 for i in range(3)] for x in (a, b))

    def component(i: int, j: int) -> Any:
        return u[i] * v[j] - u[j] * v[i]

    if a.shape[-1] == b.shape[-1] == 2:
        return component(0, 1)
    parts = np.broadcast_arrays(component(1, 2), component(2, 0), component(0, 1))
    return np.stack(parts, normalize_axis_index(axisc, parts[0].ndim + 1))
