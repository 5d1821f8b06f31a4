"""Reading `t[index]`, and the parsing of an index, which assignment uses too."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from stagejit.eager.dynamic import Dynamic, as_size, for_user
from stagejit.eager.handle import Step, follow
from stagejit.eager.interception import is_intercepted
from stagejit.eager.tape import Var, record
from stagejit.eager.tensor import Tensor, converted, operand, shape_of, wrap
from stagejit.ir.layout import Span, whole, window_shape
from stagejit.ir.sizes import Size
from stagejit.ir.types import INT64, Shape, broadcast_shapes
from stagejit.numpy_api.arguments import as_array, holds_tensor, known, positions
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.shapes import span_of, view
from stagejit.ops.arithmetic import add, mul
from stagejit.ops.indexing import gather
from stagejit.ops.movement import permuted, slice_
from stagejit.ops.shaping import reshape, reshaped

_BOUNDS = frozenset({int, type(None)})


class Selection(NamedTuple):
    """A parsed index: `steps` take a view of `shape`, and then `arrays` index some axes of that view."""

    steps: list[Step]
    shape: Shape
    arrays: dict[int, Any]
    position: int  # the axis of the result at which the arrays' broadcast shape goes

    @property
    def table_axes(self) -> list[int]:
        """The permutation of the view's axes that moves those which are indexed by arrays to the front."""
        return [*self.arrays, *(axis for axis in range(len(self.shape)) if axis not in self.arrays)]

    def result_axes(self, rank: int) -> list[int]:
        """The permutation that puts the axes of the gathered rows in NumPy's order.

        `rank` is that of the flat index.
        """
        others = range(rank, rank + len(self.shape) - len(self.arrays))
        return [*others[: self.position], *range(rank), *others[self.position :]]


def _is_array(item: Any) -> bool:
    return isinstance(item, Var | np.ndarray)


def index_array(sequence: Any) -> Any:
    if holds_tensor(sequence):
        return as_array(sequence)
    array = np.asarray(sequence)
    return array if array.size else array.astype(INT64)


def _item(item: Any) -> Any:
    if item is None or item is ... or type(item) in (slice, int):
        return item
    if isinstance(item, np.integer) or (type(item) is Dynamic and isinstance(item, int)):
        return as_size(item)
    if not isinstance(item, Tensor | np.ndarray):
        item = index_array(item)
    if item.dtype.kind not in "biu":
        raise IndexError("only integers, slices, ellipsis, None and integer or boolean arrays are valid indices")
    array = operand(item)
    return array if array.dtype.kind == "b" else converted(array, INT64)


def _mask_positions(mask: Any, sizes: Shape) -> list[np.ndarray]:
    data = known(wrap(mask)) if isinstance(mask, Var) else mask
    if data.shape != sizes:
        raise IndexError(f"boolean index of shape {data.shape} did not match indexed axes of shape {sizes}")
    return list(np.atleast_1d(data).nonzero())


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return len(item.shape) if _is_array(item) and item.dtype.kind == "b" else 1


def select(shape: Shape, index: Any) -> Selection:
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    spare = len(shape) - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices: the tensor is {len(shape)}-dimensional")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    window: list[Span] = []
    sizes: list[int] = []
    arrays: dict[int, Any] = {}
    picks: dict[int, int] = {}  # maps the position of each integer or array in the index to its axis in the view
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
    return Selection(steps, tuple(sizes), arrays, picks[min(picks)] if adjacent else 0)


def _hashable(index: Any) -> tuple[Any, ...] | None:
    """An index of plain integers, slices, None and ellipses, with a tuple for each slice. None for any other index."""
    key: list[Any] = []
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice and _BOUNDS.issuperset(map(type, bounds := (item.start, item.stop, item.step))):
            key.append(bounds)
        elif type(item) is int or item is None or item is ...:
            key.append(item)
        else:
            return None
    return tuple(key)


@lru_cache(maxsize=1024)
def _remembered_selection(shape: Shape, key: tuple[Any, ...]) -> Selection:
    """Parsing an index takes longer than all the rest of an eager slice."""
    return select(shape, tuple([slice(*item) if type(item) is tuple else item for item in key]))


def flat_index(selection: Selection) -> Any:
    """Combines the index arrays into one array of row numbers in the result of `table_of`."""
    arrays = selection.arrays
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    try:
        broadcast_shapes(*[array.shape for array in arrays.values()])
    except ValueError as error:
        raise IndexError(f"shape mismatch between indexing arrays: {error}") from None
    flat = None
    for axis, array in arrays.items():
        size = selection.shape[axis]
        # Looking an index up in a range checks its bounds and wraps it if it is negative.
        checked = record(gather, operand(positions(size)), array)
        flat = checked if flat is None else record(add, record(mul, flat, operand(for_user(size))), checked)
    return flat


def table_of(x: Any, selection: Selection) -> Any:
    """`x` as a table that has one row for each combination of the indices in the arrays."""
    moved, count = permuted(record, follow(record, x, selection.steps), selection.table_axes), len(selection.arrays)
    return reshaped(record, moved, (math.prod(moved.shape[:count]), *moved.shape[count:]))


@implements("getitem")
def getitem(x: Any, index: Any) -> Tensor:
    """Computes `x[index]`. If the index holds an array, `x` may be an ndarray."""
    key = None if is_intercepted() else _hashable(index)
    selection = select(shape_of(x), index) if key is None else _remembered_selection(shape_of(x), key)
    if selection.arrays:
        rows = flat_index(selection)
        gathered = record(gather, table_of(operand(x), selection), rows)
        return wrap(permuted(record, gathered, selection.result_axes(len(rows.shape))))
    if selection.shape or index is ... or (isinstance(index, tuple) and any(item is ... for item in index)):
        return view(x, selection.steps)
    return wrap(follow(record, operand(x), selection.steps))  # one element is a copy, as in NumPy
