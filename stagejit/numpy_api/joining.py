"""Joining and splitting arrays, and adding or removing slices."""

import math
import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stagejit.eager.handle import Step
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, converted, shape_of, wrap
from stagejit.ir.layout import along
from stagejit.ir.types import Shape, supported, with_rank
from stagejit.numpy_api.arguments import array_operand, as_array, check_cast, known, sliced, stored
from stagejit.numpy_api.registry import implements
from stagejit.numpy_api.shapes import span_of, view
from stagejit.numpy_api.taking import take, with_axis
from stagejit.ops.movement import concatenate, slice_
from stagejit.ops.shaping import reshaped


def _join(parts: list[Any], axis: int, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    axis = normalize_axis_index(axis, len(parts[0].shape))
    dtypes = {part.dtype for part in parts}
    dtype = supported(np.result_type(*dtypes) if dtype is None else np.dtype(dtype))
    for each in dtypes - {dtype}:
        check_cast(each, dtype, casting)
    return wrap(record(concatenate, *[converted(part, dtype) for part in parts], axis=axis))


def _parts(arrays: Any, new_shape: Callable[[Shape], Shape] = tuple) -> list[Any]:
    return [reshaped(record, x, new_shape(x.shape)) for x in map(array_operand, arrays)]


@implements(np.concatenate)
def _concatenate(
    arrays: Any, /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Tensor:
    parts = _parts(arrays, lambda shape: (math.prod(shape),)) if axis is None else _parts(arrays)
    return stored(_join(parts, axis or 0, dtype, casting), out)


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    parts = _parts(arrays)
    shape, *others = {part.shape for part in parts}
    if others:
        raise ValueError("all input arrays must have the same shape")
    axis = normalize_axis_index(axis, len(shape) + 1)
    parts = [reshaped(record, part, (*shape[:axis], 1, *shape[axis:])) for part in parts]
    return stored(_join(parts, axis, dtype, casting), out)


@implements(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    parts = _parts(tup, lambda shape: shape or (1,))
    return _join(parts, min(1, len(parts[0].shape) - 1), dtype, casting)


@implements(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    return _join(_parts(tup, lambda shape: with_rank(shape, 2)), 0, dtype, casting)


@implements(np.dstack)
def _dstack(tup: Any) -> Tensor:
    return _join(_parts(tup, lambda shape: (*with_rank(shape, 2), 1) if len(shape) < 3 else shape), 2)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Tensor:
    return _join(_parts(tup, lambda shape: shape + (1,) * (2 - len(shape))), 1)


def _block(arrays: Any) -> tuple[Any, int]:
    """The assembled array, and how deeply its lists nest."""
    if isinstance(arrays, tuple):
        raise TypeError("only lists can be used to arrange blocks, not tuples")
    if not isinstance(arrays, list):
        return as_array(arrays), 0
    if not arrays:
        raise ValueError("a list of blocks cannot be empty")
    blocks, depths = zip(*map(_block, arrays))
    if len(set(depths)) > 1:
        raise ValueError("List depths are mismatched")
    depth = depths[0] + 1
    rank = max(depth, *(block.ndim for block in blocks))
    return np.concatenate([block[(None,) * (rank - block.ndim)] for block in blocks], -depth), depth


implements(np.block)(lambda arrays: _block(arrays)[0] if isinstance(arrays, list | tuple) else arrays.copy())


@implements(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return _concatenate([arr, values], axis)


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    (arr, axis), obj, values = with_axis(arr, axis), known(obj), as_array(values)
    size, values = operator.index(arr.shape[axis]), values.astype(arr.dtype, copy=False)
    count = len(np.insert(np.arange(size), obj, 0)) - size
    if count == 1:  # any number of slices go in at one place
        values = values[(None,) * (arr.ndim - values.ndim) + (...,)]
        if not isinstance(obj, slice) and np.ndim(obj) == 0:
            values = np.moveaxis(values, 0, axis)
        count = operator.index(values.shape[axis])
    added = np.broadcast_to(values, (*arr.shape[:axis], count, *arr.shape[axis + 1 :]))
    return take(_concatenate([arr, added], axis), np.insert(np.arange(size), obj, size + np.arange(count)), axis)


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    arr, axis = with_axis(arr, axis)
    if type(obj) is int and -arr.shape[axis] <= obj < arr.shape[axis]:
        place = obj + arr.shape[axis] if obj < 0 else obj
        return _concatenate([sliced(arr, axis, stop=place), sliced(arr, axis, place + 1)], axis)
    return take(arr, np.delete(np.arange(operator.index(arr.shape[axis])), known(obj)), axis)


@implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if not isinstance(ary, Tensor):
        return np.array_split(ary, known(indices_or_sections), axis)
    shape = shape_of(ary)
    axis = normalize_axis_index(axis, len(shape))
    if isinstance(indices_or_sections, list | tuple) or np.ndim(indices_or_sections):
        cuts = [0, *indices_or_sections, shape[axis]]
    elif (sections := int(indices_or_sections)) > 0:
        length, longer = shape[axis] // sections, operator.index(shape[axis] % sections)
        cuts = [part * length + min(part, longer) for part in range(sections + 1)]
    else:
        raise ValueError("number sections must be larger than 0.")
    windows = [along(shape, axis, span_of(slice(start, stop), shape[axis])) for start, stop in pairwise(cuts)]
    return [view(ary, [Step(slice_, {"window": window}, shape)]) for window in windows]


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = _array_split(ary, indices_or_sections, axis)
    is_count = not isinstance(indices_or_sections, list | tuple) and np.ndim(indices_or_sections) == 0
    if is_count and shape_of(parts[0]) != shape_of(parts[-1]):
        raise ValueError("array split does not result in an equal division")
    return parts


@implements(np.hsplit)
def _hsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return _split(ary, indices_or_sections, int(np.ndim(ary) > 1))


@implements(np.vsplit)
def _vsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    if np.ndim(ary) < 2:
        raise ValueError("vsplit only works on arrays of 2 or more dimensions")
    return _split(ary, indices_or_sections, 0)


@implements(np.dsplit)
def _dsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return _split(ary, indices_or_sections, 2)


@implements(np.apply_along_axis)
def _apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    axis = normalize_axis_index(axis, arr.ndim)
    lines = np.moveaxis(arr, axis, -1)
    if not (results := [as_array(func1d(lines[index], *args, **kwargs)) for index in np.ndindex(lines.shape[:-1])]):
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    first, rank = results[0], arr.ndim - 1
    stacked: Any = _stack(results, dtype=first.dtype, casting="unsafe").reshape(lines.shape[:-1] + first.shape)
    return np.moveaxis(stacked, range(rank, rank + first.ndim), range(axis, axis + first.ndim))


@implements(np.unstack)
def _unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(np.moveaxis(x, axis, 0))


@implements(np.apply_over_axes)
def _apply_over_axes(func: Callable[..., Any], a: Any, axes: Any) -> Any:
    for axis in normalize_axis_tuple(axes, a.ndim, allow_duplicate=True):
        result = as_array(func(a, axis))
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise ValueError("function is not returning an array of the correct shape")
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a
