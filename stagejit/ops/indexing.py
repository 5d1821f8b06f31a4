"""Reading and writing rows by an array of int64 indices. Negative indices count from the end."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stagejit.ir.graph import Value
from stagejit.ir.primitive import Example, Family, Primitive, Rules
from stagejit.ir.types import INT64, Type

_INDEX = np.array([[3, 0, -1], [0, 0, 2]])


def _check_index(index: Value, rows: int) -> None:
    if index.dtype != INT64:
        raise TypeError("indices must be int64")
    if rows == 0 and index.type.size != 0:
        raise IndexError("index is out of bounds for an axis of size 0")


def _gather_type(table: Value, index: Value) -> Type:
    _check_index(index, table.shape[0])
    return Type(table.dtype, index.shape + table.shape[1:])


def _scatter_type(updates: Value, index: Value, rows: int) -> Type:
    _check_index(index, rows)
    if updates.shape[: len(index.shape)] != index.shape:
        raise ValueError(f"updates of shape {updates.shape} do not match indices of shape {index.shape}")
    return Type(updates.dtype, (rows, *updates.shape[len(index.shape) :]))


def _scatter_with(ufunc: np.ufunc) -> Callable[..., np.ndarray]:
    def evaluate(updates: np.ndarray, index: np.ndarray, rows: int) -> np.ndarray:
        row_shape = updates.shape[index.ndim :]
        width = math.prod(row_shape)
        result = np.zeros((rows, width), updates.dtype)
        if width <= 8 and width < index.size:  # `at` is many times as quick in one dimension
            for column, terms in zip(result.T, updates.reshape(index.size, width).T):
                ufunc.at(column, index.reshape(-1), terms)
        else:
            ufunc.at(result, index.reshape(-1), updates.reshape(index.size, width))
        return result.reshape(rows, *row_shape)

    return evaluate


def _gather_rule(ap: Any, g: Any, _out: Any, _table: Any, index: Any) -> Any:
    return ap(scatter_add, g, index, rows=_table.shape[0])


gather: Primitive = Primitive(
    "gather",
    Family.GATHER,
    _gather_type,
    lambda table, index: table.take(index, axis=0),
    Rules(_gather_rule, None),
    is_linear=True,
    cost=4,
    examples=(Example(((4, 3), _INDEX), {}), Example(((5,), _INDEX), {})),
)

# Each combines `updates` into zeros with `rows` rows.
scatter_add: Primitive = Primitive(
    "scatter_add",
    Family.SCATTER,
    _scatter_type,
    _scatter_with(np.add),
    Rules(lambda ap, g, _out, _updates, index, rows: ap(gather, g, index), None),
    body="add",
    is_linear=True,
    cost=8,
    examples=(Example(((2, 3, 9), _INDEX), {"rows": 4}), Example(((2, 3), _INDEX), {"rows": 5})),
)
scatter_max = Primitive(
    "scatter_max",
    Family.SCATTER,
    _scatter_type,
    _scatter_with(np.maximum),
    None,
    body="maximum",
    cost=8,
    examples=(Example((np.arange(6).reshape(2, 3), _INDEX), {"rows": 4}),),
)
