"""Functions that take or put elements by their positions, and those that find positions."""

import math
import operator
from itertools import compress
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from stagejit.eager.dynamic import for_user
from stagejit.eager.tensor import Tensor, shape_of
from stagejit.ir.types import INT64
from stagejit.numpy_api.arguments import anywhere, as_array, as_tensor, known, positions_along, stored
from stagejit.numpy_api.assignment import plain
from stagejit.numpy_api.indexing import getitem, index_array
from stagejit.numpy_api.registry import implements, require_default
from stagejit.numpy_api.shapes import as_sizes
from stagejit.numpy_api.ufuncs import where


def with_axis(a: Any, axis: int | None) -> tuple[Any, int]:
    """An array and one of its axes, where None stands for the only axis of the flattened array."""
    a = as_array(a)
    a = a.reshape(-1) if axis is None or not a.ndim else a
    return a, normalize_axis_index(axis or 0, a.ndim)


def _bounded(indices: Any, size: int, mode: str) -> Any:
    """Indices as int64, brought within an axis unless `mode` is "raise"."""
    indices = index_array(indices)
    if indices.dtype.kind not in "biu":
        raise TypeError(f"the indices must be integers, not {indices.dtype}")
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    indices = indices.astype(INT64, copy=False)
    if mode != "raise" and size > 0:
        indices = indices % size if mode == "wrap" else np.minimum(np.maximum(indices, 0), size - 1)
    return as_array(indices)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Tensor:
    a, axis = with_axis(a, axis)
    return stored(getitem(a, (slice(None),) * axis + (_bounded(indices, a.shape[axis], mode),)), out)


def _index_along(arr: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    indices, shape = as_array(indices), shape_of(arr)
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return tuple(indices if each == axis else positions_along(shape, each) for each in range(len(shape)))


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    arr, axis = with_axis(arr, axis)
    return getitem(arr, _index_along(arr, indices, axis))


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if not isinstance(arr, Tensor):
        return np.put_along_axis(arr, plain(indices), plain(values), axis)
    target, position = with_axis(arr, axis)
    target[_index_along(target, indices, position)] = values
    if target is not arr:  # the flattened array may be a copy
        arr[...] = target.reshape(arr.shape)
    return None


@implements(np.put)
def _put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    if not isinstance(a, Tensor):
        return np.put(a, plain(ind), plain(v), mode)
    flat, places, values = a.flatten(), _bounded(ind, a.size, mode), as_array(v)
    if values.size:
        flat[places] = np.resize(values, places.shape)
        a[...] = flat.reshape(a.shape)
    return None


@implements(np.choose)
def _choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Tensor:
    a = _bounded(a, len(choices), mode)
    if mode == "raise" and anywhere((a < 0) | (a >= len(choices))):
        raise ValueError("invalid entry in choice array")
    result: Any = choices[0]
    for number, choice in enumerate(choices):
        result = where(a == number, choice, result)
    return stored(result, out)


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Any, ...]:
    require_default("unravel_index", order=(order, "C"))
    indices, sizes = _bounded(indices, 0, "raise"), [for_user(size) for size in as_sizes(shape)]
    if anywhere((indices < 0) | (indices >= math.prod(sizes))):
        raise ValueError(f"an index is out of bounds for an array of shape {shape}")
    return tuple(indices // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


@implements(np.ix_)
def _ix(*args: Any) -> tuple[Any, ...]:
    lines = list(map(index_array, args))
    if any(x.ndim != 1 for x in lines):
        raise ValueError("Cross index must be 1 dimensional")
    lines = [np.flatnonzero(x) if x.dtype.kind == "b" else x for x in lines]
    return np.meshgrid(*lines, indexing="ij", sparse=True)


@implements(np.isin)
def _isin(element: Any, test_elements: Any, *, invert: bool = False) -> Tensor:
    found = np.any(as_array(element)[..., None] == as_array(test_elements).reshape(-1), -1)
    return ~found if invert else found


@implements(np.unique)
def _unique(
    ar: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The gradient goes to the first of equal elements. `sorted=False` is ignored, since it allows any order."""
    _, *found = np.unique(known(ar), True, True, True, axis, equal_nan=equal_nan)
    wanted = compress(found, (return_index, return_inverse, return_counts))
    values, extras = take(ar, found[0], axis), [as_tensor(x, ar) for x in wanted]
    return (values, *extras) if extras else values


def _truth(a: Any) -> np.ndarray:
    """`a != 0` as an ndarray. A trace then guards only which elements are zero, and not their values."""
    return known(as_array(a).astype(bool, copy=False))


@implements(np.nonzero)
def _nonzero(a: Tensor) -> tuple[Tensor, ...]:
    return tuple(as_tensor(found, a) for found in np.nonzero(_truth(a)))


@implements(np.flatnonzero)
def _flatnonzero(a: Tensor) -> Tensor:
    return as_tensor(np.flatnonzero(_truth(a)), a)


@implements(np.argwhere)
def _argwhere(a: Tensor) -> Tensor:
    return as_tensor(np.argwhere(_truth(a)), a)


@implements(np.where)
def _where(condition: Any, /, *branches: Any) -> Any:
    if len(branches) == 1:
        raise ValueError("either both or neither of x and y should be given")
    return where(condition, *branches) if branches else _nonzero(condition)


@implements(np.count_nonzero)
def _count_nonzero(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return a.astype(bool, copy=False).sum(axis, keepdims=keepdims)


@implements(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Tensor:
    if (truth := _truth(condition)).ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return take(a, np.flatnonzero(truth), axis, out)


@implements(np.extract)
def _extract(condition: Any, arr: Any) -> Tensor:
    return take(arr, np.flatnonzero(_truth(condition)))


@implements(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    indices, dims = [as_array(x) for x in multi_index], [operator.index(size) for size in dims]
    np.ravel_multi_index([np.zeros(0, x.dtype) for x in indices], dims, mode, order)  # type: ignore[call-overload]
    axes = list(zip(indices, dims, [mode] * len(dims) if isinstance(mode, str) else mode))  # NumPy has checked them
    flat = 0
    for index, size, own_mode in axes[::-1] if order == "F" else axes:
        index = index.astype(np.int64, copy=False)
        if own_mode == "raise" and anywhere((index < 0) | (index >= size)):
            raise ValueError("invalid entry in coordinates array")
        flat = flat * size + (index % size if own_mode == "wrap" else np.clip(index, 0, size - 1))
    return flat
