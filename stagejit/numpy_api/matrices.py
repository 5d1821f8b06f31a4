"""Diagonals and triangles."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stagejit.eager.handle import Step
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, shape_of, wrap
from stagejit.ir.layout import Span, whole
from stagejit.ir.types import Shape
from stagejit.numpy_api.arguments import as_array, positions
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.shapes import as_sizes, read_only, view
from stagejit.ops.movement import pad, slice_, transpose
from stagejit.ops.shaping import reshape


def _diagonal_span(rows: int, columns: int, offset: int) -> Span:
    """Where a diagonal lies in the flattened matrix."""
    (length,) = as_sizes(max(min(rows + min(offset, 0), columns - max(offset, 0)), 0))
    start = offset if offset >= 0 else -offset * columns
    return Span(start if length != 0 else 0, length, columns + 1 if length > 1 else 1)


def diagonal_steps(shape: Shape, first: int, second: int, offset: int = 0) -> tuple[list[Step], Shape]:
    """The movements that replace two axes by their diagonal, as the last axis, and the shape that results."""
    if first > second:
        first, second, offset = second, first, -offset
    others = [axis for axis in range(len(shape)) if axis not in (first, second)]
    batch, rows, columns = tuple(shape[axis] for axis in others), shape[first], shape[second]
    span = _diagonal_span(rows, columns, offset)
    steps = [
        Step(transpose, {"axes": (*others, first, second)}, shape),
        Step(reshape, {"shape": (*batch, rows * columns)}, (*batch, rows, columns)),
        Step(slice_, {"window": (*whole(batch), span)}, (*batch, rows * columns)),
    ]
    return steps, (*batch, span.length)


@implements(np.diagonal)
def _diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    first, second = normalize_axis_tuple((axis1, axis2), a.ndim)
    steps, shape = diagonal_steps(shape_of(a), first, second, operator.index(offset))
    return view(a, [*steps, read_only(shape)])


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype, out)


@implements(np.diag)
def _diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    k = operator.index(k)
    size = shape_of(v)[0] + abs(k)
    flat = record(pad, operand(v), window=(_diagonal_span(size, size, k),), shape=(size * size,))
    return wrap(record(reshape, flat, shape=(size, size)))


@implements(np.diagflat)
def _diagflat(v: Tensor, k: int = 0) -> Tensor:
    return _diag(v.reshape(-1), k)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Tensor, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(shape_of(a))) > 1):
        raise ValueError("array must be at least 2-d, and beyond 2-d all of its dimensions must be of equal length")
    flat, values, columns = a.copy().reshape(-1), as_array(val).reshape(-1), a.shape[1]
    if values.size == 0:
        return
    if a.ndim == 2 and not wrap:
        span = _diagonal_span(shape_of(a)[0], shape_of(a)[1], 0)
        diagonal = view(flat, [Step(slice_, {"window": (span,)}, shape_of(flat))])
    else:
        diagonal = flat[:: sum(columns**power for power in range(a.ndim))]
    fits = shape_of(values) in ((1,), shape_of(diagonal))
    diagonal[...] = values if fits else np.resize(values, diagonal.shape)
    a[...] = flat.reshape(a.shape)


def _triangle(keeps: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def triangle(m: Tensor, k: int = 0) -> Any:
        if not m.ndim:
            raise TypeError("a triangle needs an array of at least one dimension")
        shape = shape_of(m)[-2:]
        return np.where(keeps(positions(shape[-1]), positions(shape[0])[:, None] + k), m, np.zeros((), m.dtype))

    return triangle


implements(np.tril)(_triangle(operator.le))
implements(np.triu)(_triangle(operator.ge))


def _indices_from(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda arr, k=0: function(np.broadcast_to(0, tuple(map(operator.index, arr.shape))), k)


for _function in (np.tril_indices_from, np.triu_indices_from):
    implements(_function)(_indices_from(_function))
implements(np.diag_indices_from)(lambda arr: np.diag_indices_from(np.broadcast_to(0, arr.shape)))
