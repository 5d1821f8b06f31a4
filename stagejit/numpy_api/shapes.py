"""Functions that rearrange elements. Those that give a view in NumPy give one here."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.dynamic import as_size
from stagejit.eager.handle import Step, follow, is_contiguous, local, read, read_in_mode, share, steps_copy
from stagejit.eager.tape import record
from stagejit.eager.tensor import Tensor, operand, shape_of, wrap
from stagejit.ir.layout import Span
from stagejit.ir.sizes import Size
from stagejit.ir.types import Shape, broadcast_shapes
from stagejit.numpy_api.arguments import as_array
from stagejit.numpy_api.registry import implements, require_default
from stagejit.ops import movement, shaping


def view(x: Tensor, steps: Sequence[Step]) -> Tensor:
    result = wrap(follow(record, read_in_mode(x), steps))
    share(result, local(x), steps, detached=not GRAD_ENABLED.get() and read(x).edge is not None)
    return result


def read_only(shape: Shape) -> Step:
    """A view step that keeps the shape, and makes the view read-only, as any broadcast does."""
    return Step(shaping.broadcast, {"shape": shape}, shape)


def span_of(selection: slice, size: int) -> Span:
    start, stop = (None if x is None else as_size(x) for x in (selection.start, selection.stop))
    if not any(isinstance(x, Size) for x in (start, stop, size)):
        taken = range(*selection.indices(size))
        return Span(taken.start, len(taken), taken.step if len(taken) > 1 else 1) if taken else Span(0, 0)
    # For symbolic sizes or bounds, Python's slicing rules are written out as comparisons that a trace can guard.
    step = 1 if selection.step is None else operator.index(selection.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: Any) -> Any:
        return default if bound is None else min(max(bound + size if bound < 0 else bound, low), high)

    start, stop = (clamped(start, low), clamped(stop, high)) if step > 0 else (clamped(start, high), clamped(stop, low))
    length = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
    if length > 1:
        return Span(start, length, step)
    return Span(start, 1) if length > 0 else Span(0, 0)


def as_shape(shape: Any) -> Shape:
    is_sequence = isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0
    return tuple(map(as_size, shape)) if is_sequence else (as_size(shape),)


def as_sizes(shape: Any) -> Shape:
    """A shape given in full, with no -1 to be inferred."""
    sizes = as_shape(shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"negative dimensions are not allowed, but the shape is {sizes}")
    return tuple(size if size > 1 else int(size > 0) for size in sizes)  # 0 and 1 are never symbolic


@implements(np.shape)
def _shape(a: Tensor) -> Shape:
    return a.shape


@implements(np.ndim)
def _ndim(a: Tensor) -> int:
    return a.ndim


@implements(np.size)
def _size(a: Tensor, axis: Any = None) -> int:
    return math.prod(a.shape if axis is None else [a.shape[each] for each in normalize_axis_tuple(axis, a.ndim)])


@implements(np.reshape)
def reshape(a: Tensor, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    if order == "F":
        return reshape(a.T, as_shape(shape)[::-1], copy=copy).T
    require_default("reshape", order=(order, "C", None))  # "A" and "K" depend on strides, which a tensor hasn't
    asked, size = as_shape(shape), math.prod(shape_of(a))
    known = math.prod(n for n in asked if n != -1)
    shape = tuple(size // known if n == -1 and known != 0 else n for n in asked)
    if asked.count(-1) > 1 or math.prod(shape) != size or any(n < 0 for n in shape):
        raise ValueError(f"cannot reshape array of size {size} into shape {asked}")
    steps = [Step(shaping.reshape, {"shape": shape}, shape_of(a))]
    if copy or steps_copy(local(a), steps):
        if copy is False:
            raise ValueError("Unable to avoid creating a copy while reshaping.")
        return wrap(record(shaping.reshape, operand(a), shape=shape))
    return view(a, steps)


@implements(np.ravel)
def _ravel(a: Tensor, order: str = "C") -> Tensor:
    if order == "F":
        return _ravel(a.T)
    flat = reshape(a, a.size, order)
    return flat if is_contiguous(local(a)) else flat.copy()


@implements(np.expand_dims)
def _expand_dims(a: Tensor, axis: Any) -> Tensor:
    rank = a.ndim + len(as_shape(axis))
    added, sizes = normalize_axis_tuple(axis, rank), iter(shape_of(a))
    return reshape(a, [1 if position in added else next(sizes) for position in range(rank)])


@implements(np.squeeze)
def _squeeze(a: Tensor, axis: Any = None) -> Tensor:
    ones = [position for position, size in enumerate(shape_of(a)) if size == 1]
    dropped = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return reshape(a, [size for position, size in enumerate(shape_of(a)) if position not in dropped])


@implements(np.transpose)
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    return view(a, [Step(movement.transpose, {"axes": order}, shape_of(a))])


@implements(np.swapaxes)
def _swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def _matrix_transpose(x: Tensor) -> Tensor:
    return _swapaxes(x, -1, -2)


@implements(np.moveaxis)
def _moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    sources, destinations = normalize_axis_tuple(source, a.ndim), normalize_axis_tuple(destination, a.ndim)
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@implements(np.rollaxis)
def _rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    axis = normalize_axis_index(axis, a.ndim)
    start = start if start == a.ndim else normalize_axis_index(start, a.ndim)
    return _moveaxis(a, axis, start - (axis < start))


@implements(np.broadcast_to)
def _broadcast_to(array: Tensor, shape: Any) -> Tensor:
    return view(array, [Step(shaping.broadcast, {"shape": as_sizes(shape)}, shape_of(array))])


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    arrays = list(map(as_array, args))
    shape = broadcast_shapes(*map(shape_of, arrays))
    return tuple(x if shape_of(x) == shape else np.broadcast_to(x, shape) for x in arrays)


def _at_least(*indices: Any) -> Callable[..., Any]:
    """Makes `np.atleast_1d` or one of its kin. `indices[rank]` is the index that adds the axes missing at that rank."""

    def widened(*arys: Any) -> Any:
        results = tuple(x[indices[x.ndim]] if x.ndim < len(indices) else x for x in map(as_array, arys))
        return results[0] if len(results) == 1 else results

    return widened


implements(np.atleast_1d)(_at_least(None))
implements(np.atleast_2d)(_at_least((None, None), None))
implements(np.atleast_3d)(_at_least((None, None, None), (None, ..., None), (..., None)))


@implements(np.flip)
def _flip(m: Tensor, axis: Any = None) -> Tensor:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if position in axes else 1) for position in range(m.ndim))]


@implements(np.flipud)
def _flipud(m: Tensor) -> Tensor:
    return _flip(m, 0)


@implements(np.fliplr)
def _fliplr(m: Tensor) -> Tensor:
    return _flip(m, 1)


@implements(np.rot90)
def _rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = _flip(m, [(), second, (first, second), first][k % 4])
    return _swapaxes(flipped, first, second) if k % 2 else flipped
