"""`t[index]` and `t[index] = value`."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stagejit.eager.context import TRACER
from stagejit.eager.dynamic import Dynamic, as_size
from stagejit.eager.handle import Step, follow, put, write
from stagejit.eager.numpy_api.registry import implements
from stagejit.eager.numpy_api.shapes import span_of, view
from stagejit.eager.numpy_api.ufuncs import as_dtype, weak_operand
from stagejit.eager.tape import Var, owned, record
from stagejit.eager.tensor import Tensor, converted, operand, shape_of, wrap
from stagejit.ir.layout import Span, whole, window_shape
from stagejit.ir.sizes import Size
from stagejit.ir.types import INT64, Shape, broadcast_shapes
from stagejit.ops.arithmetic import add, copy, less, mul, sub, where
from stagejit.ops.indexing import gather, scatter_max
from stagejit.ops.movement import slice_, transpose
from stagejit.ops.shaping import broadcast, reshape, reshaped


class _Selection(NamedTuple):
    """An index as a view of `shape`, whose axes are then indexed by `arrays`."""

    steps: list[Step]
    shape: Shape
    arrays: dict[int, Any]
    position: int  # of the arrays' common shape in the result


def _is_array(item: Any) -> bool:
    return isinstance(item, Var | np.ndarray)


def _index_array(sequence: Any) -> np.ndarray:
    array = np.asarray(sequence)
    return array if array.size else array.astype(INT64)


def _item(item: Any) -> Any:
    if item is None or item is ... or type(item) in (slice, int):
        return item
    if isinstance(item, np.integer) or (type(item) is Dynamic and isinstance(item, int)):
        return as_size(item)
    if not isinstance(item, Tensor | np.ndarray):
        item = _index_array(item)
    if item.dtype.kind not in "biu":
        raise IndexError("only integers, slices, ellipsis, None and integer or boolean arrays are valid indices")
    array = operand(item)
    return array if array.dtype.kind == "b" else converted(array, INT64)


def _mask_positions(mask: Any, sizes: Shape) -> list[np.ndarray]:
    data = mask.data if isinstance(mask, Var) else mask
    if not isinstance(data, np.ndarray) and (tracer := TRACER.get()):
        data = tracer.observe(data)  # the result's size depends on it
    if data.shape != sizes:
        raise IndexError(f"boolean index of shape {data.shape} did not match indexed axes of shape {sizes}")
    return list(np.atleast_1d(data).nonzero())


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return len(item.shape) if _is_array(item) and item.dtype.kind == "b" else 1


def _select(shape: Shape, index: Any) -> _Selection:
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    spare = len(shape) - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices: the tensor is {len(shape)}-dimensional")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    window: list[Span] = []
    sizes: list[int] = []
    arrays: dict[int, Any] = {}
    picks: dict[int, int] = {}  # for each integer or array among the items, the axis of the view that it is at
    for place, item in enumerate([*items, ...]):
        axis = len(window)
        if item is None:
            sizes.append(1)
        elif isinstance(item, slice):
            window.append(span_of(item, shape[axis]))
            sizes.append(window[-1].length)
        elif isinstance(item, int | Size):
            if not -shape[axis] <= item < shape[axis]:
                raise IndexError(f"index {item} is out of bounds for axis {axis} with size {shape[axis]}")
            picks[place] = len(sizes)
            window.append(Span(item + (shape[axis] if item < 0 else 0), 1))
        else:
            taken = shape[axis : axis + (spare if item is ... else _axes_taken(item))]
            if item is ...:
                spare = 0
            else:
                picks[place] = len(sizes)
                arrays.update(enumerate(_mask_positions(item, taken) if item.dtype.kind == "b" else [item], len(sizes)))
                if item.dtype.kind == "b" and not taken:  # a 0-d mask selects from a new axis
                    sizes.append(1)
            window += whole(taken)
            sizes += taken
    steps = [] if tuple(window) == whole(shape) else [Step(slice_, {"window": tuple(window)}, shape)]
    if (sliced := window_shape(tuple(window))) != tuple(sizes) or not (steps or arrays):
        steps.append(Step(reshape, {"shape": tuple(sizes)}, sliced))
    adjacent = arrays and max(picks) - min(picks) == len(picks) - 1
    return _Selection(steps, tuple(sizes), arrays, picks[min(picks)] if adjacent else 0)


def _permuted(x: Any, axes: list[int]) -> Any:
    return x if axes == sorted(axes) else record(transpose, x, axes=tuple(axes))


def _flat_index(arrays: list[Any], sizes: Shape) -> Any:
    if len(arrays) == 1:
        return arrays[0]
    try:
        broadcast_shapes(*[array.shape for array in arrays])
    except ValueError as error:
        raise IndexError(f"shape mismatch between indexing arrays: {error}") from None
    flat = np.zeros((), INT64)
    for array, size in zip(arrays, sizes):
        # Looking an index up in a range checks its bounds and wraps it if it is negative.
        flat = record(
            add, record(mul, flat, operator.index(size)), record(gather, np.arange(operator.index(size)), array)
        )
    return flat


def _gathered(x: Any, selection: _Selection) -> Any:
    steps, shape, arrays, position = selection
    table = _permuted(follow(record, x, steps), [*arrays, *(a for a in range(len(shape)) if a not in arrays)])
    indexed, rest = table.shape[: len(arrays)], table.shape[len(arrays) :]
    index = _flat_index(list(arrays.values()), indexed)
    result = record(gather, reshaped(record, table, (math.prod(indexed), *rest)), index)
    rank = len(index.shape)
    others = list(range(rank, rank + len(rest)))
    return _permuted(result, [*others[:position], *range(rank), *others[position:]])


@implements("getitem")
def _getitem(x: Tensor, index: Any) -> Tensor:
    selection = _select(shape_of(x), index)
    if selection.arrays:
        return wrap(_gathered(operand(x), selection))
    if selection.shape or index is ... or (isinstance(index, tuple) and ... in index):
        return view(x, selection.steps)
    return wrap(follow(record, operand(x), selection.steps))  # one element is a copy, as in NumPy


def _stretched(value: Any, shape: Shape) -> Any:
    while len(value.shape) > len(shape) and value.shape[0] == 1:
        value = reshaped(record, value, value.shape[1:])
    try:
        return record(broadcast, value, shape=shape)
    except ValueError:
        raise ValueError(f"could not broadcast input array from shape {value.shape} into shape {shape}") from None


def _scattered(old: Var, selection: _Selection, value: Any) -> Any:
    """Where an element is indexed more than once, the last value stays, and only it has a gradient."""
    size = operator.index(math.prod(old.shape))
    places = _gathered(np.arange(size).reshape(old.shape), selection)
    count = operator.index(math.prod(places.shape))
    values = reshaped(record, _stretched(value, places.shape), (count,))
    if count == 0:
        return record(copy, old)
    writers = np.arange(1, count + 1).reshape(places.shape)
    last = reshaped(record, record(scatter_max, writers, places, rows=size), old.shape)
    return record(where, record(less, 0, last), record(gather, values, record(sub, last, 1)), old)


@implements("setitem")
def _setitem(x: Tensor, index: Any, value: Any) -> None:
    old, value = operand(x), as_dtype(weak_operand(value), x.dtype)
    is_mask = isinstance(index, Tensor | np.ndarray) and index.dtype.kind == "b"
    if is_mask and not value.shape and shape_of(index) == shape_of(x)[: index.ndim]:
        mask = reshaped(record, operand(index), shape_of(index) + (1,) * (x.ndim - index.ndim))
        new = record(where, mask, value, old)
    elif (selection := _select(shape_of(x), index)).arrays:
        new = _scattered(old, selection, value)
    else:
        new = put(record, old, selection.steps, _stretched(value, selection.shape))
    write(x, owned(new))


@implements(np.take)
def _take(a: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    if not isinstance(indices, Tensor):
        indices = _index_array(indices)
    if indices.dtype.kind not in "biu":
        raise TypeError(f"the indices of take must be integers, not {indices.dtype}")
    if indices.dtype.kind == "b":
        indices = indices.astype(INT64)
    source = a.ravel() if axis is None else a
    return source[(slice(None),) * normalize_axis_index(axis or 0, source.ndim) + (indices,)]
