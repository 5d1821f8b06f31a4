"""Matrix products."""

import math
from typing import Any

import numpy as np

from stagejit.eager.numpy_api.registry import implements
from stagejit.eager.numpy_api.ufuncs import promoted
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, converted, operand, wrap
from stagejit.errors import UnsupportedError
from stagejit.ir.types import BOOL, INT64, Shape, broadcast_shapes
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
    if len(y.shape) <= 2:  # every leading axis of x is more rows for the same matrix
        rows = reshaped(record, x, (math.prod(x.shape[:-1]), inner))
        result = record(matmul, rows, reshaped(record, y, (inner, math.prod(columns))))
        return reshaped(record, result, x.shape[:-1] + columns)
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    matrices = reshaped(record, x, (1, inner)) if len(x.shape) == 1 else x
    result = record(matmul, _stacked(matrices, batch), _stacked(y, batch))
    return reshaped(record, result, batch + x.shape[-2:-1] + columns)


@implements(np.matmul)
def _matmul(x: Any, y: Any) -> Tensor:
    x, y = operand(x), operand(y)
    if x.dtype != y.dtype:
        x, y = promoted([x, y])
    if x.dtype.kind == "b":
        return wrap(converted(_product(converted(x, INT64), converted(y, INT64)), BOOL))
    return wrap(_product(x, y))


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        a, b = (x if isinstance(x, Tensor) else np.asarray(x) for x in (a, b))
        return a * b
    if np.ndim(a) > 1 and np.ndim(b) > 2:
        raise UnsupportedError("numpy.dot with a stack of matrices on the right is not supported; use @")
    return _matmul(a, b)


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)
